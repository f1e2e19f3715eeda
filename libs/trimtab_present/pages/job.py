"""A job's page."""

import asyncio
import shlex
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab_core import switches
from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, SWITCH
from trimtab_core.states import ENDINGS, CauseName, RunState
from trimtab_present import verdicts
from trimtab_present.charts import job as charts
from trimtab_present.charts.plot import Plot
from trimtab_present.pages.client import Fetcher
from trimtab_present.pages.render import CALM, LIVE, Page, Query
from trimtab_protos.trimtab.brain.v1 import Advice, RoleAdvice
from trimtab_protos.trimtab.collector import v1 as api

_FEW_RUNS = 10
_ALL_RUNS = 499
_LATEST_STEPS = 20
_SWITCH_MEANINGS = {
    switches.STEP: "Each step",
    switches.FORWARD: "Forward and backward passes",
    switches.COMMUNICATION: "Collectives and transfers",
    switches.DATA_LOADER: "Waits for data",
    switches.CHECKPOINT: "Checkpoints",
}


class RoleCharts(NamedTuple):
    role: str
    usage: api.RoleUsage | None
    cpu: Plot
    memory: Plot


async def job(fetcher: Fetcher, query: Query) -> Page:
    name, ask = full_name(query.get("name", ""), "name"), fetcher.ask
    listed = _ALL_RUNS if query.get("rows") == "all" else _FEW_RUNS
    of_run, advice, status, changes = await asyncio.gather(
        _of_run(fetcher, name, query, listed),
        ask(BRAIN, lambda c: c.advise(name)),
        ask(SWITCH, lambda c: c.trace_status(name)),
        ask(SWITCH, lambda c: c.trace_history(name)),
    )
    run, series = of_run["run"], of_run["series"]
    captures = [change.capture for change in changes or () if change.capture]
    content = of_run | {
        "name": name,
        "advice": advice,
        "roles": _role_charts(series, run, advice) if run else [],
        "status": status,
        "switch_meanings": _SWITCH_MEANINGS,
        "captures": [capture for capture in captures if run and capture.run_id == run.id],
    }
    is_over = run is not None and run.state != RunState.RUNNING and not fetcher.gaps
    return Page("job", name, "jobs", CALM if is_over else LIVE, content)


async def _of_run(fetcher: Fetcher, name: str, query: Query, listed: int) -> dict[str, Any]:
    """The part of the page's content that comes from the collector."""
    ask = fetcher.ask
    found, runs = await asyncio.gather(
        ask(COLLECTOR, lambda c: c.job_with_run(name, query.get("run", "")), optional=False),
        ask(COLLECTOR, lambda c: c.latest_runs(name, listed + 1)),
    )
    if found is None or (run := found.run) is None:
        return {"run": None, "series": None, "is_latest": True}
    is_latest = not any(each.latest and each.id != run.id for each in runs or ())
    row = _row_of(run, latest=is_latest)
    # The latest run's splits come with its diagnosis, and are left out if that does not answer.
    series, of_any_attempt = await asyncio.gather(
        ask(COLLECTOR, lambda c: c.charts(run.id)),
        ask(COLLECTOR, lambda c: c.diagnoses_of(run, with_splits=not is_latest)),
    )
    diagnoses = [each for each in of_any_attempt or () if each.attempt == run.attempt]
    present = None
    if is_latest:
        present = await ask(COLLECTOR, lambda c: c.recent_diagnosis(run, diagnoses))
    slowdowns = [each for each in diagnoses if each.findings]
    diagnosis = present or next(iter(slowdowns or diagnoses), api.Diagnosis())
    return {
        "run": run,
        "is_latest": is_latest,
        "command": shlex.join(run.command),
        "ending": verdicts.how_it_ended(row) + ("" if present else _cause_in_brief(run)),
        "failures": {*ENDINGS, CauseName.HANG},
        "runs": [row if each.id == run.id else each for each in (runs or [])[:listed]],
        "has_more_runs": listed == _FEW_RUNS < len(runs or []),
        "series": series or api.Charts(),
        "diagnosis": diagnosis,
        "about_the_run": [*diagnosis.notes, *verdicts.whole_run(diagnosis)],
        "earlier_slowdowns": [each for each in slowdowns if each.findings != diagnosis.findings],
        **_step_charts(
            series or api.Charts(), diagnosis, slowdowns, query.get("steps") == "latest"
        ),
    }


def _cause_in_brief(run: api.Run) -> str:
    """Only a job's latest run has the whole finding."""
    return f" What ended it: {run.failure.brief}." if run.failure and run.failure.brief else ""


def _row_of(run: api.Run, *, latest: bool) -> api.RunRow:
    """The list's own row for a running run may be a minute old."""
    progress = run.progress or api.Progress()
    return api.RunRow(
        *(run.job, run.id, latest, run.state, run.started_at, run.ended_at, run.exit_code),
        steps=progress.steps,
        steps_per_second=progress.steps_per_second,
        memory_peak_bytes=max((role.memory_peak_bytes for role in run.usage), default=0),
    )


def _step_charts(
    series: api.Charts,
    diagnosis: api.Diagnosis,
    slowdowns: Sequence[api.Diagnosis],
    only_latest: bool,
) -> dict[str, Any]:
    at_fault = {rank for finding in diagnosis.findings for rank in finding.ranks}
    splits = charts.step_splits(diagnosis.splits, at_fault)
    used = {part.name for split in splits for part in split.parts}
    drawn: dict[str, Any] = dict.fromkeys(("step_time", "heat_map", "step_seconds"))
    whole, latest = series.step_seconds, series.latest_step_seconds
    if whole and latest:
        recent = [each.mean for each in charts.intervals(latest)][-_LATEST_STEPS:]
        drawn["step_seconds"] = statistics.median(recent)
        drawn["step_time"] = charts.step_time(latest if only_latest else whole, slowdowns)
        if len(series.ranks) > 1:
            drawn["heat_map"] = charts.heat_map(series.ranks, charts.step_axis(whole), at_fault)
    return drawn | {
        "splits": splits,
        "split_parts": {name: text for name, text in verdicts.STEP_PARTS.items() if name in used},
    }


def _role_charts(series: api.Charts, run: api.Run, advice: Advice | None) -> list[RoleCharts]:
    usages = {each.role: each for each in run.usage}
    advised = {each.role: each for each in (advice.roles if advice else ())}
    drawn = []
    for each in series.roles:
        usage, wanted = usages.get(each.role), advised.get(each.role, RoleAdvice())
        asked = (usage.requested if usage else None) or api.Resources()
        if each.cpu_cores and each.memory_bytes:
            cpu = charts.cpu(each.cpu_cores, asked.cpu_cores, wanted.cpu_cores or 0)
            memory = charts.memory(each.memory_bytes, asked.memory_bytes, wanted.memory_bytes or 0)
            drawn.append(RoleCharts(each.role, usage, cpu, memory))
    return drawn
