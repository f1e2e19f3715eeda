"""What we need of Kubernetes' jobs, pods and nodes, read from the API's documents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import JOB_VARIABLE, LABELS_VARIABLE
from trimtab_core.names import full_name, split_labels
from trimtab_core.states import RunState
from trimtab_core.units import parse_quantity
from trimtab_protos.trimtab.collector.v1 import (
    Capacity,
    KubernetesOwner,
    Node,
    Resources,
    Site,
    Stop,
)

Object = Mapping[str, Any]
# A host and a port.
Kubelet = tuple[str, int]

_IGNORE = "trimtab/ignore"
_JOB = "trimtab/job"
_LABELS = "trimtab/labels"
_TRIAL = "trimtab/trial"
_DCGM_PORT = "trimtab/dcgm-port"
_CADVISOR_PORT = "trimtab/cadvisor-port"
# Where Kubeflow's operators, DLRover, Ascend's operator and Volcano write a pod's role.
_ROLE_KEYS = (
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "elasticjob.dlrover/replica-type",
    "replica-type",
    "volcano.sh/task-spec",
)
_NVIDIA_GPU = "nvidia.com/gpu"
_GPUS = (_NVIDIA_GPU, "amd.com/gpu", "huawei.com/Ascend910", "huawei.com/Ascend310P")
_EVICTIONS = ("Evicted", "Preempting", "Shutdown", "NodeShutdown", "Terminated")
# As a condition's type or as a phase. Volcano's Aborted is not here, since such a job can resume.
_ENDINGS = {
    **dict.fromkeys(("Complete", "Completed", "Succeeded"), RunState.SUCCEEDED),
    **dict.fromkeys(("Failed", "Terminated"), RunState.FAILED),
}


class Parent(NamedTuple):
    group: str
    kind: str
    name: str
    uid: str


@dataclass(frozen=True)
class Owned:
    uid: str
    parent: Parent | None
    ignored: bool
    # The optimizer's trial that it was made for.
    trial: str


@dataclass(frozen=True)
class Controller(Owned):
    """A Job, a PyTorchJob or the like: one run."""

    reference: KubernetesOwner
    job: str
    labels: Sequence[str]
    created_at: datetime
    state: RunState
    ended_at: datetime | None


@dataclass(frozen=True)
class Pod(Owned):
    name: str
    node: str
    role: str
    command: Sequence[str]
    requested: Resources
    runtime_ids: Sequence[str]
    # None until a container has run.
    started_at: datetime | None
    state: RunState
    exit_code: int | None
    ended_at: datetime | None
    # Set if a container was killed for memory: its limit, or 0 if it had none.
    killed_at_bytes: int | None
    # Set if the cluster has taken the pod away.
    eviction: Stop | None

    @property
    def site(self) -> Site:
        return Site(container_runtime_ids=list(self.runtime_ids), pod_uid=self.uid, node=self.node)


def read_controller(found: Object) -> Controller:
    metadata, owned = found["metadata"], _owned(found)
    annotations = metadata.get("annotations") or {}
    variables = dict(_variables(found.get("spec")))
    state, ended_at = _ending(found.get("status") or {})
    name = annotations.get(_JOB) or variables.get(JOB_VARIABLE) or _usual_name(metadata, owned)
    return Controller(
        **vars(owned),
        reference=KubernetesOwner(
            found["apiVersion"], found["kind"], metadata["namespace"], metadata["name"], owned.uid
        ),
        # Always in its own namespace, so that nobody can write into another's history.
        job=full_name(f"{metadata['namespace']}/{name.rpartition('/')[2]}", _JOB),
        labels=split_labels(
            annotations.get(_LABELS) or variables.get(LABELS_VARIABLE, ""), _LABELS
        ),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        state=state,
        ended_at=ended_at,
    )


def read_pod(found: Object) -> Pod:
    metadata, spec, status = found["metadata"], found["spec"], found.get("status", {})
    marks = {**metadata.get("annotations", {}), **metadata.get("labels", {})}
    statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    ends = [each["state"]["terminated"] for each in statuses if "terminated" in each["state"]]
    has_run = bool(ends) or any("running" in s["state"] or s["restartCount"] for s in statuses)
    state = _ENDINGS.get(status.get("phase", ""), RunState.RUNNING)
    if state == RunState.FAILED and any(end.get("reason") == "OOMKilled" for end in ends):
        state = RunState.OOM_KILLED
    first = spec["containers"][0]
    return Pod(
        **vars(_owned(found)),
        name=metadata["name"],
        node=spec.get("nodeName", ""),
        role=next((marks[key].lower() for key in _ROLE_KEYS if marks.get(key)), ""),
        command=[*first.get("command", ()), *first.get("args", ())],
        requested=_requested(spec),
        runtime_ids=[
            each["containerID"].rpartition("//")[2]
            for each in statuses
            if "running" in each["state"] and each.get("containerID")
        ],
        started_at=_time(status.get("startTime")) if has_run else None,
        state=state,
        exit_code=max((end["exitCode"] for end in ends), default=None),
        ended_at=max(filter(None, (_time(end.get("finishedAt")) for end in ends)), default=None),
        killed_at_bytes=_killed_at_bytes(spec, statuses),
        eviction=_eviction(status),
    )


def read_kubelet(found: Object) -> Kubelet | None:
    """None for a node that has not said where it is."""
    port = found.get("status", {}).get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
    addresses = read_node(found).addresses
    return (addresses[0], port) if addresses and port else None


def read_node(found: Object) -> Node:
    metadata, status = found["metadata"], found.get("status", {})
    has = status.get("allocatable", {})
    addresses: dict[str, list[str]] = {}
    for each in status.get("addresses", ()):
        addresses.setdefault(each["type"], []).append(each["address"])
    kinds = ("InternalIP", "ExternalIP", "InternalDNS", "Hostname")
    gpus, dcgm_port = round(_amount(has, *_GPUS)), _port(metadata, _DCGM_PORT)
    if dcgm_port is None and gpus and not _amount(has, _NVIDIA_GPU):
        dcgm_port = 0
    return Node(
        id=metadata["name"],
        addresses=next((addresses[kind] for kind in kinds if kind in addresses), []),
        capacity=Capacity(_amount(has, "cpu"), round(_amount(has, "memory")), gpus),
        dcgm_port=dcgm_port,
        cadvisor_port=_port(metadata, _CADVISOR_PORT),
    )


def _owned(found: Object) -> Owned:
    metadata = found["metadata"]
    annotations = metadata.get("annotations") or {}
    parents = [
        Parent(each["apiVersion"].rpartition("/")[0], each["kind"], each["name"], each["uid"])
        for each in sorted(
            metadata.get("ownerReferences", ()), key=lambda r: not r.get("controller")
        )
    ]
    return Owned(
        metadata["uid"],
        parents[0] if parents else None,
        annotations.get(_IGNORE) == "true",
        annotations.get(_TRIAL, ""),
    )


def _usual_name(metadata: Object, owned: Owned) -> str:
    """The runs of a CronJob, or of one `generateName`, are one recurring job."""
    if owned.parent and (owned.parent.group, owned.parent.kind) == ("batch", "CronJob"):
        return owned.parent.name
    return str(metadata.get("generateName", "").rstrip("-.") or metadata["name"])


def _variables(value: object) -> Iterator[tuple[str, str]]:
    """The plain variables of every pod template, wherever this kind keeps them."""
    if isinstance(value, dict):
        if value.get("name") in (JOB_VARIABLE, LABELS_VARIABLE):
            text = value.get("value")
            if isinstance(text, str) and "$(" not in text:
                yield value["name"], text
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _variables(item)


def _ending(status: Object) -> tuple[RunState, datetime | None]:
    for condition in reversed(status.get("conditions") or ()):
        if condition.get("status") == "True" and condition.get("type") in _ENDINGS:
            return _ENDINGS[condition["type"]], _time(condition.get("lastTransitionTime"))
    volcano = status.get("state") or {}
    state = _ENDINGS.get(status.get("phase") or volcano.get("phase", ""), RunState.RUNNING)
    at = status.get("completionTime") or volcano.get("lastTransitionTime")
    return state, None if state == RunState.RUNNING else _time(at)


def _requested(spec: Object) -> Resources:
    """Sums the containers that run side by side. The API has filled in requests from limits."""
    sidecars = [c for c in spec.get("initContainers", ()) if c.get("restartPolicy") == "Always"]
    asked = [c.get("resources", {}).get("requests", {}) for c in (*spec["containers"], *sidecars)]
    whole = spec.get("resources", {}).get("requests", {})
    cores, memory = (
        _amount(whole, name) or sum(_amount(each, name) for each in asked)
        for name in ("cpu", "memory")
    )
    return Resources(round(cores, 6), round(memory), sum(_amount(each, *_GPUS) for each in asked))


def _eviction(status: Object) -> Stop | None:
    """Kubernetes marks a pod with this condition since 1.26, and gave only the reason before."""
    marks = [
        each
        for each in status.get("conditions") or ()
        if (each.get("type"), each.get("status")) == ("DisruptionTarget", "True")
    ]
    if not marks and status.get("reason") not in _EVICTIONS:
        return None
    mark = marks[0] if marks else status
    at = _time(mark.get("lastTransitionTime"))
    notice = ": ".join(filter(None, (mark.get("reason"), mark.get("message"))))[:500]
    return Stop(
        0, round(at.timestamp() * 1e9) if at else 0, "Kubernetes", True, notice or "Evicted"
    )


def _killed_at_bytes(spec: Object, statuses: Sequence[Object]) -> int | None:
    killed = {
        each["name"]
        for each in statuses
        for state in (each["state"], each.get("lastState", {}))
        if state.get("terminated", {}).get("reason") == "OOMKilled"
    }
    limits = [
        _amount(container.get("resources", {}).get("limits", {}), "memory")
        for container in (*spec.get("initContainers", ()), *spec["containers"])
        if container["name"] in killed
    ]
    return round(max(limits)) if limits else None


def _amount(resources: Object, *names: str) -> float:
    def parse(text: str, name: str) -> float:
        # The API keeps the exponent of a quantity that was written with one.
        return float(text if "e" in text else parse_quantity(text, name))

    return sum(parse(resources[name], name) for name in names if name in resources)


def _port(metadata: Object, annotation: str) -> int | None:
    text = metadata.get("annotations", {}).get(annotation)
    if text is not None and not (text.isdecimal() and len(text) < 6 and int(text) < 2**16):
        raise InvalidInputError(f"{annotation}: {text[:40]!r} must be a port, or 0 for none")
    return None if text is None else int(text)


def _time(text: str | None) -> datetime | None:
    time = datetime.fromisoformat(text) if text else None
    return time if time and time.tzinfo else None
