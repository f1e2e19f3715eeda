"""How replicas share work that only one may do: by leases in MongoDB.

A lease is a document's `holder`, the time `until` which it holds, and an `epoch` that counts the
holders. The holder extends it. Another takes it, by compare-and-set, once `Claimant.may_take`.
"""

import asyncio
import logging
import math
import os
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from trimtab_core import proc
from trimtab_core.errors import UnavailableError
from trimtab_runtime.store.collection import Collection
from trimtab_runtime.tasks import Tasks, Work
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_leading = meter.create_up_down_counter(
    "trimtab_leader", description="1 on the replica that leads this work, else 0."
)

_POLL_SECONDS = 0.5
# Claimants look at a lease every second or so. A longer gap means that they, or the store, stalled.
_STALL_SECONDS = 2.0


class Claimant:
    """Decides when this process may take a lease, and when it should extend one."""

    def __init__(self, term: timedelta) -> None:
        self.holder = _identity(os.getpid())
        self._term = term
        self._looked_at = self._patient_until = -math.inf

    def may_take(self, holder: str | None, until: datetime | None) -> bool:
        now, patience = time.monotonic(), self._term.total_seconds() / 3
        if now - self._looked_at > max(patience, _STALL_SECONDS):
            # The holder may have been kept from the store as we were, and gets time to extend.
            self._patient_until = now + patience
        self._looked_at = now
        if holder is None or holder == self.holder or _has_died(holder):
            return True
        has_run_out = until is not None and until <= datetime.now(UTC)
        return has_run_out and now > self._patient_until

    def should_extend(self, until: datetime) -> bool:
        return until - datetime.now(UTC) < self._term * 2 / 3

    def next_until(self) -> datetime:
        return datetime.now(UTC) + self._term


class Leadership:
    """Runs some work on one replica at a time.

    The leader cancels its work when it has not extended the lease for two thirds of the term, so
    the replicas' clocks may differ by a third. Work that was frozen is cancelled as it thaws, but
    a call that it had under way may still land: make writes conditional or safe to repeat.
    """

    def __init__(self, leases: Collection, name: str, term: timedelta) -> None:
        self.work: list[Work] = []
        self._leases = leases
        self._name = name
        self._term = term
        self._safe_seconds = term.total_seconds() * 2 / 3

    async def run(self) -> None:
        _leading.add(0, {"work": self._name})
        vacant = {"holder": None, "until": None, "epoch": 0}
        await self._leases.update({"_id": self._name}, {"$setOnInsert": vacant}, upsert=True)
        claimant = Claimant(self._term)
        while True:
            seen = await self._leases.find_one({"_id": self._name})
            if seen is None:
                raise UnavailableError(f"the lease of {self._name} has gone from MongoDB")
            if claimant.may_take(seen["holder"], seen["until"]):
                safe_until = asyncio.get_running_loop().time() + self._safe_seconds
                taken = {"holder": claimant.holder, "until": claimant.next_until()}
                if mine := await self._leases.modify(
                    {"_id": self._name, "epoch": seen["epoch"], "until": seen["until"]},
                    {"$set": taken, "$inc": {"epoch": 1}},
                ):
                    await self._lead(claimant, mine["epoch"], safe_until)
            await asyncio.sleep(_POLL_SECONDS)

    async def _lead(self, claimant: Claimant, epoch: int, safe_until: float) -> None:
        held, tasks = {"_id": self._name, "epoch": epoch}, Tasks()
        log.info("leading %s", self._name)
        _leading.add(1, {"work": self._name})
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(safe_until) as safety:
                    for work in self.work:
                        tasks.supervise(self._name, work)
                    await self._extend_while_held(claimant, held, safety)
            log.warning("no longer leading %s: its lease could not be extended", self._name)
        finally:
            _leading.add(-1, {"work": self._name})
            await tasks.close()
            with suppress(UnavailableError):
                await self._leases.modify(held, {"$set": {"holder": None, "until": None}})

    async def _extend_while_held(
        self, claimant: Claimant, held: dict[str, object], safety: asyncio.Timeout
    ) -> None:
        while True:
            await asyncio.sleep(self._safe_seconds / 4)
            asked_at = asyncio.get_running_loop().time()
            with suppress(UnavailableError):
                if not await self._leases.modify(held, {"$set": {"until": claimant.next_until()}}):
                    return
                if safety.expired():
                    return
                safety.reschedule(asked_at + self._safe_seconds)


def _identity(pid: int) -> str:
    """An id that no other process has or had, on any machine."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    process = proc.read_process(pid)
    started = process.start_ticks if process and not process.is_zombie else 0
    return f"{boot}:{Path('/proc/self/ns/pid').stat().st_ino}/{pid}/{started}"


def _has_died(holder: str) -> bool:
    """Whether the holder was on this machine and has ended, so that its lease is free at once."""
    place, pid, _ = holder.split("/")
    now_there = _identity(int(pid))
    return now_there.startswith(f"{place}/") and now_there != holder
