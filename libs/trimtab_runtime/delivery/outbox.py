"""Carries events from the documents that owe them to the bus.

A write saves its events inside the document that it changes, so that the two cannot part. From
there they move to the service's event log, which needs only MongoDB, so documents stay small
through an outage of the bus. The log is published in order, and again if the stream is lost.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import partial

from trimtab_core.errors import InvalidInputError, LimitExceededError
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.erasure import TOPICS, Erasure
from trimtab_runtime.delivery.lost_tail import RECEIPT_INDEX, LostTail
from trimtab_runtime.delivery.scrubbing import scrubbed_payload
from trimtab_runtime.events import SUBJECT_ROOT, Event, name_in, type_in
from trimtab_runtime.store import Bulk, Document, Index, Store
from trimtab_runtime.store.bounds import TRIMMED_SHARE, Bound
from trimtab_runtime.tasks import wait_for_signal
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_published = meter.create_counter("trimtab_events_published", description="Events published.")

_PAGE = 200
# How soon the events of a replica that died, or a lost stream, are noticed.
_SWEEP_SECONDS = 2.0
# An entry of a log is larger than its message, so four full logs leave a fifth of the stream free.
_LOG = Bulk(0.2, age="_id", name="about", separator=".")


class Relay:
    """`collect` moves events from outboxes to the log, and `publish` from the log to the bus."""

    def __init__(
        self, store: Store, bus: Bus, dead_letters: DeadLetters, retention: timedelta
    ) -> None:
        self._store = store
        self._bus = bus
        self._dead_letters = dead_letters
        # Journaled, because MongoDB may crash or fail over between an event's entering the log
        # and its leaving its document, and would then lose the first write and keep the second.
        self._log = store.collection(
            "events",
            indexes=[
                Index([("stream", 1), ("_id", 1)]),
                Index([("published_at", 1)], expire_seconds=retention.total_seconds()),
                Index([("about", 1)]),
                Index([("replaces_a_copy", 1)], where={"replaces_a_copy": True}),
                RECEIPT_INDEX,
            ],
            migrations=[_scrub],
        )
        self._lost_tail = LostTail(self._log, bus)
        self._logged = asyncio.Event()
        self._stream = ""
        self._stream_checked_at = 0.0

    async def collect_forever(self) -> None:
        while True:
            await self.collect()
            await wait_for_signal(self._store.events_saved, _SWEEP_SECONDS)

    async def publish_forever(self) -> None:
        await self._bus.ever_connected.wait()
        await self._withdraw_unscrubbed_copies()
        while True:
            await self.publish()
            await wait_for_signal(self._logged, _SWEEP_SECONDS)

    async def collect(self) -> None:
        for collection in self._store.collections:
            while collection.has_outbox and (
                documents := await collection.find(
                    {"outbox.id": {"$gt": ""}}, fields={"outbox": 1}, limit=_PAGE
                )
            ):
                entries = [entry for document in documents for entry in document["outbox"]]
                ids = [entry.pop("id") for entry in entries]
                for event_id, entry in zip(ids, entries, strict=True):
                    entry |= {"_id": event_id, "stream": None, "about": name_in(entry["subject"])}
                await asyncio.gather(*map(self._log.insert, entries))
                for entry in entries:
                    # `erase` does this too, but only once NATS has delivered the deletion.
                    if type_in(entry["subject"]) in TOPICS:
                        await self._forget(Erasure(Event.from_json(entry["payload"])))
                self._logged.set()
                await collection.remove_from_outboxes(ids)
                if len(documents) < _PAGE:
                    break  # Whatever was saved meanwhile has asked for another round.

    async def publish(self) -> None:
        await self._notice_lost_stream()
        await self._lost_tail.mend()
        while entries := await self._log.find({"stream": None}, sort=[("_id", 1)], limit=_PAGE):
            # Sent in order, without waiting: on a busy loop each answer takes milliseconds.
            for error in await asyncio.gather(*map(self._publish, entries), return_exceptions=True):
                if error is not None:
                    raise error
            ids = {"_id": {"$in": [entry["_id"] for entry in entries]}}
            kept = {entry["_id"] for entry in await self._log.find(ids, fields={"_id": 1})}
            # A deletion may have overtaken them on their way.
            await self._withdraw([entry for entry in entries if entry["_id"] not in kept])
            if len(entries) < _PAGE:
                break

    async def erase(self, deletion: Event) -> None:
        """Remove the events about what was deleted from this service's store and the stream."""
        erasure = Erasure(deletion)
        await self.collect()
        # The log first, or a lost stream would be filled from it again.
        await self._forget(erasure)
        for subjects in erasure.filters:
            await self._bus.erase(subjects, erasure.covers)

    def bound(self, stream_bytes: int) -> Bound:
        return Bound(
            self._log,
            _LOG,
            stream_bytes,
            on_removed=self._drop_copies,
            fields={"subject": 1, "sequence": 1},
        )

    async def trim(self, stream_bytes: int) -> None:
        """Keep the log and the stream within their bounds. An event that is still owed stays.

        The log knows each namespace's bytes and the stream does not, so the log decides what
        leaves both. Only other programs' messages can then fill the stream.
        """
        if self._stream and await (bound := self.bound(stream_bytes)).is_exceeded():
            handled, _ = await self._bus.handled_up_to()
            removable = {"stream": self._stream, "sequence": {"$lte": handled}}
            if await self._log.find_one(removable, fields={"_id": 1}):
                await bound.trim(removable)
        if (self._bus.stream_bytes or 0) > TRIMMED_SHARE * stream_bytes:
            await self._bus.shrink_to(TRIMMED_SHARE * stream_bytes)

    async def _drop_copies(self, entries: Sequence[Document]) -> None:
        """Each topic has one publisher, so this takes nothing that another service's log holds."""
        last: defaultdict[str, int] = defaultdict(int)
        for entry in entries:
            _, topic, _, namespace, _ = entry["subject"].split(".")
            subjects = f"{SUBJECT_ROOT}.{topic}.*.{namespace}.*"
            last[subjects] = max(last[subjects], entry["sequence"])
        for subjects, sequence in last.items():
            await self._bus.drop(subjects, sequence)

    async def _forget(self, erasure: Erasure) -> None:
        subject, deletion = {"$regex": erasure.subject_pattern}, erasure.deletion
        await self._log.delete(
            {"about": erasure.about, "subject": subject, "_id": {"$lt": deletion.id}}
        )
        await self._dead_letters.delete(erasure.subject_pattern, before=deletion.time)

    async def _withdraw(self, entries: Sequence[Document]) -> None:
        """Take the stream's copies of these entries out of it."""
        ids: defaultdict[str, set[str]] = defaultdict(set)
        for entry in entries:
            ids[entry["subject"]].add(entry["_id"])

        for subject, unwanted in ids.items():
            await self._bus.erase(subject, partial(_has_id_in, unwanted))

    async def _withdraw_unscrubbed_copies(self) -> None:
        marked = {"replaces_a_copy": True}
        if entries := await self._log.find(marked, fields={"subject": 1}):
            await self._withdraw(entries)
            await self._log.update_many(
                marked, {"$set": {"stream": None}, "$unset": {"replaces_a_copy": ""}}
            )

    async def _publish(self, entry: Document) -> None:
        message_id = str(entry.get("message_id", entry["_id"]))
        headers = {"Nats-Msg-Id": message_id, "Content-Type": "application/cloudevents+json"}
        if entry["traceparent"]:
            headers["traceparent"] = entry["traceparent"]
        receipt = {}
        try:
            receipt = asdict(await self._bus.publish(entry["subject"], entry["payload"], headers))
        except LimitExceededError as error:
            await self._dead_letters.add(entry["subject"], entry["payload"], str(error))
        else:
            _published.add(1)
        published = {"stream": self._stream, **receipt}
        await self._log.update(
            {"_id": entry["_id"]}, {"$set": published, "$min": {"published_at": datetime.now(UTC)}}
        )

    async def _notice_lost_stream(self) -> None:
        if time.monotonic() - self._stream_checked_at < _SWEEP_SECONDS:
            return
        stream = await self._bus.ensure_stream()
        if stream != self._stream:
            lost = await self._log.update_many(
                {"stream": {"$nin": [None, stream]}}, {"$set": {"stream": None}}
            )
            if lost:
                log.warning("the stream is new; publishing %d events again", lost)
            self._stream = stream
        self._stream_checked_at = time.monotonic()


def _has_id_in(ids: set[str], payload: bytes) -> bool:
    with suppress(InvalidInputError):
        return Event.from_json(payload).id in ids
    return False


def _scrub(entry: Document) -> Document:
    """Migrate from format 1. A scrubbed event gets a new id, or NATS would drop it as a repeat."""
    entry["about"] = name_in(entry["subject"])
    if (payload := scrubbed_payload(entry["payload"])) != entry["payload"]:
        entry |= {"payload": payload, "replaces_a_copy": True, "message_id": f"{entry['_id']}.2"}
    return entry
