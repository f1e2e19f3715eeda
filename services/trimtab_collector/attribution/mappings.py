"""The six mappings, and what each operation does to them.

Nothing is counted. An operation makes claims, or ends the claims in some scopes, and a mapping
lives while any claim to it does. So a repeat changes nothing.
"""

import enum
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, check_labels
from trimtab_protos.trimtab.collector import v1 as api

_GPU_TYPES = ("cuda", "rocm")
_MAX_DEVICES = 1024


class Gauge(enum.Enum):
    CONTAINER_ALLOCATION = "det_container_id_allocation_id"
    ALLOCATION_TASK = "det_allocation_id_task_id_task_actor"
    CONTAINER_RUNTIME = "det_container_id_runtime_container_id"
    JOB_EXPERIMENT = "det_job_id_experiment_id"
    EXPERIMENT_LABEL = "det_experiment_id_label"
    GPU_CONTAINER = "det_gpu_uuid_container_id"


LABELS = {
    Gauge.CONTAINER_ALLOCATION: ("container_id", "allocation_id"),
    Gauge.ALLOCATION_TASK: ("allocation_id", "task_id", "task_actor", "job_id"),
    Gauge.CONTAINER_RUNTIME: ("container_runtime_id", "container_id"),
    Gauge.JOB_EXPERIMENT: ("job_id", "experiment_id"),
    Gauge.EXPERIMENT_LABEL: ("experiment_id", "label"),
    Gauge.GPU_CONTAINER: ("gpu_uuid", "container_id"),
}
# In the others, the first label leads to one place only. A second would break PromQL's joins.
_MANY_TO_MANY = (Gauge.EXPERIMENT_LABEL, Gauge.GPU_CONTAINER)


class Link(NamedTuple):
    """One series of a gauge."""

    gauge: Gauge
    values: tuple[str, ...]


@dataclass(frozen=True)
class Claim:
    link: Link
    # Ending any of these ends the claim. The first also tells it from every other claim.
    scopes: Sequence[str]


@dataclass(frozen=True)
class Change:
    """The scopes end first, and then the claims are made."""

    claims: Sequence[Claim] = ()
    ends: Sequence[str] = ()
    # The second scope ends too, unless the first still has a claim.
    if_last: tuple[str, str] | None = None


def exported(oldest_first: Iterable[Link]) -> list[Link]:
    """Each link once, and only the newest of those that contradict each other."""
    kept = {
        link if link.gauge in _MANY_TO_MANY else (link.gauge, link.values[0]): link
        for link in oldest_first
    }
    return list(kept.values())


def associate_allocation_container(request: api.AllocationContainer) -> Change:
    values = _required(request, "container_id", "allocation_id")
    scopes = [_scope("placed", *values), _scope("placed", request.container_id)]
    return Change([Claim(Link(Gauge.CONTAINER_ALLOCATION, values), scopes)])


def disassociate_allocation_container(request: api.AllocationContainer) -> Change:
    container, allocation = _required(request, "container_id", "allocation_id")
    return Change(
        ends=[_scope("placed", container, allocation)],
        if_last=(_scope("placed", container), _scope("container", container)),
    )


def associate_allocation_task(request: api.AllocationTask) -> Change:
    ids = _required(request, "allocation_id", "task_id")
    name = request.name and check_identifier(request.name, "name")
    job = request.job_id and check_identifier(request.job_id, "job_id")
    return Change([Claim(Link(Gauge.ALLOCATION_TASK, (*ids, name, job)), [_scope("task", *ids)])])


def disassociate_allocation_task(request: api.AllocationTask) -> Change:
    return Change(ends=[_scope("task", *_required(request, "allocation_id", "task_id"))])


def associate_container_runtime_id(request: api.ContainerRuntimeId) -> Change:
    runtime_id, container = _required(request, "runtime_id", "container_id")
    scopes = [_scope("runtime", runtime_id, container), _scope("container", container)]
    return Change([Claim(Link(Gauge.CONTAINER_RUNTIME, (runtime_id, container)), scopes)])


def associate_container_gpu(request: api.ContainerGpu) -> Change:
    (container,) = _required(request, "container_id")
    if request.device is None:
        raise InvalidInputError("device: is required, with its type and uuid")
    return Change(_gpu_claims(container, [request.device], "device"))


def disassociate_container_gpu(request: api.ContainerGpu) -> Change:
    return Change(ends=[claim.scopes[0] for claim in associate_container_gpu(request).claims])


def associate_experiment_id_labels(request: api.ExperimentLabels) -> Change:
    (experiment,) = _required(request, "experiment_id")
    return Change(_label_claims(experiment, request.labels), [_scope("labels", experiment)])


def disassociate_experiment_id_labels(request: api.ExperimentLabels) -> Change:
    (experiment,) = _required(request, "experiment_id")
    return Change(ends=[_scope("label", experiment, each) for each in check_labels(request.labels)])


def associate_job_experiment(request: api.JobExperiment) -> Change:
    job, experiment = _required(request, "job_id", "experiment_id")
    own = Claim(Link(Gauge.JOB_EXPERIMENT, (job, experiment)), [_scope("job", job, experiment)])
    return Change([own, *_label_claims(experiment, request.labels, job)])


def disassociate_job_experiment(request: api.JobExperiment) -> Change:
    return Change(ends=[_scope("job", *_required(request, "job_id", "experiment_id"))])


def add_allocation_resources(request: api.AllocationResources) -> Change:
    if not (container := request.container_id):
        return Change()
    placed = api.AllocationContainer(request.allocation_id, container)
    claims = [*associate_allocation_container(placed).claims]
    if request.runtime_id:
        running = api.ContainerRuntimeId(container, request.runtime_id)
        claims += associate_container_runtime_id(running).claims
    return Change([*claims, *_gpu_claims(container, request.devices, "devices")])


def remove_allocation_resources(request: api.AllocationResources) -> Change:
    placed = api.AllocationContainer(request.allocation_id, request.container_id)
    return disassociate_allocation_container(placed) if request.container_id else Change()


def _gpu_claims(container: str, devices: Sequence[api.Device], field: str) -> list[Claim]:
    if len(devices) > _MAX_DEVICES:
        raise InvalidInputError(f"{field}: send at most {_MAX_DEVICES}")
    for device in devices:
        if not device.type:
            raise InvalidInputError(f"{field}.type: must be given, such as cuda, rocm or cpu")
    gpus = [check_identifier(d.uuid, f"{field}.uuid") for d in devices if d.type in _GPU_TYPES]
    return [
        Claim(
            Link(Gauge.GPU_CONTAINER, (gpu, container)),
            [_scope("gpu", gpu, container), _scope("container", container)],
        )
        for gpu in gpus
    ]


def _label_claims(experiment: str, labels: Sequence[str], job: str = "") -> list[Claim]:
    return [
        Claim(
            Link(Gauge.EXPERIMENT_LABEL, (experiment, label)),
            [
                _scope("label", experiment, label, job),
                _scope("label", experiment, label),
                _scope("labels", experiment),
                *([_scope("job", job, experiment)] if job else []),
            ],
        )
        for label in check_labels(labels)
    ]


def _scope(*parts: str) -> str:
    return json.dumps(parts, ensure_ascii=False)


def _required(request: object, *fields: str) -> tuple[str, ...]:
    return tuple(check_identifier(getattr(request, field), field) for field in fields)
