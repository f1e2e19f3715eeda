"""Notices the events that NATS acknowledged and then lost, and has them published again.

NATS acknowledges a message before it is on the disk, so a power cut can take the stream's end.
That also ends every connection. Of what was published over one connection, the loss is therefore
the last part, and if that connection's last event is in its place, so are all the others.
"""

import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.events import Event
from trimtab_runtime.store import Collection, Index

log = logging.getLogger(__name__)

# Each published entry of the event log has the fields of its `Receipt`.
RECEIPT_INDEX = Index([("connection", 1), ("sequence", 1)])


class LostTail:
    def __init__(self, event_log: Collection, bus: Bus) -> None:
        self._log = event_log
        self._bus = bus
        self._checked_connection = ""

    async def mend(self) -> None:
        """Mark lost events as unpublished. Call it before publishing; it acts once a connection."""
        if (current := self._bus.connection) == self._checked_connection:
            return
        now = datetime.now(UTC)
        await self._bus.pass_consumers(Event(current, "stream.padded", "trimtab/stream", now, {}))
        lost = 0
        async for connection in self._connections():
            tail = {"connection": connection, "sequence": {"$gt": await self._kept(connection)}}
            lost += await self._log.update_many(
                tail, {"$set": {"stream": None}, "$unset": {"connection": "", "sequence": ""}}
            )
        if lost:
            log.warning("the stream has lost its end; publishing %d events again", lost)
        self._checked_connection = current

    async def _connections(self) -> AsyncIterator[str]:
        """Every connection to NATS that the log names, of any replica and any start."""
        connection = ""
        while entry := await self._log.find_one(
            {"connection": {"$gt": connection}}, fields={"connection": 1}, sort=[("connection", 1)]
        ):
            yield (connection := entry["connection"])

    async def _kept(self, connection: str) -> int:
        """The sequence number of the connection's last event that the stream still has, or 0."""
        async for entry in self._log.scan(
            {"connection": connection, "stream": {"$ne": None}},
            fields={"sequence": 1, "message_id": 1},
            sort=[("sequence", -1)],
        ):
            if await self._bus.id_at(entry["sequence"]) == entry.get("message_id", entry["_id"]):
                return int(entry["sequence"])
        return 0
