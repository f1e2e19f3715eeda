"""Lets 10,000 jobs come and go, checks that no series of theirs is left, and times a scrape.

Half are a scheduler's, and half are reported as `trimtab run` reports. The baseline is the same
scrape before the first job.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from functools import partial

from tests.support.attribution import DISCOVERY, STATE, Scheduler, fetch, samples
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_protos.trimtab.collector import v1 as api

_AT_ONCE = 100
_SCRAPES = 15
# Longer than the collector keeps an answer.
_SCRAPE_PAUSE_SECONDS = 1.1


async def churn(stack: Stack, key: str, jobs: int) -> None:
    """Each wave is seen in the series before it ends. `key` is in every name."""
    with Scheduler(stack) as scheduler:
        for first in range(0, jobs, _AT_ONCE):
            names = [f"{key}-{n}" for n in range(first, min(jobs, first + _AT_ONCE))]
            scheduled, launched = names[::2], names[1::2]
            await asyncio.gather(
                *(_schedule(scheduler, name, starting=True) for name in scheduled),
                *(_launch(scheduler, name) for name in launched),
            )
            wait_for(partial(_are_exported, stack, key, names, launched))
            await asyncio.gather(
                *(_schedule(scheduler, name, starting=False) for name in scheduled),
                *(_leave(scheduler, name) for name in launched),
            )


def leftovers(stack: Stack, key: str) -> list[str]:
    pages = (fetch(stack, path) for path in (STATE, "/metrics", DISCOVERY))
    return [line for page in pages for line in page.splitlines() if key in line]


def _are_exported(stack: Stack, key: str, names: list[str], launched: list[str]) -> bool:
    tasks = {each.labels.get("task_id") for each in samples(fetch(stack, STATE), key)}
    runs = {each.labels.get("run_id") for each in samples(fetch(stack, "/metrics"), key)}
    return tasks >= set(names) and runs >= set(launched)


async def _schedule(scheduler: Scheduler, name: str, *, starting: bool) -> None:
    task, job = api.AllocationTask(name, name, name, name), api.JobExperiment(name, name, [name])
    resources = api.AllocationResources(name, name, name, [api.Device("cuda", name)])
    if starting:
        await scheduler.associate_job_experiment(job)
        await scheduler.associate_allocation_task(task)
        await scheduler.add_allocation_resources(resources)
    else:
        await scheduler.remove_allocation_resources(resources)
        await scheduler.disassociate_allocation_task(task)
        await scheduler.disassociate_job_experiment(job)


async def _launch(scheduler: Scheduler, name: str) -> None:
    member = api.Member(id=name, owner=True, host=name)
    batch = api.Batch(samples=api.Samples([1], [1.0], [2**20]))
    with scheduler.link.call(api.ReportsStub) as collector:
        await collector.join(api.JoinRequest(f"churn/{name}", name, member, labels=[name]))
        await collector.report(api.ReportRequest(name, 1, batch, gpus=[api.GpuUse(name, 1, 0.5)]))


async def _leave(scheduler: Scheduler, name: str) -> None:
    with scheduler.link.call(api.ReportsStub) as collector:
        await collector.leave(api.LeaveRequest(name))


def _scrape_seconds(stack: Stack) -> float:
    taken = []
    for _ in range(_SCRAPES):
        time.sleep(_SCRAPE_PAUSE_SECONDS)
        started = time.perf_counter()
        fetch(stack, STATE)
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack:
        before = _scrape_seconds(stack)
        asyncio.run(churn(stack, "passing", options.jobs))
        after = _scrape_seconds(stack)
        left = len(leftovers(stack, "passing"))
    if options.json:
        figures = {"scrape_seconds": after, "first_scrape_seconds": before}
        print(json.dumps({"jobs": options.jobs, "series_left": left, **figures}))
    else:
        print(f"After {options.jobs:,} jobs, {left} series of theirs are left.")
        print(
            f"A scrape takes {after * 1000:.1f} ms: {after / before:.2f} times what it did before."
        )
    sys.exit(1 if left else 0)


if __name__ == "__main__":
    main()
