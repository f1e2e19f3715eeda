"""The stored accounts, one for each run, and a copy in memory of the last week's.

Accounts never expire. When a job is deleted, they lose its name and keep its hours.
"""

import asyncio
import hashlib
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from trimtab_collector.fleet.decisions.account import Account
from trimtab_collector.fleet.decisions.activity import Stored
from trimtab_collector.fleet.decisions.attempts import Outcome
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Query, Store

# What the jobs of a namespace are called once they have been deleted.
DELETED = "/(deleted)"
WEEK_SECONDS = 7 * 86400.0

_IN_MEMORY_SECONDS = WEEK_SECONDS + 3600
# A write can be read within this long of the time that MongoDB gave it.
_SETTLE_SECONDS = 5.0
_FOR_TOTALS = dict.fromkeys((*Account._fields[1:], "changed_at"), 1)
_TOUCHED = {"$currentDate": {"changed_at": True}}
_OPEN = {"is_sealed": {"$ne": True}}


def key_of(run: Stored) -> str:
    """A run's id can be used again once its job has been deleted, and may itself be a name."""
    return hashlib.sha256(f"{run['job_uid']}/{run['_id']}".encode()).hexdigest()[:32]


class Ledger:
    def __init__(self, store: Store) -> None:
        indexes = [Index([(name, 1)]) for name in ("job", "end", "changed_at")]
        self._accounts = store.collection("accounts", indexes=indexes, has_outbox=True)
        self._recent: dict[str, Account] = {}
        self._reading = asyncio.Lock()
        # Every change up to `_read_to` is in memory. It moves up to `_mark` once that has settled.
        self._read_to: datetime | None = None
        self._newest = self._mark = datetime.fromtimestamp(0, UTC)
        self._marked_at = 0.0
        # Grows whenever the accounts in memory change.
        self.version = 0

    async def find(self, keys: Sequence[str], *fields: str) -> dict[str, Document]:
        query = {"_id": {"$in": list(keys)}}
        found = await self._accounts.find(query, fields=dict.fromkeys(fields, 1))
        return {each["_id"]: each for each in found}

    async def save(self, account: Account, read_at: datetime, more: Document) -> None:
        """Does nothing if the stored account was worked out from a later reading."""
        fields = {**account._asdict(), **more, "read_at": read_at}
        older = {"_id": fields.pop("key"), "read_at": {"$lte": read_at}, **_OPEN}
        await self._accounts.update(older, {"$set": fields, **_TOUCHED}, upsert=True)

    async def announce_once(self, key: str, incident: str, event: Event) -> None:
        untold = {"_id": key, "announced": {"$ne": incident}, **_OPEN}
        await self._accounts.update(untold, {"$set": {"announced": incident}}, events=[event])

    async def seal(self, job: str) -> None:
        kept = {"job": job.partition("/")[0] + DELETED, "is_sealed": True}
        dropped = dict.fromkeys(("run_id", "words", "spells", "endings", "activity"), "")
        await self._accounts.update_many(
            {"job": job}, {"$set": kept, "$unset": dropped, **_TOUCHED}
        )

    async def since(self, start: float) -> list[Account]:
        """The accounts that reach past `start`, as they are stored now."""
        async with self._reading:
            horizon = await self._refresh()
            accounts = {key: each for key, each in self._recent.items() if each.end > start}
        if start < horizon:
            older = {"end": {"$gt": start, "$lte": horizon}}
            async for stored in self._accounts.scan(older, fields=_FOR_TOTALS):
                accounts.setdefault(stored["_id"], _account(stored))
        return list(accounts.values())

    async def follow(self) -> None:
        """Keeps the copy in memory close to the store, so that no caller has much to wait for."""
        while True:
            async with self._reading:
                await self._refresh()
            await asyncio.sleep(_SETTLE_SECONDS)

    async def _refresh(self) -> float:
        """Returns the time after which every account that ends is in memory."""
        began, horizon = time.monotonic(), time.time() - _IN_MEMORY_SECONDS
        is_first = self._read_to is None
        query: Query = (
            {"end": {"$gt": horizon}} if is_first else {"changed_at": {"$gt": self._read_to}}
        )
        async for stored in self._accounts.scan(query, fields=_FOR_TOTALS):
            self._newest = max(self._newest, stored["changed_at"])
            account = _account(stored)
            if account.end > horizon and self._recent.get(account.key) != account:
                self._recent[account.key] = account
                self.version += 1
        if is_first:
            # A long first reading may have passed an account that then changed.
            unsettled = time.monotonic() - began + _SETTLE_SECONDS
            self._read_to = datetime.fromtimestamp(
                max(0, self._newest.timestamp() - unsettled), UTC
            )
        if is_first or began - self._marked_at > _SETTLE_SECONDS:
            self._read_to = self._read_to if is_first else self._mark
            self._mark, self._marked_at = self._newest, time.monotonic()
            for key in [key for key, each in self._recent.items() if each.end <= horizon]:
                del self._recent[key]
                self.version += 1
        return horizon


def _account(stored: Document) -> Account:
    """Names are interned, since a week holds each of them hundreds of times."""

    def names(texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(sys.intern, texts))

    outcomes = tuple(
        Outcome(start, end, names(hosts), sys.intern(trouble), names(blamed))
        for start, end, hosts, trouble, blamed in stored["outcomes"]
    )
    job, hosts = sys.intern(stored["job"]), names(stored["hosts"])
    return Account(
        stored["_id"], job, hosts, stored["has_gpus"], stored["entries"], outcomes, stored["end"]
    )
