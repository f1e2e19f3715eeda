"""The lists of experiments and benchmarks, a page for each of the two, and a trial's page."""

import asyncio
import re
from contextlib import aclosing
from functools import partial

from trimtab_console.backend import Backend, Inquiry
from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_core.terms import watched_metrics
from trimtab_present.charts import benchmark as benchmark_charts
from trimtab_present.charts.experiment import Search
from trimtab_present.pages.render import CALM, LIVE, Page, Query
from trimtab_present.pages.tables import trial_rows
from trimtab_protos.trimtab.optimizer.v1 import (
    Comparison,
    Experiment,
    ExperimentSpec,
    Importance,
    Trial,
)

_MOST_TRENDS = 12
_MOST_MATRIX_ROWS = 500
_LOG_TAIL_BYTES = 2**17
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


async def listing(kind: str, inquiry: Inquiry, query: Query) -> Page:
    text, only, after = (query.get(name, "") for name in ("q", "only", "after"))
    found = await inquiry.require(
        OPTIMIZER, lambda b: b.search_experiments(text, kind, only, after=after)
    )
    content = {"found": found, "kind": kind}
    return Page("experiments", f"{kind.capitalize()}s", f"{kind}s", LIVE, content)


async def experiment(inquiry: Inquiry, query: Query) -> Page:
    """Or a benchmark, since the two share their names."""
    name = full_name(query.get("name", ""), "name")
    found = await inquiry.require(OPTIMIZER, lambda b: b.experiment(name))
    return await (_benchmark if found.benchmark else _search)(inquiry, query, found)


async def trial(inquiry: Inquiry, query: Query) -> Page:
    name = full_name(query.get("name", ""), "name")
    found, log = await asyncio.gather(
        inquiry.require(OPTIMIZER, lambda b: b.trial(name)),
        inquiry.ask(OPTIMIZER, partial(_log_tail, name)),
    )
    log = log or b""
    text = _TERMINAL_CODES.sub("", log[-_LOG_TAIL_BYTES:].decode(errors="replace"))
    # As on a terminal, a progress bar shows only what it last wrote.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    is_cut = len(log) > _LOG_TAIL_BYTES
    content = {"trial": found, "log": "\n".join(lines).rstrip(), "is_cut": is_cut}
    section = "benchmarks" if found.benchmark else "experiments"
    title = f"Trial {found.number} of {found.experiment}"
    return Page("trial", title, section, _refresh(inquiry, found), content)


async def _search(inquiry: Inquiry, query: Query, found: Experiment) -> Page:
    spec = found.spec or ExperimentSpec()
    objective = spec.objectives[0]

    def standing(trial: Trial) -> tuple[int, float]:
        """Those under way, the best, the other leaders, the rest, and those that cannot win."""
        if trial.state != "succeeded":
            return 5 if trial.ended_at else 0, 0
        if found.best and trial.name == found.best.name:
            return 1, 0
        value = trial.metrics[objective.metric]
        group = 4 if trial.broken_limits else 2 if trial.stage else 3
        return group, -value if objective.maximize else value

    content = {
        "experiment": found,
        "metrics": watched_metrics(spec),
        "rows": trial_rows(sorted(found.trials, key=standing), query),
        "progress": None,
    }
    if any(each.state == "succeeded" for each in found.trials):
        importance = await inquiry.ask(OPTIMIZER, lambda b: b.importance(found.name))
        search = Search(found, spec)
        content |= {
            "progress": search.progress(),
            "trade_off": search.trade_off(),
            "importance": importance or Importance(),
            "parallel": search.parallel(importance.shares if importance else {}),
        }
    return Page("experiment", found.name, "experiments", _refresh(inquiry, found), content)


async def _benchmark(inquiry: Inquiry, query: Query, found: Experiment) -> Page:
    assert found.benchmark is not None
    results = await inquiry.ask(OPTIMIZER, lambda b: b.benchmark_results(found.name)) or []
    builds = list(dict.fromkeys(result.build for result in results))
    build = query["build"] if query.get("build") in builds else builds[-1] if builds else ""
    comparison = None
    if build in builds[1:]:
        compare = partial(Backend.compare, name=found.name, by="build", build=build)
        comparison = await inquiry.ask(OPTIMIZER, compare)
    differences = (comparison or Comparison()).differences
    matrix = benchmark_charts.matrix([r for r in results if r.build == build], differences)
    slower = sorted(
        (each for each in differences if each.regression), key=lambda each: -abs(each.change or 0)
    )
    # Scenarios that regressed come first.
    regressed = {each.candidate.scenario_id for each in slower if each.candidate}
    scenarios = sorted(
        benchmark_charts.by_scenario(results).items(), key=lambda each: each[0][0] not in regressed
    )
    jobs = sorted(found.trials, key=lambda job: (job.state != "failed", -job.number))
    content = {
        "experiment": found,
        "builds": builds,
        "build": build,
        "comparison": comparison,
        "slower": slower,
        "matrix": matrix[:_MOST_MATRIX_ROWS],
        "matrix_size": len(matrix),
        "trends": [
            (scenario, benchmark_charts.trend(own, builds, build * (scenario in regressed)))
            for (scenario, _), own in scenarios[: _MOST_TRENDS * (len(builds) > 1)]
        ],
        "scenario_count": len(scenarios),
        "metrics": list(dict.fromkeys(result.key for result in results)),
        "rows": trial_rows(jobs, query),
    }
    return Page("benchmark", found.name, "benchmarks", _refresh(inquiry, found), content)


def _refresh(inquiry: Inquiry, found: Experiment | Trial) -> int:
    return CALM if found.ended_at and not inquiry.gaps else LIVE


async def _log_tail(name: str, backend: Backend) -> bytes:
    """With a byte more than is shown, if there is more."""
    tail = b""
    async with aclosing(backend.trial_log(name)) as pieces:
        async for piece in pieces:
            tail = (tail + piece)[-_LOG_TAIL_BYTES - 1 :]
    return tail
