"""How much more slowly pages load with 10,000 jobs and a job of a million steps than with the
demo's data. Two suites run side by side, and their pages are loaded in turn."""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pymongo import MongoClient

from tests.support.browser import chromium
from tests.support.console import Visitor
from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_cli.output import note
from trimtab_protos.trimtab.collector.v1 import ReportsStub

_DEMO_JOB = "/job?name=demo/spirals"
_LONG_JOB = "scale/long"
# Each page with the demo's data, and at scale.
_PAGES = {
    "overview": ("/", "/"),
    "jobs": ("/jobs", "/jobs"),
    "jobs, searched": ("/jobs?q=spirals", "/jobs?q=train"),
    "job, among many": (_DEMO_JOB, _DEMO_JOB),
    "job, of many steps": (_DEMO_JOB, f"/job?name={_LONG_JOB}"),
    "experiments": ("/experiments", "/experiments"),
}
_TARGET = 2.0
_ROUNDS = 21
_JOBS_AT_ONCE = 100
_STEPS_PER_REPORT = 200
_STEP_SECONDS = 0.01
_CATCH_UP_SECONDS = 1800


async def _fill(stack: Stack, jobs: int, steps: int) -> str:
    """Through the API that trainers use. Returns the last job's name."""
    rng = random.Random(0)

    def step_times(count: int) -> list[float]:
        return [_STEP_SECONDS * rng.uniform(0.9, 1.1) for _ in range(count)]

    with linked(stack, ReportsStub) as reports:

        async def short_job(name: str, *, fails: bool) -> None:
            rank = await MadeUpRank(reports, name, age_seconds=1).join(cpu=4, memory=2**33)
            await rank.report(step_times(100))
            await rank.leave(int(fails))

        ranks = await ranks_of(reports, _LONG_JOB, 2, age_seconds=steps * _STEP_SECONDS)
        for _ in range(steps // _STEPS_PER_REPORT):
            await asyncio.gather(*(rank.report(step_times(_STEPS_PER_REPORT)) for rank in ranks))
        await asyncio.gather(*(rank.leave() for rank in ranks))
        names = [f"team-{number % 50}/train-{number}" for number in range(jobs)]
        for first in range(0, jobs, _JOBS_AT_ONCE):
            some = names[first : first + _JOBS_AT_ONCE]
            await asyncio.gather(*(short_job(name, fails=rng.random() < 0.1) for name in some))
        await short_job("scale/last", fails=False)
    return "scale/last"


def _wait_until_quiet(stack: Stack, last_job: str) -> None:
    """Until the work that the burst has left is done, which would be measured with the pages.

    The other services hear of the jobs in order, and the collector closes each one's diagnosis.
    """
    with stack.client() as client, MongoClient[Any](stack.mongo_url) as mongo:

        def is_known() -> bool:
            time.sleep(2)
            return any(advice.job == last_job for advice in client.advise_all())

        wait_for(is_known, seconds=_CATCH_UP_SECONDS)
        cases, is_open = mongo.trimtab.collector_cases, {"review_at": {"$ne": None}}
        wait_for(lambda: cases.find_one(is_open) is None, seconds=_CATCH_UP_SECONDS)


def _fetch_ms(stack: Stack, path: str) -> float:
    started = time.perf_counter()
    page = Visitor.admin(stack).page(path)
    elapsed = time.perf_counter() - started
    assert "is not answering" not in page, f"{path} came with a gap"
    return 1000 * elapsed


def _load_ms(tab: Any, path: str) -> float:
    tab.goto(path)
    loaded = tab.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
    # Or it would keep refreshing while the other is measured.
    tab.goto("/sign-in")
    return float(loaded)


def _compare(small: Callable[[], float], large: Callable[[], float]) -> dict[str, float]:
    small(), large()
    pairs = [(small(), large()) for _ in range(_ROUNDS)]
    demo, scale = (statistics.median(times) for times in zip(*pairs, strict=True))
    return {"demo_ms": demo, "scale_ms": scale, "ratio": scale / demo}


def _make_homes(folder: Path, jobs: int, steps: int) -> None:
    with Stack(folder / "demo", TRIMTAB_AUTO_TRACE="") as demo:
        demo.cli("demo")
    shutil.copytree(demo.home, folder / "scale", ignore=shutil.ignore_patterns("run"))
    with Stack(folder / "scale") as stack:
        note(f"storing {jobs:,} jobs and {steps:,} steps")
        last_job = asyncio.run(_fill(stack, jobs, steps))
        note("waiting for the services to catch up")
        _wait_until_quiet(stack, last_job)


def measure(folder: Path) -> dict[str, dict[str, dict[str, float]]]:
    """By page: "server" is until the HTML has come, and "browser" until Chromium's load event."""
    with ExitStack() as cleanup:
        stacks = [cleanup.enter_context(Stack(folder / home)) for home in ("demo", "scale")]
        note("loading pages")
        figures = {
            page: {"server": _compare(*map(partial, [_fetch_ms] * 2, stacks, paths))}
            for page, paths in _PAGES.items()
        }
        if (program := shutil.which("chromium")) is None:
            note("chromium is not installed, so only the server is measured")
            return figures
        browser, tabs = cleanup.enter_context(chromium(program)), []
        for stack in stacks:
            console = stack.json("console")
            tabs.append(browser.new_context(base_url=console["url"]).new_page())
            tabs[-1].goto(console["console_link"])
        for page, paths in _PAGES.items():
            figures[page]["browser"] = _compare(*map(partial, [_load_ms] * 2, tabs, paths))
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--home", type=Path, help="keep the data here, and use what is here")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.home or Path(temporary)
        if not (folder / "scale").exists():
            _make_homes(folder, arguments.jobs, arguments.steps)
        figures = measure(folder)
    worst = max(row["ratio"] for page in figures.values() for row in page.values())
    if arguments.json:
        print(json.dumps({"pages": figures, "worst_ratio": worst, "target": _TARGET}, indent=2))
        return
    for page, rows in figures.items():
        for where, row in rows.items():
            print(
                f"{page:20}{where:8}demo {row['demo_ms']:6.1f} ms  "
                f"at scale {row['scale_ms']:6.1f} ms  ratio {row['ratio']:.2f}"
            )
    print(f"The worst ratio is {worst:.2f}; the target is {_TARGET:g} at most.")


if __name__ == "__main__":
    main()
