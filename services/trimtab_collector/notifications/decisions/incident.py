"""An incident, and which events make one. Those that belong together get the same key."""

import uuid
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from trimtab_core.states import CauseName, DiagnosisState, RunState
from trimtab_core.units import format_seconds
from trimtab_present import verdicts
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, IdleJob, Run, SuspectHost

_ID_NAMESPACE = uuid.UUID("5c1f6a52-8d0b-4a7e-b1c3-2e9f7d4a6b80")


class Kind(StrEnum):
    HANG = "hang"
    FAILURE = "failure"
    PREEMPTION = "preemption"
    SLOWDOWN = "slowdown"
    MEMORY_GROWTH = "memory_growth"
    IDLE_GPU = "idle_gpu"
    SUSPECT_HOST = "suspect_host"


# Whoever ended a job on purpose knows that it has ended.
_ON_PURPOSE = (CauseName.INTERRUPTED, CauseName.CANCELLED)


@dataclass(frozen=True)
class Incident:
    # A destination hears once of all the incidents that share a key.
    key: str
    # A destination that takes any of these hears of it. The first is the one that it is told.
    kinds: tuple[str, ...]
    time: datetime
    title: str
    summary: str
    cure: str = ""
    namespace: str = ""
    job: str = ""
    run_id: str = ""
    cause: str = ""
    hosts: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    # A diagnosis that changes its mind about the cause is still the same incident.
    diagnosis_id: str = ""

    @property
    def id(self) -> str:
        return str(uuid.uuid5(_ID_NAMESPACE, self.key))


def of_diagnosis(diagnosis: Diagnosis, time: datetime) -> Incident | None:
    """Each hang is an incident. A slowdown that comes and goes within an attempt is only one."""
    if diagnosis.state != DiagnosisState.SLOW or not diagnosis.findings:
        return None
    finding = diagnosis.findings[0]
    kind, key = Kind.SLOWDOWN, finding.id or finding.cause
    if finding.cause == CauseName.HANG:
        kind, key = Kind.HANG, diagnosis.id
    elif finding.cause == CauseName.MEMORY_GROWTH:
        kind = Kind.MEMORY_GROWTH
    return _incident(diagnosis, finding, f"{_attempt(diagnosis)} {key}", (kind,), time)


def is_worth_telling(run: Run) -> bool:
    return run.failure is not None and run.failure.cause not in _ON_PURPOSE


def of_ending(run: Run, ending: Diagnosis, time: datetime) -> Incident:
    """`ending` has what ended the run first. After a hang, it has that diagnosis's id."""
    finding = ending.findings[0]
    if finding.cause == CauseName.HANG:
        key = f"{_attempt(ending)} {ending.id}"
        return _incident(ending, finding, key, (Kind.HANG, Kind.FAILURE), time)
    if run.allocation and "_" in run.allocation.id:
        # One mistake in a script fails every task of its array.
        array = run.allocation.id.partition("_")[0]
        key = f"{run.job_uid} array {array} {run.attempt} {finding.id}"
    else:
        # A run that was only cut off may go on, and then really fail.
        key = f"{_attempt(ending)} {'lost' if run.state == RunState.LOST else 'ended'}"
    kind = Kind.PREEMPTION if finding.cause == CauseName.PREEMPTED else Kind.FAILURE
    return _incident(ending, finding, key, (kind,), time)


def of_idle_job(idle: IdleJob, hang_id: str, time: datetime) -> Incident:
    """A job that hangs leaves its GPUs idle too. `hang_id` is that diagnosis's, if there is one."""
    gpus = f"{idle.gpus:g} GPU{'s' * (idle.gpus != 1)}"
    seconds = (time - (idle.idle_since or time)).total_seconds()
    return Incident(
        f"idle {idle.job_uid} {idle.id}",
        (Kind.IDLE_GPU,),
        time,
        title=f"{idle.job} leaves {gpus} idle.",
        summary=f"It has held {gpus} unused for {format_seconds(seconds)}.",
        cure="End the job if nobody needs it. `trimtab diagnose` says what it waits for.",
        namespace=idle.job.partition("/")[0],
        job=idle.job,
        run_id=idle.run_id,
        hosts=idle.hosts,
        diagnosis_id=hang_id,
    )


def of_suspect_host(suspect: SuspectHost, namespace: str, time: datetime) -> Incident:
    return Incident(
        f"host {suspect.id}",
        (Kind.SUSPECT_HOST,),
        time,
        title=f"The host {suspect.host} is suspect.",
        summary=suspect.summary,
        cure="Keep jobs off it until it has been checked. `trimtab fleet` has the evidence.",
        namespace=namespace,
        hosts=[suspect.host],
    )


def _attempt(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.job_uid} {diagnosis.run_id} {diagnosis.attempt}"


def _incident(
    diagnosis: Diagnosis, finding: Finding, key: str, kinds: tuple[Kind, ...], time: datetime
) -> Incident:
    return Incident(
        key,
        kinds,
        time,
        title=verdicts.headline(diagnosis),
        summary=f"{finding.summary} {verdicts.gain(finding)}".strip(),
        cure=f"{finding.advice} {verdicts.invitation(finding)}".strip(),
        namespace=diagnosis.job.partition("/")[0],
        job=diagnosis.job,
        run_id=diagnosis.run_id,
        cause=finding.cause,
        hosts=finding.hosts,
        ranks=finding.ranks,
        diagnosis_id=diagnosis.id,
    )
