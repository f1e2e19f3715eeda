"""The destinations, and a stored message for each incident that each should hear of.

A delivered message stays for as long as its event could come again, so that a repeat is known.
"""

import dataclasses
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from trimtab_collector.notifications.decisions.incident import Incident
from trimtab_collector.notifications.decisions.message import message_of
from trimtab_core.access.sign_in import console_url
from trimtab_runtime.store import Document, Index, Store

# Stands for every namespace in a destination's `hears`. No namespace has this name.
EVERY_NAMESPACE = ""
_WAITING = {"waiting": True}
# A message that a destination keeps refusing goes behind those that it has not seen.
_IN_TURN = [("destination", 1), ("tries", 1), ("time", 1)]


class Queue:
    def __init__(self, store: Store, event_retention: timedelta) -> None:
        self._retention = event_retention
        self.destinations = store.collection(
            "destinations", indexes=[Index([("hears", 1)]), Index([("uid", 1)])]
        )
        self._messages = store.collection(
            "notifications",
            indexes=[
                Index(_IN_TURN, where=_WAITING),
                Index([("diagnosis_id", 1), ("destination", 1)]),
                Index([("job", 1)]),
                Index([("time", 1)], expire_seconds=event_retention.total_seconds()),
            ],
        )

    async def listeners(self, namespace: str, time: datetime) -> list[Document]:
        """The destinations of this namespace, and of all, that were there at that time."""
        if time < datetime.now(UTC) - self._retention:
            return []
        found = await self.destinations.find({"hears": {"$in": [namespace, EVERY_NAMESPACE]}})
        return [each for each in found if each["created_at"] <= time]

    async def add(self, incident: Incident, destinations: Sequence[Document]) -> None:
        """Safe to repeat. Leaves out the destinations that do not take its kind."""
        message = dataclasses.asdict(message_of(incident, console_url()))
        for each in destinations:
            source = {"diagnosis_id": incident.diagnosis_id, "destination": each["uid"]}
            if set(incident.kinds).isdisjoint(each["kinds"]) or (
                incident.diagnosis_id and await self._messages.find_one(source)
            ):
                continue
            about = {"_id": f"{each['uid']} {incident.id}", "job": incident.job, **source}
            await self._messages.insert(
                {**about, **_WAITING, "time": incident.time, "tries": 0, "message": message}
            )

    async def awaited(self) -> AsyncIterator[str]:
        """The uid of each destination for which a message waits."""
        uid = ""
        while found := await self._messages.find_one(
            {**_WAITING, "destination": {"$gt": uid}}, fields={"destination": 1}, sort=_IN_TURN
        ):
            uid = found["destination"]
            yield uid

    async def next_for(self, uid: str) -> Document | None:
        return await self._messages.find_one({**_WAITING, "destination": uid}, sort=_IN_TURN)

    async def count_for(self, uid: str) -> int:
        return await self._messages.count({**_WAITING, "destination": uid})

    async def note_try(self, queued: Document, error: str) -> None:
        change = {"$inc": {"tries": 1}} if error else {"$unset": {"waiting": 1, "message": 1}}
        await self._messages.update({"_id": queued["_id"]}, change)
        await self.note_outcome(queued["destination"], error)

    async def note_outcome(self, uid: str, error: str) -> None:
        now = datetime.now(UTC)
        outcome = {"last_error": error, "failed_at": now} if error else {"delivered_at": now}
        await self.destinations.update({"uid": uid}, {"$set": outcome})

    async def drop_for(self, uid: str) -> None:
        await self._messages.delete({**_WAITING, "destination": uid})

    async def delete_job(self, job: str) -> None:
        await self._messages.delete({"job": job})
