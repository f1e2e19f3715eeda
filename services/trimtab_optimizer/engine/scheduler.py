"""Finds the experiments that nobody drives, and keeps this replica's leases alive."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from trimtab_core.errors import UnavailableError
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.driver import Driver
from trimtab_optimizer.engine.execution import BROKEN
from trimtab_optimizer.engine.records import ActiveExperiment, Lease
from trimtab_optimizer.engine.runner import LeaseLostError
from trimtab_runtime.store.leases import Claimant
from trimtab_runtime.tasks import Tasks, wait_for_signal
from trimtab_runtime.telemetry import describe_span, note_failure, span

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Scheduler:
    def __init__(
        self,
        context: Context,
        tasks: Tasks,
        driver_for: Callable[[Lease], Driver],
        lease: timedelta,
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._driver_for = driver_for
        self._lease = lease
        self._drivers: dict[str, tuple[Driver, asyncio.Task[None]]] = {}
        self._wake = asyncio.Event()
        self._closed = False

    def notice(self, name: str) -> None:
        """Look at this experiment at once, as it is new or a user has changed it."""
        if name in self._drivers:
            self._drivers[name][0].wake.set()
        else:
            self._wake.set()

    async def run(self) -> None:
        claimant = Claimant(self._lease)
        while not self._closed:
            for active in await self._context.experiments.active():
                await self._attend_to(active, claimant)
            await wait_for_signal(self._wake, _POLL_SECONDS)

    async def close(self) -> None:
        """Let go of the running trials, so that another replica can take them up at once."""
        self._closed = True
        running = list(self._drivers.values())
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)
        with suppress(UnavailableError):
            for driver, _ in running:
                await self._context.experiments.extend(driver.lease, until=datetime.now(UTC))

    async def _attend_to(self, active: ActiveExperiment, claimant: Claimant) -> None:
        records = self._context.experiments
        if active.name in self._drivers:
            if active.until and claimant.should_extend(active.until):
                await records.extend(self._drivers[active.name][0].lease, claimant.next_until())
            return
        if not claimant.may_take(active.holder, active.until):
            return
        lease = await records.claim(active, claimant.holder, claimant.next_until())
        if lease and not self._closed:
            driver = self._driver_for(lease)
            task = self._tasks.spawn(f"experiment {lease.name}", self._drive(driver))
            self._drivers[lease.name] = driver, task

    async def _drive(self, driver: Driver) -> None:
        try:
            with span("experiment", parent=driver.lease.trace), suppress(LeaseLostError):
                describe_span(experiment=driver.lease.name)
                try:
                    await driver.run()
                except LeaseLostError:
                    log.warning("experiment %s is no longer ours", driver.lease.name)
                except Exception as error:
                    log.exception("experiment %s cannot go on", driver.lease.name)
                    note_failure(type(error).__name__, None)
                    await driver.abandon(BROKEN)
        finally:
            del self._drivers[driver.lease.name]
            self._wake.set()
