"""What we need of Kubernetes' jobs, pods and nodes, read from the API's documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from trimtab_collector.kubernetes import injection, templates
from trimtab_collector.kubernetes.statuses import Object, Status, parse_time, read_status, stop_at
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

# A host and a port.
Kubelet = tuple[str, int]

_IGNORE = "trimtab/ignore"
_JOB = "trimtab/job"
_LABELS = "trimtab/labels"
_TRIAL = "trimtab/trial"
_DCGM_PORT = "trimtab/dcgm-port"
_CADVISOR_PORT = "trimtab/cadvisor-port"
# Where Kubeflow's operators, DLRover, Ascend's operator, Volcano, JobSet and KubeRay write a pod's
# role.
_ROLE_KEYS = (
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "elasticjob.dlrover/replica-type",
    "replica-type",
    "volcano.sh/task-spec",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "ray.io/group",
)
_JOBSET_RESTARTS = "jobset.sigs.k8s.io/restart-attempt"
_SCHEDULES = (("batch", "CronJob"), ("ray.io", "RayCronJob"))
_NVIDIA_GPU = "nvidia.com/gpu"
_GPUS = (_NVIDIA_GPU, "amd.com/gpu", "huawei.com/Ascend910", "huawei.com/Ascend310P")
_EVICTIONS = ("Evicted", "Preempting", "Shutdown", "NodeShutdown", "Terminated")
_POD_ENDINGS = {"Succeeded": RunState.SUCCEEDED, "Failed": RunState.FAILED}
# The exit statuses after SIGKILL and SIGTERM.
_SIGNALLED = (137, 143)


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
    # The value of the annotation that asks for the launcher.
    inject: str


@dataclass(frozen=True)
class Controller(Owned):
    """A Job, a PyTorchJob or the like: one run."""

    reference: KubernetesOwner
    job: str
    labels: Sequence[str]
    created_at: datetime
    status: Status
    # Empty unless it says better than its first pod does what the run is.
    command: Sequence[str]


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
    # Set if the cluster has taken the pod away, or its own deadline has passed.
    stop: Stop | None
    # When somebody asked for its deletion.
    deleted_at: datetime | None
    # How often its JobSet had restarted when it was made.
    restarts: int | None

    @property
    def was_stopped(self) -> bool:
        """Whether it ended because it was deleted, rather than before that."""
        if self.deleted_at is None or self.state == RunState.OOM_KILLED:
            return False
        is_later = self.ended_at is None or self.ended_at > self.deleted_at
        return is_later or self.state == RunState.RUNNING or self.exit_code in _SIGNALLED

    @property
    def site(self) -> Site:
        return Site(container_runtime_ids=list(self.runtime_ids), pod_uid=self.uid, node=self.node)


def read_controller(found: Object) -> Controller:
    metadata, owned = found["metadata"], read_owned(found)
    annotations = metadata.get("annotations") or {}
    variables = dict(_variables(found.get("spec")))
    is_of_cron_job = owned.parent and (owned.parent.group, owned.parent.kind) == _SCHEDULES[0]
    return Controller(
        **vars(owned),
        reference=KubernetesOwner(
            *(found["apiVersion"], found["kind"], metadata["namespace"], metadata["name"]),
            uid=owned.uid,
            cron_job=owned.parent.name if owned.parent and is_of_cron_job else "",
            containers=templates.read_containers(found),
        ),
        job=job_of(found, metadata["namespace"]),
        labels=split_labels(
            annotations.get(_LABELS) or variables.get(LABELS_VARIABLE, ""), _LABELS
        ),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        status=read_status(found),
        command=templates.read_command(found),
    )


def job_of(found: Object, namespace: str) -> str:
    """It is always in the object's namespace, so that nobody can write into another's history."""
    metadata = found["metadata"]
    name = (
        (metadata.get("annotations") or {}).get(_JOB)
        or dict(_variables(found.get("spec"))).get(JOB_VARIABLE)
        or _usual_name(metadata, read_owned(found))
    )
    return full_name(f"{namespace}/{name.rpartition('/')[2]}", _JOB)


def read_pod(found: Object) -> Pod:
    metadata, spec, status = found["metadata"], found["spec"], found.get("status", {})
    marks = {**metadata.get("annotations", {}), **metadata.get("labels", {})}
    statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    ends = [each["state"]["terminated"] for each in statuses if "terminated" in each["state"]]
    has_run = bool(ends) or any("running" in s["state"] or s["restartCount"] for s in statuses)
    state = _POD_ENDINGS.get(status.get("phase", ""), RunState.RUNNING)
    if state == RunState.FAILED and any(end.get("reason") == "OOMKilled" for end in ends):
        state = RunState.OOM_KILLED
    # An init container that has done its work says nothing of how or when the pod ended.
    ends = [end for end in ends if end["exitCode"] or state != RunState.RUNNING]
    role = next((marks[key].lower() for key in _ROLE_KEYS if marks.get(key)), "")
    restarts = marks.get(_JOBSET_RESTARTS, "")
    return Pod(
        **vars(read_owned(found)),
        name=metadata["name"],
        node=spec.get("nodeName", ""),
        role=templates.RAY_HEAD if marks.get("ray.io/node-type") == "head" else role,
        command=injection.without_launcher(templates.command_of(spec["containers"][0])),
        requested=_requested(spec),
        runtime_ids=[
            each["containerID"].rpartition("//")[2]
            for each in statuses
            if "running" in each["state"] and each.get("containerID")
        ],
        started_at=parse_time(status.get("startTime")) if has_run else None,
        state=state,
        exit_code=max((end["exitCode"] for end in ends), default=None),
        ended_at=max(
            filter(None, (parse_time(end.get("finishedAt")) for end in ends)), default=None
        ),
        killed_at_bytes=_killed_at_bytes(spec, statuses),
        stop=_stop(status),
        deleted_at=_deleted_at(metadata),
        restarts=int(restarts) if restarts.isdecimal() else None,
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


def read_owned(found: Object) -> Owned:
    """A pod that is only about to be admitted has no uid."""
    metadata = found["metadata"]
    annotations = metadata.get("annotations") or {}
    parents = [
        Parent(each["apiVersion"].rpartition("/")[0], each["kind"], each["name"], each["uid"])
        for each in sorted(
            metadata.get("ownerReferences", ()), key=lambda r: not r.get("controller")
        )
    ]
    return Owned(
        metadata.get("uid", ""),
        parents[0] if parents else None,
        annotations.get(_IGNORE) == "true",
        annotations.get(_TRIAL, ""),
        annotations.get(injection.ANNOTATION, ""),
    )


def _usual_name(metadata: Object, owned: Owned) -> str:
    """The runs of a CronJob, or of one `generateName`, are one recurring job."""
    if owned.parent and (owned.parent.group, owned.parent.kind) in _SCHEDULES:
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


def _stop(status: Object) -> Stop | None:
    """Kubernetes marks an eviction with a condition since 1.26, and gave only the reason before."""
    for each in status.get("conditions") or ():
        if (each.get("type"), each.get("status")) == ("DisruptionTarget", "True"):
            return stop_at(parse_time(each.get("lastTransitionTime")), each, preempted=True)
    if status.get("reason") == "DeadlineExceeded":
        return stop_at(None, status, timed_out=True)
    return stop_at(None, status, preempted=True) if status.get("reason") in _EVICTIONS else None


def _deleted_at(metadata: Object) -> datetime | None:
    """The API's own timestamp is the end of the grace period."""
    end = parse_time(metadata.get("deletionTimestamp"))
    return end and end - timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))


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
