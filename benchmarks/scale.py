"""How time and memory grow when jobs, ranks, steps or trials grow tenfold.

Each size has a suite of its own, which first does a little of the same work, so that what is loaded
once is not counted. The usual size is run ten times, half before the tenfold run and half after it,
so that both sizes see the same drift in the machine's speed and the same periodic work. The phases
are timed apart, so that a cheap one cannot hide a quadratic one.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Any

import uvloop

from benchmarks.footprint import OUR_PROCESSES, cpu_seconds, peak_resident_mb, pids
from tests.support.attribution import fetch
from tests.support.backlog import worked_off
from tests.support.console import Visitor
from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.stack import Stack
from trimtab import AsyncClient
from trimtab_cli.output import note, print_table, say
from trimtab_core.rpc.discovery import SWITCH
from trimtab_protos.trimtab.collector.v1 import ReportsStub
from trimtab_protos.trimtab.switch import v1 as switch

_FACTOR = 10
_WARM_UP_SHARE = 0.1
_JOBS_AT_ONCE = 50
_STEPS_PER_REPORT = 200
_STEP_SECONDS = 0.01
_REPORTS_PER_RANK = 10
# Each node has a connection to each service.
_RANKS_PER_NODE = 8
_PATIENCE_SECONDS = 1200
_CLOCKS = ("seconds", "cpu_seconds")

# Does so much work under a name, and yields the name of each phase as it ends.
_Work = Callable[[Stack, AsyncClient, str, int], AsyncIterator[str]]


def _step_times(count: int) -> list[float]:
    return [_STEP_SECONDS * random.uniform(0.98, 1.02) for _ in range(count)]


async def _page(stack: Stack, path: str, **query: str) -> None:
    page = await asyncio.to_thread(Visitor.admin(stack).page, path, **query)
    assert "is not answering" not in page, f"{path} came with a gap"


async def _jobs(stack: Stack, client: AsyncClient, name: str, count: int) -> AsyncIterator[str]:
    names = [f"{name}-{number}" for number in range(count)]
    ranks: list[MadeUpRank] = []

    async def start(job: str) -> None:
        ranks.append(await MadeUpRank(reports, job, age_seconds=1).join(cpu=4, memory=2**33))

    async def in_waves(work: Callable[[Any], Any], items: list[Any]) -> None:
        for first in range(0, count, _JOBS_AT_ONCE):
            await asyncio.gather(*map(work, items[first : first + _JOBS_AT_ONCE]))

    with linked(stack, ReportsStub) as reports:
        await in_waves(start, names)
        await in_waves(lambda rank: rank.report(_step_times(100)), ranks)
        await worked_off(stack, _PATIENCE_SECONDS)
        yield "start and report"
        assert len(await client.jobs()) >= count
        await client.use()
        await asyncio.to_thread(fetch, stack, "/metrics")
        await _page(stack, "/")
        yield "list, top and scrape, all running"
        await in_waves(MadeUpRank.leave, ranks)
    await worked_off(stack, _PATIENCE_SECONDS)
    assert len(await client.advise_all()) == count
    yield "end and advise"
    await in_waves(client.delete_job, names)
    await worked_off(stack, _PATIENCE_SECONDS)
    yield "delete"


async def _ranks(stack: Stack, client: AsyncClient, name: str, count: int) -> AsyncIterator[str]:
    applied: asyncio.Queue[bool] = asyncio.Queue()

    async def follow(rank: MadeUpRank) -> None:
        switches = nodes[rank.rank // _RANKS_PER_NODE][1]
        request = switch.WatchRequest(rank.run_id, rank.id, rank.rank, count)
        async for reply in switches.watch(request, timeout=_PATIENCE_SECONDS):
            await switches.acknowledge(switch.AcknowledgeRequest(rank.id, reply.state.revision))
            applied.put_nowait(any(each.on for each in reply.state.switches))

    async def until_all_are(on: bool) -> None:
        for _ in range(count):
            while await applied.get() != on:
                pass

    with ExitStack() as links:
        nodes = [
            (
                links.enter_context(linked(stack, ReportsStub)),
                links.enter_context(linked(stack, switch.TraceSwitchesStub, SWITCH)),
            )
            for _ in range(0, count, _RANKS_PER_NODE)
        ]
        run_id, age = str(uuid.uuid4()), _REPORTS_PER_RANK * _STEPS_PER_REPORT * _STEP_SECONDS
        ranks = await asyncio.gather(
            *(
                MadeUpRank(nodes[rank // _RANKS_PER_NODE][0], name, run_id, rank, age).join()
                for rank in range(count)
            )
        )
        yield "join"
        async with asyncio.TaskGroup() as following:
            followers = [following.create_task(follow(rank)) for rank in ranks]
            await until_all_are(False)
            await client.trace_on(name)
            await until_all_are(True)
            assert len((await client.trace_status(name)).applied_ranks) == count
            for follower in followers:
                follower.cancel()
        yield "subscribe and switch"
        for _ in range(_REPORTS_PER_RANK):
            await asyncio.gather(*(rank.report(_step_times(_STEPS_PER_REPORT)) for rank in ranks))
        await client.diagnose(name)
        await _page(stack, "/job", name=name)
        yield "report, diagnose and show"
        await asyncio.gather(*(rank.leave() for rank in ranks))
    assert (await client.job(name)).state == "succeeded"
    yield "leave"


async def _steps(stack: Stack, client: AsyncClient, name: str, count: int) -> AsyncIterator[str]:
    with linked(stack, ReportsStub) as reports:
        ranks = await ranks_of(reports, name, 2, age_seconds=count * _STEP_SECONDS)
        for _ in range(count // _STEPS_PER_REPORT):
            await asyncio.gather(*(rank.report(_step_times(_STEPS_PER_REPORT)) for rank in ranks))
        await asyncio.gather(*(rank.leave() for rank in ranks))
    await client.diagnose(name)
    await _page(stack, "/job", name=name)
    yield "report, diagnose and show"
    assert sum([1 async for _ in client.steps(name)]) == len(ranks) * count
    yield "read"


async def _trials(stack: Stack, client: AsyncClient, name: str, count: int) -> AsyncIterator[str]:
    command = ("sh", "-c", "echo y=$(( {a} * (200 - {a}) + {b} ))")
    for algorithm in ("grid", "BayesianOpt"):
        search = await client.tune(
            command,
            {"a": "1..128", "b": "1..128"},
            maximize="y",
            trials=count,
            name=f"{name}-{algorithm.lower()}",
            algorithm=algorithm,
            confirmations=0,
            cold_start=True,
        )
        assert [trial.state for trial in search.trials] == ["succeeded"] * count
        yield f"search, {algorithm}"
    await client.export_experiment(search.name)
    await _page(stack, "/experiment", name=search.name)
    yield "export and show"


# Each with its usual size.
_WORK: dict[str, tuple[_Work, int]] = {
    "jobs": (_jobs, 200),
    "ranks": (_ranks, 100),
    "steps": (_steps, 50_000),
    "trials": (_trials, 100),
}


class _Meter:
    """Does work on a suite, and adds up what each phase takes."""

    def __init__(self, stack: Stack, work: _Work) -> None:
        self._stack = stack
        self._work = work
        self._pids = pids(stack)
        self._runs = 0
        self._phases: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._warm_mb = self._first_run_mb = 0.0

    async def warm_up(self, size: int) -> None:
        async with self._stack.client(client_type=AsyncClient) as client:
            async for _ in self._work(self._stack, client, "scale/warm-up", size):
                pass
        self._warm_mb = self._peak_mb()

    async def run(self, size: int) -> None:
        self._runs += 1
        async with self._stack.client(client_type=AsyncClient) as client:
            before = self._clocks()
            async for phase in self._work(self._stack, client, f"scale/run{self._runs}", size):
                after = self._clocks()
                for clock in _CLOCKS:
                    self._phases[phase][clock] += after[clock] - before[clock]
                before = after
        self._first_run_mb = self._first_run_mb or self._peak_mb()

    def result(self) -> dict[str, Any]:
        """The mean times of the runs, and the memory of the first."""
        phases = {
            phase: {clock: sums[clock] / self._runs for clock in _CLOCKS}
            for phase, sums in self._phases.items()
        }
        totals = {clock: sum(each[clock] for each in phases.values()) for clock in _CLOCKS}
        memory = {"peak_mb": self._first_run_mb, "added_mb": self._first_run_mb - self._warm_mb}
        return {**totals, **memory, "phases": phases}

    def _clocks(self) -> dict[str, float]:
        used = sum(map(cpu_seconds, self._pids.values()))
        return {"seconds": time.perf_counter(), "cpu_seconds": used}

    def _peak_mb(self) -> float:
        return sum(peak_resident_mb(self._pids[name]) for name in OUR_PROCESSES)


def measure(what: str) -> dict[str, Any]:
    work, usual = _WORK[what]
    note(f"{usual:,} and {_FACTOR * usual:,} {what}")
    random.seed(0)
    with ExitStack() as suites:
        homes = [suites.enter_context(tempfile.TemporaryDirectory()) for _ in range(2)]
        small, large = (_Meter(suites.enter_context(Stack(home)), work) for home in homes)
        for meter in (small, large):
            uvloop.run(meter.warm_up(round(_WARM_UP_SHARE * usual)))
        half = [(small, usual)] * (_FACTOR // 2)
        for meter, size in (*half, (large, _FACTOR * usual), *half):
            uvloop.run(meter.run(size))
    once = {"size": usual, **small.result()}
    tenfold = {"size": _FACTOR * usual, **large.result()}
    ratios = {key: tenfold[key] / once[key] for key in (*_CLOCKS, "peak_mb")}
    return {"usual": once, "tenfold": tenfold, "ratios": ratios}


def _print(what: str, result: dict[str, Any]) -> None:
    small, large = result["usual"], result["tenfold"]

    def row(name: str, usual: dict[str, float], tenfold: dict[str, float]) -> list[str]:
        cells = [name]
        for key in _CLOCKS:
            ratio = f"{tenfold[key] / usual[key]:.1f}" if usual[key] else "-"
            cells += [f"{usual[key]:.2f}", f"{tenfold[key]:.2f}", ratio]
        return cells

    title = f"{small['size']:,} AND {large['size']:,} {what.upper()}"
    phases = [row(name, usual, large["phases"][name]) for name, usual in small["phases"].items()]
    print_table(
        (title, ">SECONDS", ">TENFOLD", ">RATIO", ">CPU SECONDS", ">TENFOLD", ">RATIO"),
        [*phases, row("all", small, large)],
    )
    say(
        f"The peaks of the five processes add up to {small['peak_mb']:.0f} and "
        f"{large['peak_mb']:.0f} MB, of which the work added {small['added_mb']:.1f} and "
        f"{large['added_mb']:.1f}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.scale", description=__doc__)
    parser.add_argument("--only", choices=_WORK, action="append")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    for what in options.only or _WORK:
        results[what] = measure(what)
        if not options.json:
            _print(what, results[what])
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
