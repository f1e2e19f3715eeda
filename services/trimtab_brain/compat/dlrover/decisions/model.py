"""What the algorithms are given, and what they answer. Memory is in bytes and CPU in cores."""

import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

WORKER = "worker"
PS = "ps"
CHIEF = "chief"
# Stored samples hold an index into this, so it may only grow at its end.
ROLES = (WORKER, PS, CHIEF, "evaluator")
KEPT_SAMPLES = 60
GIB = 2**30

_POD_NAME = re.compile(rf"-({'|'.join(ROLES)})-([0-9]{{1,9}})\Z")
# A stored sample: its global step, time stamp and speed; then each pod's role, id, CPU and memory.
_HEAD = struct.Struct("<qqf")
_POD = struct.Struct("<BIdd")
_ROLE_NUMBER = {role: number for number, role in enumerate(ROLES)}
# A job with no more than this to do is not worth many workers.
_SHORT_JOB_SECONDS = 1800

# From a pod's id to its use.
Usage = Mapping[int, float]
# A pod's role, id, CPU and memory.
PodUse = tuple[str, int, float, float]


class ExitReason(StrEnum):
    """The reasons that Trimtab reads or writes. A master may report others."""

    COMPLETED = "Completed"
    WORKER_OOM = "WorkerOOM"
    PS_OOM = "PSOOM"
    EVALUATOR_OOM = "EvaluatorOOM"
    UNKNOWN_ERROR = "UnknownError"


class PodName(NamedTuple):
    prefix: str
    role: str
    id: int


@lru_cache(maxsize=2**15)
def parse_pod_name(name: str) -> PodName | None:
    match = _POD_NAME.search(name)
    return PodName(name[: match.start()], match[1], int(match[2])) if match else None


@dataclass(frozen=True)
class Sample:
    """What each of a job's pods used at one moment, by role."""

    cpu: Mapping[str, Usage]
    memory: Mapping[str, Usage]
    speed: float = 0.0
    global_step: int = 0
    time_stamp: int = 0

    @classmethod
    def of(cls, pods: Iterable[PodUse], speed: float, step: int, time_stamp: int) -> "Sample":
        cpu: dict[str, dict[int, float]] = {}
        memory: dict[str, dict[int, float]] = {}
        for role, pod, cores, size in pods:
            cpu.setdefault(role, {})[pod] = cores
            memory.setdefault(role, {})[pod] = size
        return cls(cpu, memory, speed, step, time_stamp)

    @classmethod
    def unpack(cls, packed: bytes) -> "Sample":
        global_step, time_stamp, speed = _HEAD.unpack_from(packed)
        pods = _POD.iter_unpack(packed[_HEAD.size :])
        named = ((ROLES[role], pod, cpu, memory) for role, pod, cpu, memory in pods)
        return cls.of(named, round(speed, 2), global_step, time_stamp)

    @property
    def workers(self) -> int:
        return len(self.cpu_of(WORKER))

    def cpu_of(self, role: str) -> Usage:
        return self.cpu.get(role, {})

    def memory_of(self, role: str) -> Usage:
        return self.memory.get(role, {})


def pack_sample(pods: Iterable[PodUse], speed: float, step: int, time_stamp: int) -> bytes:
    """A sample's stored form, which is a quarter the size of its message."""
    packed = [_POD.pack(_ROLE_NUMBER[role], pod, cpu, memory) for role, pod, cpu, memory in pods]
    return _HEAD.pack(step, time_stamp, speed) + b"".join(packed)


@dataclass(frozen=True)
class Node:
    """A pod and its request, where 0 is unknown."""

    name: str
    role: str
    cpu: float = 0.0
    memory: float = 0.0
    running: bool = True
    oom: bool = False

    @property
    def id(self) -> int | None:
        parsed = parse_pod_name(self.name)
        return parsed.id if parsed else None


@dataclass(frozen=True)
class Peaks:
    """The most that any one pod of a role used, and the most that all did at once."""

    cpu: float = 0.0
    memory: float = 0.0
    total_memory: float = 0.0


@dataclass(frozen=True)
class Job:
    id: str = ""
    # Oldest first.
    samples: Sequence[Sample] = ()
    # By role, over the whole run. Given only where `samples` do not cover the whole run.
    earlier_peaks: Mapping[str, Peaks] = field(default_factory=dict)
    nodes: Sequence[Node] = ()
    exit_reason: str = ""
    batch_size: int = 0
    epoch: int = 0
    max_steps: int = 0
    dataset_size: int = 0
    # None until the model has been reported.
    recv_op_count: int | None = None
    last_planned_worker_memory: float = 0.0

    @property
    def steps(self) -> float | None:
        """How many steps the whole job takes, if that is known."""
        if self.dataset_size <= 0 or self.batch_size <= 0:
            return None
        steps = self.dataset_size / self.batch_size * max(1, self.epoch)
        return min(steps, self.max_steps) if self.max_steps > 0 else steps

    def is_short(self, speed_per_worker: float) -> bool:
        return self.steps is not None and self.steps <= _SHORT_JOB_SECONDS * speed_per_worker

    def current_samples(self) -> list[Sample]:
        """The samples that were taken with the parameter servers that the job has now."""
        return [sample for sample in self.samples if self.is_current(sample)]

    def is_current(self, sample: Sample) -> bool:
        return sample.cpu_of(PS).keys() == self.samples[-1].cpu_of(PS).keys()

    def nodes_of(self, role: str) -> dict[int, Node]:
        return {n.id: n for n in self.nodes if n.role == role and n.id is not None}

    def ps_utilisation(self, cores: Usage) -> dict[int, float]:
        """Used over requested, for each PS whose request is known."""
        nodes = self.nodes_of(PS)
        return {
            ps: used / nodes[ps].cpu for ps, used in cores.items() if ps in nodes and nodes[ps].cpu
        }

    @property
    def completed(self) -> bool:
        return self.exit_reason == ExitReason.COMPLETED

    def earlier(self, role: str) -> Peaks:
        return self.earlier_peaks.get(role, Peaks())

    def peaks(self, role: str) -> Peaks:
        earlier = self.earlier(role)
        memories = [sample.memory_of(role) for sample in self.samples]
        return Peaks(
            cpu=max([earlier.cpu, *(highest(sample.cpu_of(role)) for sample in self.samples)]),
            memory=max([earlier.memory, *map(highest, memories)]),
            total_memory=max([earlier.total_memory, *(sum(used.values()) for used in memories)]),
        )


@dataclass(frozen=True)
class Allotment:
    """What a role or a pod should get. A figure of 0 leaves that one as it is."""

    count: int = 0
    cpu: float = 0.0
    memory: float = 0.0


@dataclass(frozen=True)
class Proposal:
    reasons: Sequence[str]
    # By role.
    groups: Mapping[str, Allotment] = field(default_factory=dict)
    # By name.
    pods: Mapping[str, Allotment] = field(default_factory=dict)


def highest(usage: Usage) -> float:
    return max(usage.values(), default=0.0)


def cpu_by_pod(samples: Sequence[Sample], role: str) -> dict[int, list[float]]:
    series: dict[int, list[float]] = {}
    for sample in samples:
        for pod, cores in sample.cpu_of(role).items():
            series.setdefault(pod, []).append(cores)
    return series


def recent_cpu(samples: Sequence[Sample], role: str, by: Callable[[list[float]], float]) -> Usage:
    """Each pod's CPU over the last three samples, summed up by `fmean` or `max`."""
    return {pod: by(cores) for pod, cores in cpu_by_pod(samples[-3:], role).items()}


def speed_per_worker(samples: Sequence[Sample], count: int) -> float:
    speeds = [sample.speed / sample.workers for sample in samples[-count:] if sample.workers]
    return fmean(speeds) if speeds else 0.0
