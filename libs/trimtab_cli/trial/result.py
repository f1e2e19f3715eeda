"""Turns what was seen of a trial into its result, and says why one cannot be used."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trimtab.settings.setting import Machine, Observation, State
from trimtab_cli.trial import measure
from trimtab_cli.trial.guard import NOT_GUARDED
from trimtab_cli.trial.plan import Ending, Throughput, TrialPlan, TrialResult
from trimtab_cli.trial.reports import Reports
from trimtab_core.units import format_bytes


@dataclass
class Run:
    """What the supervisor sees of a job from outside."""

    started_at: float
    ending: Ending | None = None
    exit_code: int = 0
    peak_memory_bytes: int = 0
    peak_gpu_memory_bytes: int = 0
    output: str = ""
    why_no_steps: str = ""
    is_in_a_copy: bool = False
    held_back_files: Sequence[str] = ()


def result_of(plan: TrialPlan, run: Run, reports: Reports) -> TrialResult:
    assert run.ending is not None
    leader, ranks, seen = reports.leader, reports.ranks, reports.settings
    compared = plan.stop.compared_steps
    in_all = len(leader.steps) if run.ending is Ending.FINISHED else plan.steps_in_all
    found = measure.throughput(leader.steps, leader.rhythm, compared, in_all)
    problem = _failure(run) or _too_few(run, len(leader.steps), found) or _unapplied(plan, seen)
    has_gpu = leader.has_gpu or bool(run.peak_gpu_memory_bytes)
    return TrialResult(
        run.ending,
        Machine(len(os.sched_getaffinity(0)), len(ranks) or 1, has_gpu),
        None
        if problem or found is None
        else replace(found, work_per_second=found.work_per_second * len(ranks)),
        problem,
        run.exit_code,
        steps=len(leader.steps),
        start_up_seconds=max(0, leader.first_step_at - run.started_at),
        wall_seconds=time.monotonic() - run.started_at,
        settings=seen,
        peak_memory_bytes=run.peak_memory_bytes,
        peak_gpu_memory_bytes=run.peak_gpu_memory_bytes,
        losses={n: loss for n, loss in leader.losses.items() if n <= (compared or n)},
        findings=reports.findings() if plan.diagnose else (),
        held_back_files=run.held_back_files,
        held_back_trackers=sorted(reports.trackers),
        output=run.output,
    )


def _failure(run: Run) -> str:
    if run.ending is Ending.OUT_OF_MEMORY:
        return f"The job ran out of memory, at {format_bytes(run.peak_memory_bytes)}."
    if run.ending is not Ending.FAILED:
        return ""
    if run.exit_code == NOT_GUARDED and run.output.count("\n") == 1:
        return f"The job was not started: {run.output.strip()}."
    failed = f"The job failed with status {run.exit_code}"
    if run.is_in_a_copy and "Permission denied" in run.output:
        return (
            f"{failed}, probably because a trial may write only inside its working directory here. "
            "Give the job a relative path for its outputs."
        )
    return f"{failed}."


def _too_few(run: Run, steps: int, found: Throughput | None) -> str:
    if found is not None:
        return ""
    if run.ending is Ending.TIMED_OUT:
        return f"The time ran out after {steps} steps, which is too few to measure."
    if steps:
        return f"The job made {steps} steps, which is too few to measure."
    why = run.why_no_steps.partition("verdict")[2].lstrip(":. ")
    return f"No steps were seen{': ' + why if why else '.'}"


def _unapplied(plan: TrialPlan, seen: dict[str, Observation]) -> str:
    for name in plan.settings:
        if name not in seen:
            return f"The job has nothing for {name} to change."
        if seen[name].state is State.REFUSED:
            return f"{name} was refused: {seen[name].reason}."
    return ""
