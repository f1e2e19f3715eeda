"""The watchdog's own timing, with nothing behind it."""

import asyncio
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.watchdog import watch_runs

LOST_AFTER = timedelta(seconds=0.2)


class ManyRuns:
    """A round of them takes far longer than a member may be silent."""

    def __init__(self):
        self.has_marked = asyncio.Event()

    async def running(self):
        for number in range(50):
            yield str(number), datetime.now(UTC), False

    async def settle(self, run_id, **options):
        await asyncio.sleep(LOST_AFTER.total_seconds() / 20)

    async def mark_lost(self, silent_since):
        self.has_marked.set()


async def test_a_long_round_is_not_taken_for_a_freeze():
    runs = ManyRuns()
    watching = asyncio.create_task(watch_runs(runs, runs, LOST_AFTER, timedelta(minutes=1)))
    try:
        assert await asyncio.wait_for(runs.has_marked.wait(), 60)
    finally:
        watching.cancel()
