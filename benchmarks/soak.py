"""Each service's peak resident memory through a mixed load, beside its size at the start.

The load has real jobs that turn slow and are traced and diagnosed, a job of many ranks, short jobs
that come and go, DLRover's reports and plans, searches, suggestions for Katib, benchmarks, the
console's pages and Prometheus's scrapes. Any failure in it ends the run.
"""

import argparse
import asyncio
import dataclasses
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil
import uvloop

from benchmarks import faulty_runs
from benchmarks.flood import Flood
from benchmarks.footprint import OUR_PROCESSES, peak_resident_mb, pids, resident_mb
from benchmarks.ingest import ROUTE, usage_report
from tests.manifests.cpe.manifests import benchmark, items
from tests.optimizer.compat.suggestion import wire as katib
from tests.support.attribution import STATE, fetch
from tests.support.brain import CREATE, GIB, Wire
from tests.support.console import Visitor
from tests.support.raw_grpc import channel
from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.stack import Stack
from trimtab import Client
from trimtab_cli.output import print_table, say
from trimtab_protos.trimtab.collector.v1 import ReportsStub

_LIMIT_MB = 250
_DLROVER_JOBS = 1000
_WIDE_RANKS = 256
_ALGORITHMS = ("BayesianOpt", "tpe", "BayesianOpt", "cmaes", "BayesianOpt", "sobol")
_KATIB_ALGORITHMS = ("bayesianoptimization", "multivariate-tpe", "sobol", "cmaes")

# A piece of the load is an endless generator, which yields what it has just done, and how many.
_Done = tuple[str, int]


def _faulty_jobs(stack: Stack, client: Client, lane: int) -> Iterator[_Done]:
    chance = random.Random(lane)
    for number in itertools.count(lane, 2):
        plan = faulty_runs.faulty_plan(number, chance)
        if plan.cpu_share:
            continue  # Its rival would take a core from the rest of the load.
        cause = faulty_runs.run(stack, client, dataclasses.replace(plan, step_seconds=0.1))
        if cause:
            assert Visitor.admin(stack).get("/download/trace", name=plan.name).status == 200
        Visitor.admin(stack).page("/job", name=plan.name)
        yield "slow jobs diagnosed", bool(cause)


def _searches(stack: Stack, client: Client) -> Iterator[_Done]:
    command = ("sh", "-c", "sleep 0.5; echo y=$(( {a} * (200 - {a}) + {b} )) z={b}")
    for algorithm in itertools.cycle(_ALGORITHMS):
        search = client.tune(
            command,
            {"a": "1..128", "b": "1..128"},
            maximize="y",
            limits="z<=100",
            trials=30,
            parallel=2,
            algorithm=algorithm,
            oversubscribe=True,
        )
        assert search.state == "succeeded", search.message
        client.export_experiment(search.name, "optuna")
        for page in ("/experiment", "/download/report"):
            Visitor.admin(stack).page(page, name=search.name)
        yield "trials", len(search.trials)


def _suggestions(stack: Stack) -> Iterator[_Done]:
    space = [katib.ranged(name, katib.DOUBLE, "0", "1") for name in "xy"]
    with channel(stack.address("optimizer-service", "katib")) as opened:
        for algorithm in itertools.cycle(_KATIB_ALGORITHMS):
            trials: list[bytes] = []
            for _ in range(10):
                points = katib.Katib(opened).suggest(algorithm, space, 3, trials)
                trials += [katib.trial(point, float(point["x"])) for point in points]
                yield "suggestions", len(points)


def _benchmarks(client: Client) -> Iterator[_Done]:
    name, matrix = "soak/matrix", {"configurations": items(c=[1, 2])}
    manifest = benchmark(name, "echo score={{.c}}", iteration=matrix, repetition=2)
    client.apply(manifest, builds=["0"], oversubscribe=True, wait=True)
    for build in itertools.count(1):
        client.announce_builds(name, str(build), wait=True)
        client.compare(name)
        yield "builds", 1


def _plans(stack: Stack) -> Iterator[_Done]:
    with Wire(stack) as wire:
        for number in itertools.count():
            job = wire.job(f"soak/recurring-{number % 10}").report(type="ps")
            job.plan(CREATE)
            job.sample(times=10, worker=[(2, GIB)] * 6, ps=[(4, GIB)] * 2)
            assert job.plan("job_stage_worker_running")
            job.end()
            yield "plans", 2


def _watching(stack: Stack, client: Client) -> Iterator[_Done]:
    while True:
        for page in ("/", "/jobs", "/nodes", "/experiments", "/benchmarks", "/events"):
            Visitor.admin(stack).page(page)
            yield "pages", 1
        for service in OUR_PROCESSES:
            fetch(stack, "/metrics", address=stack.address(service, "http"))
        fetch(stack, STATE)
        client.advise_all(20)


async def _reports(stack: Stack) -> AsyncIterator[_Done]:
    while True:
        bodies = [usage_report(job) for job in range(_DLROVER_JOBS)]
        flood = Flood(stack.address("brain-service"), ROUTE, connections=16, in_flight=128)
        await flood.send(iter(bodies))
        yield "DLRover reports", len(flood.seconds)


async def _wide_job(stack: Stack) -> AsyncIterator[_Done]:
    with linked(stack, ReportsStub) as reports:
        ranks = await ranks_of(reports, "soak/wide", _WIDE_RANKS)
        while True:
            await asyncio.gather(*(rank.report([0.1] * 20) for rank in ranks))
            yield "reports of the wide job", len(ranks)


async def _short_jobs(stack: Stack, client: Client) -> AsyncIterator[_Done]:
    with linked(stack, ReportsStub) as reports:
        for number in itertools.count():
            rank = await MadeUpRank(reports, f"soak/short-{number}", age_seconds=1).join()
            await rank.report([0.01] * 100)
            await rank.leave()
            if number % 2:
                await asyncio.to_thread(client.delete_job, rank.job)
            yield "short jobs", 1


async def _in_threads(piece: Iterator[_Done]) -> AsyncIterator[_Done]:
    while True:
        yield await asyncio.to_thread(next, piece)


async def _soak(stack: Stack, client: Client, seconds: float) -> dict[str, Any]:
    suite, done, deadline = pids(stack), Counter[str](), time.monotonic() + seconds
    sizes: dict[str, list[float]] = {name: [resident_mb(pid)] for name, pid in suite.items()}
    children: dict[str, float] = defaultdict(float)

    async def keep_up(piece: AsyncIterator[_Done], every: float) -> None:
        while (started := time.monotonic()) < deadline:
            what, count = await anext(piece)
            done[what] += count
            await asyncio.sleep(started + every - time.monotonic())

    async def weigh() -> None:
        while time.monotonic() < deadline:
            for name, pid in suite.items():
                sizes[name].append(resident_mb(pid))
            for name in OUR_PROCESSES:
                children[name] = max(children[name], _helpers_mb(suite[name]))
            await asyncio.sleep(0.5)

    # Each piece, with the seconds from one turn to the next.
    pieces = [
        *((_in_threads(_faulty_jobs(stack, client, lane)), 0) for lane in range(2)),
        (_in_threads(_searches(stack, client)), 0),
        (_in_threads(_suggestions(stack)), 2),
        (_in_threads(_benchmarks(client)), 20),
        (_in_threads(_plans(stack)), 2),
        (_in_threads(_watching(stack, client)), 1),
        (_reports(stack), 10),
        (_wide_job(stack), 2),
        (_short_jobs(stack, client), 0.2),
    ]
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(pieces)))
    await asyncio.gather(weigh(), *itertools.starmap(keep_up, pieces))
    if pids(stack) != suite:
        raise SystemExit("a process was restarted during the load")
    processes = {
        name: {
            "start_mb": series[0],
            "halfway_mb": series[len(series) // 2],
            "end_mb": series[-1],
            # The kernel's mark is approximate, and can lie below a size that was seen.
            "peak_mb": max(peak_resident_mb(suite[name]), *series),
            "children_peak_mb": children[name],
        }
        for name, series in sizes.items()
    }
    largest = max(processes[name]["peak_mb"] for name in OUR_PROCESSES)
    return {"processes": processes, "largest_mb": largest, "limit_mb": _LIMIT_MB, "done": done}


def _helpers_mb(pid: int) -> float:
    """What a service's children and their forks hold at this moment, without the trials."""
    total, service = 0.0, psutil.Process(pid)
    for child in service.children():
        with suppress(psutil.NoSuchProcess):
            # One that has not yet begun its own program still shows its parent's memory.
            if (program := child.cmdline()) != service.cmdline():
                total += peak_resident_mb(child.pid)
                for fork in child.children():
                    total += peak_resident_mb(fork.pid) if fork.cmdline() == program else 0
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as home,
        Stack(home, TRIMTAB_AUTO_TRACE="on") as stack,
        stack.client() as client,
    ):
        result = uvloop.run(_soak(stack, client, 60 * options.minutes))
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print_table(
            ("PROCESS", ">MB AT THE START", ">HALFWAY", ">END", ">PEAK", ">ITS CHILDREN'S"),
            (
                (name, *(f"{size:.0f}" for size in sizes.values()))
                for name, sizes in result["processes"].items()
            ),
        )
        say(", ".join(f"{count:,} {what}" for what, count in result["done"].items()))
        say(f"The largest service took {result['largest_mb']:.0f} MB; the limit is {_LIMIT_MB}.")
    sys.exit(result["largest_mb"] >= _LIMIT_MB)


if __name__ == "__main__":
    main()
