"""Messages that can never be handled, kept where an operator can list them."""

import hashlib
import logging
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from trimtab_core.masking import mask_text
from trimtab_core.names import escape
from trimtab_protos.trimtab.operations.v1 import DeadLetter
from trimtab_runtime.delivery.scrubbing import scrubbed_payload
from trimtab_runtime.store import Bulk, Document, Index, Store
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_set_aside = meter.create_counter("trimtab_dead_letters", description="Messages set aside.")

_RETENTION = timedelta(days=30)
_BULK = Bulk(0.005, age="set_aside_at", name="subject", separator=".", part=3)
_LISTED = 500
# Of a longer message only the start is listed, so that the list fits into one reply.
_MAX_PAYLOAD_BYTES = 6 * 2**10
_MAX_REASON_CHARACTERS = 1000


class DeadLetters:
    def __init__(self, store: Store) -> None:
        self._service = store.service_name
        self._letters = store.collection(
            "dead_letters",
            indexes=[Index([("set_aside_at", 1)], expire_seconds=_RETENTION.total_seconds())],
            migrations=[_scrubbed],
            bulk=_BULK,
        )

    async def add(self, subject: str, payload: bytes, reason: str) -> None:
        reason = (
            mask_text(reason)[:_MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()
        )
        log.error("set aside a message on %s: %r", subject, reason)
        _set_aside.add(1)
        await self._letters.insert(
            {
                "_id": hashlib.sha256(subject.encode() + b" " + payload).hexdigest(),
                "subject": subject,
                "payload": scrubbed_payload(payload),
                "reason": reason,
                "set_aside_at": datetime.now(UTC),
            }
        )

    async def delete(self, subject_pattern: str, *, before: datetime) -> None:
        await self._letters.delete(
            {"set_aside_at": {"$lte": before}, "subject": {"$regex": subject_pattern}}
        )

    async def newest(self, namespaces: Collection[str] | None = None) -> list[DeadLetter]:
        """Those about these namespaces, or with None all."""
        query: Document = {}
        if namespaces is not None:
            query["$expr"] = {"$in": [_BULK.namespace, list(map(escape, namespaces))]}
        newest = await self._letters.find(
            query, fields={"_id": 1}, sort=[("set_aside_at", -1)], limit=_LISTED
        )
        # One at a time, since each may be a mebibyte.
        letters = (await self._letters.find_one({"_id": each["_id"]}) for each in newest)
        return [
            DeadLetter(
                service=self._service,
                subject=letter["subject"],
                payload=letter["payload"][:_MAX_PAYLOAD_BYTES],
                reason=letter["reason"],
                set_aside_at=letter["set_aside_at"],
            )
            async for letter in letters
            if letter
        ]


def _scrubbed(letter: Document) -> Document:
    payload, reason = scrubbed_payload(letter["payload"]), mask_text(letter["reason"])
    return letter | {"payload": payload, "reason": reason}
