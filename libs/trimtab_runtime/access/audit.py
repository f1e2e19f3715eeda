"""The record of changes: who called which method about what, and how the call ended."""

import secrets
import time
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.masking import mask_text
from trimtab_core.names import full_name
from trimtab_protos.trimtab.access import v1 as api
from trimtab_runtime.access.identity import Identity
from trimtab_runtime.access.rules import Access, Rule
from trimtab_runtime.store import Document, Index, Store
from trimtab_runtime.store.listing import at_most

_RETENTION = timedelta(days=400)
_READING = ("Get", "List", "Find", "Read", "Search", "Follow")
_MAX_SUBJECT = 2000


@dataclass
class Change:
    identity: Identity
    method: str
    # None until the request has arrived and has been allowed.
    subject: str | None = None
    id: str = field(default_factory=lambda: f"{time.time_ns():016x}{secrets.token_hex(4)}")
    at: datetime = field(default_factory=lambda: datetime.now(UTC))


current_change: ContextVar[Change | None] = ContextVar("current_change", default=None)


def is_recorded(rule: Rule, method: str) -> bool:
    if rule.recorded is not None:
        return rule.recorded
    return rule.access in (Access.MEMBER, Access.ADMIN) and not method.startswith(_READING)


def subject_of(request: object, rule: Rule) -> str:
    for each in rule.names:
        with suppress(InvalidInputError):
            return full_name(getattr(request, each))
    return str(getattr(request, "name", ""))


def record_subject(subject: str) -> None:
    """Say what the current call changes, where no field of its request names that."""
    if change := current_change.get():
        change.subject = subject


class Audit:
    def __init__(self, store: Store) -> None:
        indexes = [
            Index([("at", 1)], expire_seconds=_RETENTION.total_seconds()),
            Index([("token", 1), ("_id", 1)]),
        ]
        self._changes = store.collection("changes", indexes=indexes, shared=True)

    async def begin(self, change: Change) -> None:
        """Comes before the change, so that a service that is killed leaves none unrecorded."""
        await self._save(change, "")

    async def end(self, change: Change, outcome: str) -> None:
        with suppress(UnavailableError):
            await self._save(change, outcome)

    async def page(self, request: api.ListChangesRequest) -> api.ListChangesReply:
        query: Document = {"token": request.token} if request.token else {}
        query["_id"] = {"$lt": request.page_token or "g"}
        size = at_most(request.page_size)
        found = await self._changes.find(query, sort=[("_id", -1)], limit=size)
        shown = ("at", "token", "role", "method", "subject", "outcome")
        changes = [api.Change(**{name: stored[name] for name in shown}) for stored in found]
        return api.ListChangesReply(changes, found[-1]["_id"] if len(found) == size else "")

    async def _save(self, change: Change, outcome: str) -> None:
        fields = {
            "at": change.at,
            "token": change.identity.name,
            "role": change.identity.role or "",
            "method": change.method,
            "subject": mask_text((change.subject or "")[:_MAX_SUBJECT]),
            "outcome": outcome,
        }
        await self._changes.update({"_id": change.id}, {"$set": fields}, upsert=True)
