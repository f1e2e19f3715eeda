"""Finds the experiments that nobody drives, and keeps this replica's leases alive."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from trimtab._shared import proc
from trimtab.errors import UnavailableError
from trimtab_optimizer.engine import states
from trimtab_optimizer.engine.driver import Driver
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.engine.plan import Ending, Plan
from trimtab_optimizer.engine.records import Lease, LeaseLostError, Vacancy
from trimtab_runtime.tasks import Tasks, wait_for_signal
from trimtab_runtime.telemetry import span

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_BROKEN = Ending(states.FAILED, "InternalError", "the service's log has the details")


class Scheduler:
    def __init__(
        self, context: Context, tasks: Tasks, plan_for: Callable[[Lease], Plan], lease: timedelta
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._plan_for = plan_for
        self._lease = lease
        self._holder = _identity(os.getpid())
        self._drivers: dict[str, tuple[Driver, asyncio.Task[None]]] = {}
        self._wake = asyncio.Event()
        self._closed = False

    def notice(self, name: str) -> None:
        """The experiment is new, or has been given a command."""
        if name in self._drivers:
            self._drivers[name][0].wake.set()
        else:
            self._wake.set()

    async def run(self) -> None:
        # After an outage of the store, the other replicas get time to extend their leases.
        patient_until = time.monotonic() + self._lease.total_seconds() / 3
        while not self._closed:
            for vacancy in await self._context.experiments.vacancies():
                await self._attend_to(vacancy, may_expire=time.monotonic() > patient_until)
            await wait_for_signal(self._wake, _POLL_SECONDS)

    async def close(self) -> None:
        """Kill the running trials, and let another replica take them up at once."""
        self._closed = True
        running = list(self._drivers.values())
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)
        with suppress(UnavailableError):
            for driver, _ in running:
                await self._context.experiments.surrender(driver.lease)

    async def _attend_to(self, vacancy: Vacancy, *, may_expire: bool) -> None:
        now, records = datetime.now(UTC), self._context.experiments
        if vacancy.name in self._drivers:
            if vacancy.until and vacancy.until - now < self._lease * 2 / 3:
                await records.extend(self._drivers[vacancy.name][0].lease, now + self._lease)
            return
        is_free = (
            vacancy.holder in (None, self._holder)
            or (may_expire and vacancy.until is not None and vacancy.until <= now)
            or _has_died(vacancy.holder or "")
        )
        lease = await records.claim(vacancy, self._holder, now + self._lease) if is_free else None
        if lease and not self._closed:
            driver = Driver(self._context, lease, self._plan_for(lease))
            task = self._tasks.spawn(f"experiment {lease.name}", self._drive(driver))
            self._drivers[lease.name] = driver, task

    async def _drive(self, driver: Driver) -> None:
        try:
            with span("experiment", parent=driver.lease.trace), suppress(LeaseLostError):
                try:
                    await driver.run()
                except LeaseLostError:
                    log.warning("experiment %s is no longer ours", driver.lease.name)
                except Exception:
                    log.exception("experiment %s cannot go on", driver.lease.name)
                    await driver.abandon(_BROKEN)
        finally:
            del self._drivers[driver.lease.name]
            self._wake.set()


def _identity(pid: int) -> str:
    """Names a process among all there have ever been, on any machine."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    process = proc.read_process(pid)
    started = process.start_ticks if process and not process.is_zombie else 0
    return f"{boot}:{Path('/proc/self/ns/pid').stat().st_ino}/{pid}/{started}"


def _has_died(holder: str) -> bool:
    """Known only of a process on this machine, whose lease then need not run out first."""
    place, pid, _ = holder.split("/")
    now_there = _identity(int(pid))
    return now_there.startswith(f"{place}/") and now_there != holder
