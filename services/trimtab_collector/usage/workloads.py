"""What is running, in one shape for runs and trials, and the mappings that follow from it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from trimtab_collector.attribution.mappings import Gauge, Link, exported
from trimtab_protos.trimtab.collector.v1 import Capacity, GpuUse, Resources


@dataclass(frozen=True)
class Throughput:
    """A rank's latest steps."""

    steps: int
    step_seconds: float
    steps_per_second: float
    stepped_at: datetime


@dataclass(frozen=True)
class Part:
    """A member of a run, or a container of a trial."""

    # Shared by a pod and the processes in it.
    container_id: str
    node: str
    # None for what does not report by itself, and so cannot fall silent.
    seen_at: datetime | None
    # When it last made a step or used what it holds; else when it began.
    busy_at: datetime
    # False if another part measures its CPU and memory, as a launcher does a rank's.
    is_owner: bool = True
    runtime_ids: Sequence[str] = ()
    capacity: Capacity | None = None
    requested: Resources = field(default_factory=Resources)
    cpu_cores: float | None = None
    memory_bytes: int | None = None
    gpus: Sequence[GpuUse] = ()
    rank: int | None = None
    throughput: Throughput | None = None


@dataclass(frozen=True)
class Workload:
    """A running run or trial."""

    name: str
    started_at: datetime
    parts: Sequence[Part]
    # Of a run.
    run_id: str = ""
    attempt: int = 1
    labels: Sequence[str] = ()
    # Of a trial.
    experiment: str = ""
    number: int = 0


def all_links(workloads: Sequence[Workload], claimed: Sequence[Link]) -> list[Link]:
    """What a scheduler has `claimed`, oldest first, outranks what we work out."""
    scheduled = {link.values[0] for link in claimed if link.gauge is Gauge.CONTAINER_RUNTIME}
    occupants = Counter(
        runtime_id
        for workload in workloads
        for runtime_id in {each for p in workload.parts if p.is_owner for each in p.runtime_ids}
    )
    # cAdvisor measures a container as a whole, which is no one occupant's use.
    shared = {runtime_id for runtime_id, count in occupants.items() if count > 1}
    ours = [link for workload in workloads for link in _links_of(workload, scheduled, shared)]
    return exported([*ours, *claimed])


def _links_of(
    workload: Workload, scheduled: Collection[str], shared: Collection[str]
) -> Iterator[Link]:
    """A job that is no trial counts as an experiment of its own, so that labels can reach it."""
    task = workload.run_id or workload.name
    allocation = f"{task}.{workload.attempt}"
    experiment = workload.experiment or workload.name
    actor = (
        f"Trial {workload.number} (Experiment {experiment})"
        if workload.experiment
        else workload.name
    )
    yield Link(Gauge.ALLOCATION_TASK, (allocation, task, actor, experiment))
    yield Link(Gauge.JOB_EXPERIMENT, (experiment, experiment))
    for label in workload.labels:
        yield Link(Gauge.EXPERIMENT_LABEL, (experiment, label))
    for part in workload.parts:
        if part.is_owner:
            yield Link(Gauge.CONTAINER_ALLOCATION, (part.container_id, allocation))
            for runtime_id in part.runtime_ids:
                if runtime_id not in shared:
                    yield Link(Gauge.CONTAINER_RUNTIME, (runtime_id, part.container_id))
        for gpu in () if any(each in scheduled for each in part.runtime_ids) else part.gpus:
            yield Link(Gauge.GPU_CONTAINER, (gpu.uuid, part.container_id))
