"""What needs attention, the most pressing first."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from trimtab_core.states import CauseName, RunState
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present import verdicts, wording
from trimtab_present.addresses import url
from trimtab_present.states import Tone, state_label
from trimtab_protos.trimtab.brain.v1 import Advice
from trimtab_protos.trimtab.collector.v1 import Diagnosis, JobUse, RunRow
from trimtab_protos.trimtab.optimizer.v1 import Experiment

# A request is oversized when this share of it, and this much, could be given back.
_SPARE_SHARE = 0.25
_SPARE_BYTES = 2**28
_SPARE_CORES = 0.5
_BEING_TRACED = "Its steps have slowed. Trimtab is tracing it to see why."


class Item(NamedTuple):
    label: str
    tone: Tone
    name: str
    link: str
    text: str
    at: datetime | None = None


def slow(diagnoses: Sequence[Diagnosis]) -> Iterator[Item]:
    def size(each: Diagnosis) -> float:
        return each.findings[0].slowdown if each.findings else 0

    for each in sorted(diagnoses, key=size, reverse=True):
        link = url("/job", name=each.job, run=each.run_id)
        label, tone, text = "Slow", Tone.WARN, _BEING_TRACED
        if each.findings:
            text = each.findings[0].summary
            if each.findings[0].cause == CauseName.HANG:
                label, tone = "Hung", Tone.BAD
            elif each.findings[0].cause == CauseName.MEMORY_GROWTH:
                label = "Leaking"
        yield Item(label, tone, each.job, link, text, each.noticed_at)


def silent_or_idle(uses: Sequence[JobUse]) -> Iterator[Item]:
    for use in sorted(uses, key=lambda each: (not each.silent, -each.gpus, -each.idle_seconds)):
        if use.silent:
            text = "A launcher or rank has stopped reporting."
            yield Item("Silent", Tone.BAD, use.name, link_to(use), text)
        elif use.idle:
            gpus = f"{wording.figure(use.gpus, 3)} GPU{'s' * (use.gpus != 1)}"
            held, time = gpus if use.gpus else "CPUs", format_seconds(round(use.idle_seconds))
            text = f"No step, and its {held} unused, for {time}."
            yield Item("Idle", Tone.WARN, use.name, link_to(use), text)


def link_to(use: JobUse) -> str:
    if use.experiment:
        return url("/trial", name=use.name)
    return url("/job", name=use.name, run=use.run_id)


def ended_badly(runs: Sequence[RunRow]) -> Iterator[Item]:
    """Leaves out the runs of jobs that have been run again since."""
    for run in runs:
        if run.latest:
            label = "Silent" if run.state == RunState.LOST else state_label(run.state)
            link = url("/job", name=run.job)
            yield Item(label, Tone.BAD, run.job, link, verdicts.how_it_ended(run), run.ended_at)


def troubled(experiments: Sequence[Experiment]) -> Iterator[Item]:
    for each in experiments:
        link = url("/benchmark" if each.benchmark else "/experiment", name=each.name)
        if each.benchmark and (build := each.benchmark.builds[-1]).regressed:
            text = f"Build {build.name} is clearly slower than the one before it."
            yield Item("Regression", Tone.BAD, each.name, link, text, each.ended_at)
        else:
            text = f"The {'benchmark' if each.benchmark else 'experiment'} failed: {each.message}"
            yield Item("Failed", Tone.BAD, each.name, link, wording.sentence(text), each.ended_at)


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
                link = url("/job", name=each.job) + "#resources"
                yield Item("Oversized", Tone.QUIET, each.job, link, text)
                break


def _is_spare(saved: float | None, requested: float | None, least: float) -> bool:
    return bool(saved and requested and saved >= max(least, _SPARE_SHARE * requested))
