"""The watchdog's own timing, with nothing behind it."""

import asyncio
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.watchdog import Watchdog

LOST_AFTER = timedelta(seconds=0.2)


class EndlessRound:
    """A registry, its members and a load that never has time to spare."""

    pause_seconds = 30
    all_excused_until = datetime.fromtimestamp(0, UTC)

    def __init__(self):
        self.members = self
        self.settled = asyncio.Queue()

    async def running(self):
        yield "healthy", datetime.now(UTC) - timedelta(hours=1), True

    async def spare_time(self):
        await asyncio.Event().wait()

    async def mark_all_lost(self, silent_since):
        return {"silent"}

    async def settle(self, run_id, **options):
        self.settled.put_nowait(run_id)


async def test_a_lost_run_does_not_wait_for_the_round_of_all_runs():
    runs = EndlessRound()
    watchdog = Watchdog(runs, runs, LOST_AFTER, timedelta(minutes=1))
    watching = asyncio.gather(watchdog.visit_runs(), watchdog.find_lost())
    try:
        assert await asyncio.wait_for(runs.settled.get(), 60) == "silent"
    finally:
        watching.cancel()
