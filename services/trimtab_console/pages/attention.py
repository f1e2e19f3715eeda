"""What needs attention, the most pressing first."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from trimtab_console import wording
from trimtab_console.runs import RunRow
from trimtab_core.units import format_bytes
from trimtab_protos.trimtab.brain.v1 import Advice
from trimtab_protos.trimtab.collector.v1 import Diagnosis, JobUse
from trimtab_protos.trimtab.optimizer.v1 import Experiment

# A request is oversized when this share of it, and this much, could be given back.
_SPARE_SHARE = 0.25
_SPARE_BYTES = 2**28
_SPARE_CORES = 0.5


class Item(NamedTuple):
    label: str
    tone: str
    name: str
    link: str
    text: str
    at: datetime | None = None


def slow(diagnoses: Sequence[Diagnosis]) -> Iterator[Item]:
    def size(each: Diagnosis) -> float:
        return each.findings[0].slowdown if each.findings else 0

    for each in sorted(diagnoses, key=size, reverse=True):
        link = wording.url("/job", name=each.job, run=each.run_id)
        label, tone, text = (
            "Slow",
            "warn",
            "Its steps have slowed. Trimtab is tracing it to see why.",
        )
        if each.findings:
            text = each.findings[0].summary
            label, tone = ("Hung", "bad") if each.findings[0].cause == "hang" else (label, tone)
        yield Item(label, tone, each.job, link, text, each.noticed_at)


def silent_or_idle(uses: Sequence[JobUse]) -> Iterator[Item]:
    for use in sorted(uses, key=lambda each: (not each.silent, -each.gpus, -each.idle_seconds)):
        if use.silent:
            text = "A launcher or rank has stopped reporting."
            yield Item("Silent", "bad", use.name, link_to(use), text)
        elif use.idle:
            held = (
                f"{wording.figure(use.gpus, 3)} GPU{'s' * (use.gpus != 1)}" if use.gpus else "CPUs"
            )
            text = (
                f"No step, and its {held} unused, for {wording.seconds(round(use.idle_seconds))}."
            )
            yield Item("Idle", "warn", use.name, link_to(use), text)


def link_to(use: JobUse) -> str:
    if use.experiment:
        return wording.url("/trial", name=use.name)
    return wording.url("/job", name=use.name, run=use.run_id)


def ended_badly(runs: Sequence[RunRow]) -> Iterator[Item]:
    """Not those that have been run again since."""
    for run in runs:
        if run.latest:
            label = "Silent" if run.state == "lost" else wording.state_name(run.state).capitalize()
            link = wording.url("/job", name=run.job)
            yield Item(label, "bad", run.job, link, how_it_ended(run), run.ended_at)


def how_it_ended(run: RunRow) -> str:
    """Empty unless it ended badly."""
    after = f"after {wording.elapsed(run.started_at, run.ended_at)}"
    match run.state:
        case "oom_killed":
            at = f", at {format_bytes(run.memory_peak_bytes)}" if run.memory_peak_bytes else ""
            return f"It was killed for want of memory {after}{at}."
        case "lost":
            return f"It stopped reporting {after}, and never said that it had ended."
        case "failed":
            status = "" if run.exit_code is None else f" with exit status {run.exit_code}"
            return f"It failed{status} {after}."
    return ""


def troubled(experiments: Sequence[Experiment]) -> Iterator[Item]:
    for each in experiments:
        link = wording.url("/benchmark" if each.benchmark else "/experiment", name=each.name)
        if each.benchmark and (build := each.benchmark.builds[-1]).regressed:
            text = f"Build {build.name} is clearly slower than the one before it."
            yield Item("Regression", "bad", each.name, link, text, each.ended_at)
        else:
            text = f"The {'benchmark' if each.benchmark else 'experiment'} failed: {each.message}"
            yield Item("Failed", "bad", each.name, link, wording.sentence(text), each.ended_at)


def oversized(advice: Sequence[Advice]) -> Iterator[Item]:
    for each in advice:
        asked, enough = [], []
        for role in each.roles:
            if _is_spare(role.saved_cpu_cores, role.requested_cpu_cores, _SPARE_CORES):
                asked.append(wording.cores(role.requested_cpu_cores or 0))
                enough.append(wording.cores(role.cpu_cores or 0))
            if _is_spare(role.saved_memory_bytes, role.requested_memory_bytes, _SPARE_BYTES):
                asked.append(format_bytes(role.requested_memory_bytes or 0))
                enough.append(format_bytes(role.memory_bytes or 0))
            if asked:
                who = f"Each {role.role}" if role.role else "It"
                text = f"{who} asks for {' and '.join(asked)}; {' and '.join(enough)} would do."
                link = wording.url("/job", name=each.job) + "#resources"
                yield Item("Oversized", "quiet", each.job, link, text)
                break


def _is_spare(saved: float | None, requested: float | None, least: float) -> bool:
    return bool(saved and requested and saved >= max(least, _SPARE_SHARE * requested))
