"""The sentences of a verdict that the launcher, `diagnose`, the console and reports share."""

import dataclasses

from trimtab.settings import SETTINGS
from trimtab_core.states import NOT_SLOWDOWNS, CauseName, DiagnosisState, RunState, Trigger
from trimtab_core.units import format_bytes, format_ranks, format_seconds
from trimtab_present.wording import counted, elapsed
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, RunRow

# The parts of a traced step, by the fields of `TimeSplit`. A column is headed by the first word.
STEP_PARTS = {
    "compute": "Compute",
    "communication": "Transfer",
    "waiting": "Waiting for peers",
    "data_loader": "Loader",
    "checkpoint": "Checkpoint",
    "host_contention": "Host contention",
}
# What a headline says of a job whose first finding is no slowdown.
_PREDICATES: dict[str, str] = {
    CauseName.CRASH: "has failed",
    CauseName.OUT_OF_MEMORY: "ran out of memory",
    CauseName.PREEMPTED: "was preempted",
    CauseName.TIMED_OUT: "ran out of time",
    CauseName.CANCELLED: "was cancelled",
    CauseName.TOKEN_REFUSED: "can no longer report",
    CauseName.INTERRUPTED: "was interrupted",
    CauseName.MEMORY_GROWTH: "leaks memory",
}
_HANG_PREDICATES: dict[str, str] = {
    DiagnosisState.ENDED: "hung, and its run has ended",
    DiagnosisState.RECOVERED: "stood still for a while, and then went on",
}
_RUN_PARTS = {"start_up": "start-up", "steps": "useful steps", "data": "waits for data"}
_DUMP_PREDICATES: dict[str, str] = {
    DiagnosisState.SLOW: "show a hang",
    DiagnosisState.HEALTHY: "show no hang",
    DiagnosisState.UNKNOWN: "do not show whether the job hung",
}
_LEAST_SHARE_SHOWN = 0.01


def headline(diagnosis: Diagnosis) -> str:
    if not diagnosis.job and diagnosis.trigger == Trigger.HANG:
        return f"The Flight Recorder dumps {_DUMP_PREDICATES[diagnosis.state]}."
    subject = _subject(diagnosis)
    if diagnosis.state == DiagnosisState.TRACING:
        return f"{subject} is being traced{_pace(diagnosis)}. Ask again in a few steps."
    if not diagnosis.findings:
        return f"{subject} {_without_findings(diagnosis)}"
    if diagnosis.findings[0].cause == CauseName.HANG:
        return f"{subject} {_HANG_PREDICATES.get(diagnosis.state, 'hangs')}."
    return f"{subject} {_PREDICATES.get(diagnosis.findings[0].cause) or _slowness(diagnosis)}."


def _subject(diagnosis: Diagnosis) -> str:
    seen = len(diagnosis.splits)
    if diagnosis.job or not seen:
        return diagnosis.job or "The trace"
    if (diagnosis.world_size or 0) > seen:
        return f"The trace of {seen:,} of {diagnosis.world_size:,} ranks"
    return f"The trace of {counted(seen, 'rank')}"


def _pace(diagnosis: Diagnosis) -> str:
    if not diagnosis.step_seconds:
        return ""
    pace = f": {format_seconds(diagnosis.step_seconds)} a step"
    if diagnosis.usual_step_seconds and diagnosis.state != DiagnosisState.HEALTHY:
        pace += f", against a usual {format_seconds(diagnosis.usual_step_seconds)}"
    return pace


def _without_findings(diagnosis: Diagnosis) -> str:
    if diagnosis.state == DiagnosisState.UNKNOWN and diagnosis.time:
        return "cannot be judged."
    if not diagnosis.step_seconds and not diagnosis.splits:
        return (
            "has reported no steps to judge. `trimtab run` finds those of PyTorch and JAX in "
            "Python 3.10 or later, if the command keeps PYTHONPATH. In any other loop, put "
            "`with trimtab.init().step():` around each step."
        )
    has_evidence = diagnosis.splits or diagnosis.time
    untraced = "" if has_evidence else " Nothing is traced, so this goes by step times."
    return f"shows no fault{_pace(diagnosis)}.{untraced}"


def _slowness(diagnosis: Diagnosis) -> str:
    pace = _pace(diagnosis)
    if not diagnosis.job:
        # A profiler's trace may mark no steps.
        return f"is slow in {slow_steps(diagnosis)}{pace}" if pace else "is slow"
    if diagnosis.state == DiagnosisState.SLOW:
        since = f"since step {diagnosis.first_step:,}" if diagnosis.first_step else "from the start"
        return f"has been slow {since}{pace}"
    has_recovered = diagnosis.state == DiagnosisState.RECOVERED
    outcome = "It has recovered" if has_recovered else "The run has ended"
    return f"was slow in {slow_steps(diagnosis)}{pace}. {outcome}"


def slow_steps(diagnosis: Diagnosis) -> str:
    if diagnosis.last_step is None:
        return f"steps from {diagnosis.first_step:,}" if diagnosis.first_step else "the first steps"
    # A job counts its steps from 1, and a profiler from 0.
    first, last = max(1 if diagnosis.job else 0, diagnosis.first_step), diagnosis.last_step
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"


def title(finding: Finding) -> str:
    where = format_ranks(finding.ranks) if finding.ranks else ""
    if finding.stage is not None:
        where = f"stage {finding.stage}"
    return ", ".join(filter(None, (finding.cause, where, cost(finding))))


def cost(finding: Finding) -> str:
    return "" if finding.cause in NOT_SLOWDOWNS else f"{finding.slowdown:.2f}x slower"


def gain(finding: Finding) -> str:
    if finding.cause in NOT_SLOWDOWNS or finding.slowdown < 1.05:
        return ""
    return f"Without this, it would run {finding.slowdown:.2f} times as fast."


def invitation(finding: Finding) -> str:
    """Points to `trimtab speedup`, for a finding with a cure that it can try."""
    known = [SETTINGS[cure.setting] for cure in finding.cures if cure.setting in SETTINGS]
    if not known:
        return ""
    flag = "" if any(each.is_default for each in known) else f" --try {known[0].name}"
    return f"`trimtab speedup{flag} -- COMMAND` tries the cure on the job, and measures the gain."


def whole_run(diagnosis: Diagnosis) -> list[str]:
    """A sentence on where the whole run's time went, if that is known."""
    if diagnosis.time is None or diagnosis.goodput is None:
        return []
    parts = {f.name: getattr(diagnosis.time, f.name) for f in dataclasses.fields(diagnosis.time)}
    total = sum(parts.values())
    listed = ", ".join(
        f"{_RUN_PARTS.get(name, name)} {format_seconds(seconds)}"
        for name, seconds in sorted(parts.items(), key=lambda part: -part[1])
        if seconds >= _LEAST_SHARE_SHOWN * total
    )
    return [f"Goodput {diagnosis.goodput:.0%} of {format_seconds(total)}: {listed}."]


def how_it_ended(run: RunRow) -> str:
    """Empty unless the run ended badly."""
    after = f"after {elapsed(run.started_at, run.ended_at)}"
    match run.state:
        case RunState.OOM_KILLED:
            at = f", at {format_bytes(run.memory_peak_bytes)}" if run.memory_peak_bytes else ""
            return f"It was killed for want of memory {after}{at}."
        case RunState.LOST:
            return f"It stopped reporting {after}, and never said that it had ended."
        case RunState.FAILED:
            status = "" if run.exit_code is None else f" with exit status {run.exit_code}"
            return f"It failed{status} {after}."
    return ""
