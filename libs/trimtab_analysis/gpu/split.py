"""Splits one rank's steps into compute, exposed communication and idle time."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.gpu import host
from trimtab_analysis.gpu.activities import Activities, Events, Role
from trimtab_analysis.gpu.idle import STARVING, Idleness, Reason
from trimtab_analysis.gpu.intervals import Intervals
from trimtab_analysis.gpu.steps import Steps, launch_times, on_device
from trimtab_analysis.profiles.stacks import locate
from trimtab_analysis.traces.spans import MOST_STEPS
from trimtab_analysis.traces.trace import Gpu, Kind
from trimtab_protos.trimtab.collector.v1 import GpuTime, IdleReasons, NamedTime

# With this many samples of the idle time, a share of it is right to about a point.
_SAMPLES = 2000
# The gaps are judged this many at a time, which bounds the memory that it takes.
_GAPS_AT_ONCE = 2**17
_NAMES_KEPT = 10
_WITHOUT_WORKERS = re.compile("_SingleProcessDataLoaderIter")


@dataclass(frozen=True)
class Split:
    """A rank's GPU time, in total and along the bounds of its steps on the device."""

    gpu: Gpu
    # The steps that are laid out, and their bounds. A trace with no steps has one, numbered 0.
    numbers: Ints
    bounds: Floats
    collectives: Events
    # For each collective, the index of the step that launched it.
    launched_in: Ints
    # The bounds, and the start and end of each collective. By kind, the seconds up to each.
    times: Floats
    seconds: dict[Kind, Floats]
    # The share of the time in which each GPU of the process is busy.
    busy_shares: list[float]


def split(activities: Activities, steps: Steps, model: str) -> Split:
    """Where a process drives several GPUs, they count as one that is idle only if all are."""
    device = activities.device
    numbers, bounds, ends, collectives, launched_in = _extent(activities, steps)
    times = np.unique(np.concatenate((bounds, ends, collectives.start, collectives.end)))

    def per_step(running: Floats) -> float:
        first, last = running[np.searchsorted(times, ends)]
        return max(float(last - first), 0.0) / max(len(steps), 1)

    def running(*roles: Role) -> Floats:
        return device.covering(lambda each: each.role in roles).seconds_before(times)

    compute = running(Role.KERNEL, Role.MEMORY, Role.COPY)
    copies = compute - running(Role.KERNEL, Role.MEMORY)
    communication = running(Role.COLLECTIVE)
    busy = device.covering(lambda each: True)
    exposed = busy.seconds_before(times) - compute
    idle = _Idle(activities, steps, busy, times, ends)
    starved, loading = idle.samples(*STARVING), idle.samples(Reason.DATA_LOADER)
    each_sample = idle.spacing / max(len(steps), 1)
    time = GpuTime(
        device=model,
        steps=len(steps),
        step=per_step(times),
        compute=per_step(compute),
        exposed_communication=per_step(exposed),
        idle=per_step(idle.total(*Reason)),
        idle_reasons=IdleReasons(**{each.value: per_step(idle.total(each)) for each in Reason}),
        idle_before_launch=per_step(idle.before_launch),
        overlapped_communication=per_step(communication - exposed),
        exposed_copies=per_step(copies),
        top_kernels=_longest(_kernels(device, ends), 1 / max(len(steps), 1)),
        host_operations=_longest(Counter(each.operation for each in starved), each_sample),
        host_functions=_longest(host.functions(starved), each_sample),
    )
    gpu = Gpu(
        time,
        starved_at=locate((each.stack, 1.0) for each in starved),
        loading_at=locate((each.stack, 1.0) for each in loading),
        waits_in=host.most_common(idle.waits()),
        loads_without_workers=any(_WITHOUT_WORKERS.search(a.name) for a in device.activities),
        has_stacks=any(each.role is Role.PYTHON for each in device.activities),
    )
    seconds = {
        Kind.OTHER: compute - copies,
        Kind.COPYING: copies,
        Kind.WAITING: exposed,
        Kind.LOADER: idle.total(Reason.DATA_LOADER),
        Kind.CHECKPOINT: idle.total(Reason.CHECKPOINT),
        Kind.STARVED: idle.total(*STARVING),
        Kind.UNEXPLAINED: idle.total(Reason.QUEUED, Reason.UNKNOWN),
    }
    shares = _busy_shares(device, ends)
    return Split(gpu, numbers, bounds, collectives, launched_in, times, seconds, shares)


def _extent(activities: Activities, steps: Steps) -> tuple[Ints, Floats, Floats, Events, Ints]:
    """The first fields of a `Split`, with the start and end of the time that is measured."""
    device = activities.device
    if not steps:
        whole = np.array([device.start[0], device.end.max()])
        nothing = device.only(np.zeros(len(device), np.bool_))
        return np.zeros(1, np.int64), whole, whole, nothing, np.empty(0, np.int64)
    launched = launch_times(activities)
    bounds, ends = on_device(activities, launched, steps.bounds)
    kept = slice(-MOST_STEPS - 1, None)
    on_host = steps.bounds[kept]
    rows = device.where(lambda each: each.role is Role.COLLECTIVE)
    rows &= (launched >= on_host[0]) & (launched < on_host[-1])
    step = np.searchsorted(on_host, launched[rows], "right") - 1
    return steps.numbers[-MOST_STEPS:], bounds[kept], ends, device.only(rows), step


class _Idle:
    """By reason: the idle seconds up to each of `times`, and a sample of the moments."""

    def __init__(
        self, activities: Activities, steps: Steps, busy: Intervals, times: Floats, ends: Floats
    ) -> None:
        self._activities = activities
        launching = activities.launching_threads
        # Python runs on the thread that marks the steps, even while autograd's thread launches.
        self._main_threads = set(steps.threads) or launching
        self._idleness = Idleness(activities, busy, launching | steps.threads)
        self._seconds = {reason: np.zeros(len(times)) for reason in Reason}
        self._moments = {reason: [np.empty(0)] for reason in Reason}
        self.before_launch = np.zeros(len(times))
        idle = np.ptp(ends) - np.ptp(busy.seconds_before(ends))
        self.spacing = max(float(idle) / _SAMPLES, 1e-9)
        measured = Intervals(ends[:1], ends[1:])
        edges = np.concatenate((times[[0, -1]], busy.starts[::_GAPS_AT_ONCE]))
        for start, end in itertools.pairwise(np.unique(np.clip(edges, times[0], times[-1]))):
            gaps = busy.gaps(start, end)
            late = self._idleness.before_launch(gaps)
            self.before_launch += late.seconds_before(times)
            for reason, part in self._idleness.reasons(gaps, late):
                self._seconds[reason] += part.seconds_before(times)
                self._moments[reason].append((part & measured).moments(self.spacing))

    def total(self, *reasons: Reason) -> Floats:
        total: Floats = np.sum([self._seconds[each] for each in reasons], axis=0)
        return total

    def samples(self, *reasons: Reason) -> list[host.Sample]:
        return self._sample(np.concatenate([m for each in reasons for m in self._moments[each]]))

    def waits(self) -> list[host.Sample]:
        """Where the host waited for the device, in proportion to the idle time that followed."""
        moments = np.concatenate(self._moments[Reason.SYNCHRONIZATION])
        return self._sample(self._idleness.waits_behind(moments))

    def _sample(self, moments: Floats) -> list[host.Sample]:
        """Looks at the main thread, and at the one that launched the next work."""
        moments = np.sort(moments)
        calls = self._activities.calls
        threads = [
            self._main_threads | ({calls.activities[calls.activity[n]].track} if n >= 0 else set())
            for n in self._idleness.next_launch(moments).tolist()
        ]
        return host.sample(self._activities, moments, threads)


def _kernels(device: Events, ends: Floats) -> Counter[str]:
    seconds = np.clip(device.end, *ends)
    seconds -= np.clip(device.start, *ends)
    totals = np.bincount(device.activity, seconds)
    by_name: Counter[str] = Counter()
    for index in np.flatnonzero(totals).tolist():
        activity = device.activities[index]
        is_copy = activity.role in (Role.COPY, Role.MEMORY)
        by_name[activity.name if is_copy else _short(activity.name)] += totals[index]
    return by_name


def _short(kernel: str) -> str:
    """A C++ function's name, without its return type and its arguments of either kind."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    # CUTLASS has one template for all of its kernels, whose argument is their only name.
    name = re.sub(r"^cutlass::\w*[kK]ernel\d*<", "", name)
    return re.split("[<>(]", name)[0].strip() or kernel


def _longest(amounts: Counter[str], seconds_each: float) -> list[NamedTime]:
    longest = amounts.most_common(_NAMES_KEPT)
    return [NamedTime(name, float(amount * seconds_each)) for name, amount in longest]


def _busy_shares(device: Events, ends: Floats) -> list[float]:
    """Empty if the process has one GPU."""
    used = np.flatnonzero(np.bincount(device.activity)).tolist()
    gpus = sorted({device.activities[each].track for each in used})

    def share(gpu: int) -> float:
        busy = device.covering(lambda each: each.track == gpu)
        return float(np.ptp(busy.seconds_before(ends)) / max(np.ptp(ends), 1e-9))

    return sorted(map(share, gpus), reverse=True) if len(gpus) > 1 else []
