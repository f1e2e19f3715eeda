"""Ends the runs that have gone silent, and publishes the usage of those that go on."""

import asyncio
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.registry import Registry

_LONGEST_PAUSE = timedelta(seconds=5)


async def watch_runs(
    registry: Registry, members: Members, lost_after: timedelta, usage_every: timedelta
) -> None:
    pause = min(lost_after / 4, usage_every / 2, _LONGEST_PAUSE)
    # Members cannot report while we or the store are down, and that is no fault of theirs.
    # An outage of the store raises and restarts this function; a freeze shows as a long gap.
    listening_since = awake_at = datetime.now(UTC)

    def look_at_the_clock() -> datetime:
        nonlocal listening_since, awake_at
        before, awake_at = awake_at, datetime.now(UTC)
        if awake_at - before > pause + lost_after / 2:
            listening_since = awake_at
        return awake_at

    while True:
        now = look_at_the_clock()
        if now - listening_since > lost_after:
            await members.mark_lost(now - lost_after)
        async for run_id, changed_at, is_owned in registry.running():
            # Read for each run, or a round of thousands would look like a freeze.
            now = look_at_the_clock()
            owes_usage = now - changed_at > usage_every
            if owes_usage or not is_owned:
                await registry.settle(
                    run_id,
                    publish_usage=owes_usage,
                    lost_if_empty=now - max(changed_at, listening_since) > lost_after,
                )
        await asyncio.sleep(pause.total_seconds())
