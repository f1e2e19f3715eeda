"""Whether one collector on one core keeps up with many running jobs, and still notices hangs.

A hundred jobs of twenty teams join as runs that have long been going, and their stored records
are copied to make up the rest. All then report over gRPC, each on a connection of its own.
While they are measured, some end and others start, some hang, and /metrics and answers are read.
Everything else shares one other core. The baseline is the collector's CPU for an empty call.
"""

import argparse
import asyncio
import functools
import gc
import itertools
import json
import os
import random
import resource
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import bson
import psutil
import pymongo
import uvloop
from bson.raw_bson import RawBSONDocument

from benchmarks.footprint import cpu_seconds, peak_resident_mb, pids
from benchmarks.simulated_run import SimulatedRun, Tally, sample_profile
from tests.support.attribution import fetch
from tests.support.reports import linked
from tests.support.stack import Stack
from trimtab import AsyncClient
from trimtab_cli.output import note
from trimtab_collector.jobs.load import COUNT_SECONDS
from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.states import RunState, Trigger
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

_TEAMS = 20
_MODELS = 100
_LONGEST_PAUSE_SECONDS = 30
_AGE_SECONDS = 3600
# So one job in 10,000 ends each second, and another starts.
_LIFE_SECONDS = 10_000
_HANGS = 20
_HANGS_BEGIN_WITHIN_SECONDS = 20
_TOLD_WITHIN_SECONDS = 60
_SCRAPE_SECONDS = 30
_BASELINE_CALLS = 2000
_FREEZE_AFTER_SECONDS = 5
_RECOVERED_FOR_SECONDS = 15


class Installation:
    def __init__(
        self, stack: Stack, client: AsyncClient, tasks: asyncio.TaskGroup, tokens: list[str]
    ) -> None:
        self.tally = Tally()
        self.runs: list[SimulatedRun] = []
        self.healthy: list[SimulatedRun] = []
        self.hung: list[SimulatedRun] = []
        self.read_seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.most_silent = 0
        self._stack, self._client, self._tasks = stack, client, tasks
        self._access = split_address(stack.address(COLLECTOR.name), ""), tokens

    async def start(self, age_seconds: float) -> None:
        run = self._new_run(age_seconds)
        await run.start(self._tasks)
        self.healthy.append(run)

    async def fill(self, jobs: int) -> None:
        """Returns when every rank has had its first turn to report."""
        await asyncio.gather(*(self.start(_AGE_SECONDS) for _ in range(_MODELS)))
        while self.tally.calls["Report"] < 2 * _MODELS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        copies = [self._new_run(_AGE_SECONDS) for _ in range(jobs - _MODELS)]
        spread = min(_LONGEST_PAUSE_SECONDS, jobs / 100)
        # The event loop waits for this, so that the models stay as they are stored.
        copy_records(self._stack, self.runs[:_MODELS], copies, COUNT_SECONDS + 1 + 2 * spread)
        for run in copies:
            first = COUNT_SECONDS + 1 + random.uniform(0, spread)
            # Launchers pause twice as long as ranks, so they are spread over twice the time.
            run.go_on(self._tasks, after_seconds=first, launcher_lag=random.choice((0, spread)))
        self.healthy += copies
        await asyncio.sleep(COUNT_SECONDS + 1 + spread)

    def _new_run(self, age_seconds: float) -> SimulatedRun:
        self.runs.append(SimulatedRun(len(self.runs), *self._access, self.tally, age_seconds))
        return self.runs[-1]

    def take_one(self) -> SimulatedRun:
        return self.healthy.pop(random.randrange(len(self.healthy)))

    async def replace_one(self) -> None:
        await asyncio.gather(self.take_one().stop(leave=True), self.start(0))

    async def hang_one(self) -> None:
        if len(self.hung) < _HANGS:
            self.hung.append(self.take_one())
            self.hung[-1].hang(frozen=len(self.hung) % 2 == 0)

    async def show_progress(self) -> None:
        note(f"{time.strftime('%X')} calls so far: {dict(self.tally.calls)}")

    async def look(self) -> None:
        job = random.choice(self.healthy).job
        await self._timed("job", self._client.job(job))
        await self._timed("diagnose", self._client.diagnose(job))

    async def scrape(self) -> None:
        text = await self._timed("metrics", asyncio.to_thread(fetch, self._stack, "/metrics"))
        flags = [line for line in text.splitlines() if line.startswith("trimtab_job_silent{")]
        assert len(flags) >= len(self.healthy) - _MODELS, "/metrics lacks running jobs"
        silent = [line for line in flags if line.endswith(" 1.0")]
        wrong = [line for line in silent if not any(run.run_id in line for run in self.hung)]
        self.most_silent = max(self.most_silent, len(wrong))

    async def _timed(self, name: str, read: Awaitable[Any]) -> Any:
        started = time.perf_counter()
        answer = await read
        self.read_seconds[name].append(time.perf_counter() - started)
        return answer


def copy_records(
    stack: Stack, models: list[SimulatedRun], copies: list[SimulatedRun], excused_seconds: float
) -> None:
    """Each copy gets the documents of a model of its own team, under its own names."""
    with pymongo.MongoClient[dict[str, Any]](stack.mongo_url) as mongo:
        database = mongo["trimtab"]
        uids = {each["_id"]: each["uid"] for each in database["collector_jobs"].find()}
        pairs = list(zip(copies, itertools.cycle(models)))
        names = [
            run.take_after(model) | {uids[model.job]: str(uuid.uuid4())} for run, model in pairs
        ]
        excused = {"excused_until": datetime.now(UTC) + timedelta(seconds=excused_seconds + 5)}
        for kind in ("jobs", "members", "signals", "cases", "runs"):
            collection, originals = database[f"collector_{kind}"], defaultdict(list)
            for stored in collection.find({}, {"outbox": 0}):
                encoded = bson.encode(stored | excused if kind == "members" else stored)
                originals[stored.get("job", stored["_id"])].append(encoded)
            made: list[Any] = [
                RawBSONDocument(functools.reduce(_rename, renamed.items(), encoded))
                for (_, model), renamed in zip(pairs, names, strict=True)
                for encoded in originals[model.job]
            ]
            collection.insert_many(made)


def _rename(encoded: bytes, names: tuple[str, str]) -> bytes:
    return encoded.replace(names[0].encode(), names[1].encode())


async def repeat(
    work: Callable[[], Coroutine[Any, Any, None]], every: float, seconds: float
) -> None:
    """On the clock, however long each turn takes."""
    async with asyncio.TaskGroup() as turns:
        for _ in range(max(1, int(seconds / every))):
            turns.create_task(work())
            await asyncio.sleep(min(every, seconds))


async def idle_call_seconds(stack: Stack, pid: int) -> float:
    before = cpu_seconds(pid)
    with linked(stack, api.ReportsStub) as reports:
        for _ in range(_BASELINE_CALLS // 50):
            await asyncio.gather(*(reports.get_time() for _ in range(50)))
    return (cpu_seconds(pid) - before) / _BASELINE_CALLS


async def freeze(pid: int, seconds: float) -> None:
    if seconds:
        await asyncio.sleep(_FREEZE_AFTER_SECONDS)
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)


async def measure(stack: Stack, jobs: int, seconds: float, frozen_for: float) -> dict[str, Any]:
    processes = pids(stack) | {"generator": os.getpid()}
    collector = processes[COLLECTOR.name]
    baseline = await idle_call_seconds(stack, collector)
    async with stack.client(client_type=AsyncClient) as client, asyncio.TaskGroup() as tasks:
        teams = [f"team-{number}" for number in range(_TEAMS)]
        tokens = [(await client.create_token(each, "trainer", [each])).token for each in teams]
        them = Installation(stack, client, tasks, tokens)
        await them.fill(jobs)
        tally = them.tally
        gc.freeze()
        calls, began = tally.calls.copy(), time.time()
        used = {name: cpu_seconds(pid) for name, pid in processes.items()}
        tally.report_seconds.clear()
        await asyncio.gather(
            repeat(them.replace_one, _LIFE_SECONDS / jobs, seconds),
            repeat(them.hang_one, _HANGS_BEGIN_WITHIN_SECONDS / _HANGS, seconds),
            repeat(them.look, 2, seconds),
            repeat(them.show_progress, 15, seconds),
            repeat(them.scrape, _SCRAPE_SECONDS, seconds),
            freeze(collector, frozen_for),
        )
        took, calls, waits = time.time() - began, tally.calls - calls, list(tally.report_seconds)
        cores = {name: (cpu_seconds(pid) - used[name]) / took for name, pid in processes.items()}
        await asyncio.gather(*(run.stop(leave=False) for run in them.healthy + them.hung))
    told = [(run.told_of_hang_at or time.time()) - run.hangs_at for run in them.hung]
    return {
        "jobs": jobs,
        "pause_seconds": tally.pause_seconds,
        "reports_per_second": calls["Report"] / took,
        "calls_shed": calls["shed"],
        "failed_calls": {name: n for name, n in tally.calls.items() if name.startswith("failed")},
        "seconds_since_a_failure": min(took, began + took - tally.failed_at),
        "report_p50_seconds": statistics.median(waits),
        "report_p99_seconds": statistics.quantiles(waits, n=100)[-1],
        "cores": cores,
        "idle_call_microseconds": baseline * 1e6,
        "report_over_idle_call": cores[COLLECTOR.name] * took / calls["Report"] / baseline,
        "collector_peak_mb": peak_resident_mb(collector),
        "hangs": len(told),
        "hangs_told": sum(run.told_of_hang_at is not None for run in them.hung),
        "hang_median_seconds": statistics.median(told),
        "hang_worst_seconds": max(told),
        "healthy_called_silent": them.most_silent,
        "read_median_seconds": {k: statistics.median(v) for k, v in them.read_seconds.items()},
        "read_worst_seconds": {k: max(v) for k, v in them.read_seconds.items()},
        "steps_acknowledged": tally.steps,
        **audit(stack, {run.job for run in them.hung}, began, took),
    }


def audit(stack: Stack, hung: set[str], began: float, seconds: float) -> dict[str, float]:
    """Reads the database itself, which also shows what no client was told."""
    with pymongo.MongoClient[dict[str, Any]](stack.mongo_url) as mongo:
        database = mongo["trimtab"]
        batches = database["collector_batches"].find({"rank": 0}, {"batch": 1})
        steps = sum(len(native.Batch.FromString(each["batch"]).steps.number) for each in batches)
        events = [json.loads(each["payload"]) for each in database["collector_events"].find()]
        due_again = datetime.fromtimestamp(began + 20, UTC)
        reviewed = database["collector_cases"].count_documents({"review_at": {"$gt": due_again}})
        rolled_up = database["collector_rollups"].count_documents({})
    called_hung = {
        each["subject"] for each in events if each["data"].get("trigger") == Trigger.HANG
    }
    usage = [each for each in events if each["type"] == "job.usage"]
    return {
        "steps_stored": steps,
        "healthy_called_hung": len(called_hung - hung),
        "lost": sum(each["data"].get("state") == RunState.LOST for each in events),
        "usage_events_per_second": sum(int(e["id"][:16], 16) > began * 1e9 for e in usage)
        / seconds,
        "runs_reviewed": reviewed,
        "runs_rolled_up": rolled_up,
    }


def shortfalls(result: dict[str, Any], *, was_frozen: bool) -> list[str]:
    recovery = {"it did not recover": result["seconds_since_a_failure"] > _RECOVERED_FOR_SECONDS}
    keeping_up = {
        "calls failed": not result["failed_calls"],
        "calls were shed": not result["calls_shed"],
        "a hang was missed": result["hangs_told"] == result["hangs"],
        "a hang was told late": result["hang_worst_seconds"] < _TOLD_WITHIN_SECONDS,
    }
    held = (recovery if was_frozen else keeping_up) | {
        "steps were lost": result["steps_stored"] == result["steps_acknowledged"],
        "a healthy job was called hung": not result["healthy_called_hung"],
        "a healthy job was called silent": not (result["healthy_called_silent"] or result["lost"]),
    }
    return [complaint for complaint, holds in held.items() if not holds]


def pin(stack: Stack) -> None:
    own, other = sorted(os.sched_getaffinity(0))[-2:]
    for name, pid in (pids(stack) | {"generator": os.getpid()}).items():
        for thread in psutil.Process(pid).threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {own if name == COLLECTOR.name else other})


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.many_jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000, help="More than 100.")
    parser.add_argument("--seconds", type=float, default=90, help="At least 80, to see each hang.")
    parser.add_argument("--reports-per-second", help="The collector's setting of that name.")
    parser.add_argument(
        "--freeze", type=float, default=0, help="Stop the collector for these seconds, under 25."
    )
    parser.add_argument("--json", action="store_true", help="It always prints JSON.")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(200_000)
    note(f"a profile has {sample_profile(3000).ByteSize():,} bytes")
    rate = options.reports_per_second
    settings = {"TRIMTAB_REPORTS_PER_SECOND": rate} if rate else {}
    with tempfile.TemporaryDirectory() as home, Stack(home, **settings) as stack:
        pin(stack)
        result = uvloop.run(measure(stack, options.jobs, options.seconds, options.freeze))
        print(json.dumps(result, indent=2), flush=True)
    sys.exit("; ".join(shortfalls(result, was_frozen=bool(options.freeze))) or 0)


if __name__ == "__main__":
    main()
