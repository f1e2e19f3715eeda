"""Ends the runs that have gone silent, and publishes the usage of those that go on."""

import asyncio
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.registry import Registry
from trimtab_runtime.tasks import in_waves

_LONGEST_REST = timedelta(seconds=5)


class Watchdog:
    """Has two loops, since a round of all runs may take minutes and a loss must not wait for it."""

    def __init__(
        self, registry: Registry, load: Load, lost_after: timedelta, usage_every: timedelta
    ) -> None:
        self._registry, self._load = registry, load
        self._lost_after, self._usage_every = lost_after, usage_every
        self._rest = min(lost_after / 4, usage_every / 2, _LONGEST_REST)
        self._listening_since = self._awake_at = datetime.now(UTC)

    async def find_lost(self) -> None:
        # Members cannot report while we or the store are down, and that is no fault of theirs.
        # An outage of the store raises and restarts this function; a freeze shows as a long gap.
        self._listening_since = datetime.now(UTC)
        while True:
            now = self._look_at_the_clock()
            if now - max(self._listening_since, self._load.all_excused_until) > self._lost_after:
                run_ids = await self._registry.members.mark_all_lost(now - self._lost_after)
                await in_waves(map(self._registry.settle, run_ids))
            await asyncio.sleep(self._rest.total_seconds())

    async def visit_runs(self) -> None:
        """Also settles a run whose last owner's end was stored just before a crash."""
        self._listening_since = datetime.now(UTC)
        while True:
            async for run_id, changed_at, is_owned in self._registry.running():
                owes_usage = datetime.now(UTC) - changed_at > self._usage_every
                if owes_usage or not is_owned:
                    await self._load.spare_time()
                    now = self._look_at_the_clock()
                    heard_for = now - max(
                        changed_at, self._listening_since, self._load.all_excused_until
                    )
                    await self._registry.settle(
                        run_id, publish_usage=owes_usage, lost_if_empty=heard_for > self._lost_after
                    )
            await asyncio.sleep(max(self._rest.total_seconds(), self._load.pause_seconds))

    def _look_at_the_clock(self) -> datetime:
        before, self._awake_at = self._awake_at, datetime.now(UTC)
        if self._awake_at - before > self._rest + self._lost_after / 2:
            self._listening_since = self._awake_at
        return self._awake_at
