"""Follows the memory of one launcher's job, on the host and on each GPU, and reports its growth."""

import math
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab_core import proc
from trimtab_core.growth.curve import Curve, Part, Point, value_at
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.limits import Limit, LimitKind, host_limit
from trimtab_core.growth.message import Growth, describe
from trimtab_core.growth.patience import Circumstances, Doubt, is_due
from trimtab_core.growth.rise import Rise, find_rise
from trimtab_core.growth.uses import uses_of
from trimtab_core.states import RunState

if TYPE_CHECKING:
    # The launcher starts its command before it loads protobuf.
    from trimtab_protos.native.collector import ReportRequest

_HOST = "host"
_MARKS_PER_RECORD = 8
_REPEAT_SECONDS = 15.0
# A program frees its memory as it exits, which is no end of a leak.
_EXIT_SECONDS = 3.0
# Growth has outlived the first epoch once this share of it has come later.
_AFTER_THE_FIRST_EPOCH = 0.25
_FRAMEWORKS = re.compile(rb"/libtorch|/jaxlib/")


@dataclass
class _Gpu:
    capacity_bytes: int
    curve: Curve = field(default_factory=Curve)


@dataclass
class _Training:
    """The progress of the one rank that is followed."""

    pid: int
    rank: int
    steps: Curve = field(default_factory=Curve)
    last_step: int = 0
    epochs: float = 0
    second_epoch_at: float = math.inf


class GrowthWatch:
    """One thread may call `add_reading`, and another the rest. Times are `perf_counter`'s."""

    def __init__(self) -> None:
        # The launcher's own limit, if it has one.
        self.limit_bytes = 0
        self.state = RunState.RUNNING
        # Memory rises in a job that has no framework and no steps, and nothing is known to hold it.
        self.lacks_a_holder = False
        self._has_framework = False
        self._growths: dict[str, Growth] = {}
        self._host = Curve()
        self._pids: Collection[int] = ()
        self._ranks: Mapping[int, int] = {}
        # What each rank's allocator holds in tensors is a better guide than the driver's figure,
        # which includes the allocator's cache.
        self._allocators: dict[str, _Gpu] = {}
        self._devices: dict[str, _Gpu] = {}
        self._holders: dict[tuple[Part, bool], Holder] = {}
        self._training: _Training | None = None
        # The growth of ranks that have since been restarted.
        self._earlier: dict[str, Growth] = {}
        self._sent_at = -math.inf

    def add_reading(
        self, now: float, held: int, peak: int, processes: Mapping[int, proc.Process]
    ) -> None:
        """`processes` come with parents before their children."""
        sizes: Counter[Part] = Counter()
        ranks, part_of = self._ranks, dict[int, Part]()
        for pid, process in processes.items():
            if pid in ranks:
                part_of[pid] = Part(ranks[pid])
            elif process.parent in part_of:
                part_of[pid] = part_of[process.parent]._replace(is_workers=True)
            else:
                continue
            sizes[part_of[pid]] += process.private_bytes + process.shared_bytes
        self._pids = processes.keys()
        self._host.add(Point(now, held, max(held, peak), sizes))

    def add_device(self, now: float, uuid: str, capacity: int, by_pid: Mapping[int, int]) -> None:
        """What the driver says that the job's processes hold on one GPU."""
        parts = {Part(self._ranks[pid]): size for pid, size in by_pid.items() if pid in self._ranks}
        held = sum(by_pid.values())
        self._devices.setdefault(uuid, _Gpu(capacity)).curve.add(Point(now, held, held, parts))

    def add_allocator(self, now: float, rank: int, capacity: int, held: int, peak: int) -> None:
        gpu = self._allocators.setdefault(f"rank {rank}", _Gpu(capacity))
        gpu.curve.add(Point(now, held, peak, {Part(rank): held}))

    def add_steps(self, pid: int, rank: int, ends: Sequence[tuple[float, int]]) -> None:
        """`ends` has the time at which each of a rank's latest steps ended, and its number."""
        if self._ranks.get(pid) != rank:
            self._ranks = {p: r for p, r in self._ranks.items() if p in self._pids} | {pid: rank}
        if not ends:
            return
        training = self._training
        if training is None or self._has_begun_again(training, pid, rank, ends[0][1]):
            self._earlier |= self._judge(RunState.FAILED) if training else {}
            training = self._training = _Training(pid, rank)
        if training.pid == pid:
            for end, number in ends[:: -math.ceil(len(ends) / _MARKS_PER_RECORD)][::-1]:
                training.steps.add(Point(end, number))
            training.last_step = ends[-1][1]

    def _has_begun_again(self, training: _Training, pid: int, rank: int, step: int) -> bool:
        if pid == training.pid:
            return step <= training.last_step
        return rank == training.rank and training.pid not in self._pids

    def add_epochs(self, now: float, pid: int, begun: float) -> None:
        if (training := self._training) and training.pid == pid:
            training.epochs += begun
            if training.epochs > 1:
                training.second_epoch_at = min(training.second_epoch_at, now)

    def add_holder(self, part: Part, holder: Holder) -> None:
        self._holders[part, holder.on_gpu] = holder

    def has_growth(self) -> bool:
        return bool(self._earlier or self._judge(self.state))

    def fill(self, report: "ReportRequest") -> None:
        before, now = self._growths, time.perf_counter()
        self._growths = self._earlier | self._judge(self.state)
        growths = list(self._growths.values())
        report.usage.memory_leak_bytes_per_hour = _fastest(g for g in growths if not g["on_gpu"])
        report.usage.gpu_memory_leak_bytes_per_hour = _fastest(g for g in growths if g["on_gpu"])
        is_stale = self.state != RunState.RUNNING or now - self._sent_at > _REPEAT_SECONDS
        if self._growths.keys() != before.keys() or (growths and is_stale):
            self._sent_at = now
            report.memory.SetInParent()
            for growth in growths:
                report.memory.growths.add(**growth)

    def _judge(self, state: RunState) -> dict[str, Growth]:
        self.lacks_a_holder = False
        found = {_HOST: self._growth(_HOST, self._host, None, state)}
        for name, gpu in (self._allocators or self._devices).items():
            found[name] = self._growth(name, gpu.curve, gpu, state)
        return {name: growth for name, growth in found.items() if growth}

    def _growth(self, name: str, curve: Curve, gpu: _Gpu | None, state: RunState) -> Growth | None:
        steps = self._training.steps.points if self._training else []
        everything = curve.points
        points, progress = _at_work(everything, steps)
        is_known = name in self._growths and name not in self._earlier
        rise = find_rise(points, progress, is_known=is_known)
        if rise is None:
            return None
        # Without steps no process is known as a rank, except one that has named its holder.
        parts = rise.parts() or [part for part, _ in self._holders if not (steps or gpu)]
        holders = (self._holders.get((part, gpu is not None)) for part in parts)
        holder = next(filter(None, holders), None)
        doubt = self._doubt(rise, holder)
        self.lacks_a_holder |= not (steps or gpu or holder or doubt)
        if gpu is None:
            limit = host_limit(self.limit_bytes, everything[-1].low)
        else:
            limit = Limit(gpu.capacity_bytes, LimitKind.GPU)
        room = max(0, limit.bytes - rise.latest_peak) if limit.bytes else math.inf
        circumstances = Circumstances(
            has_steps=bool(steps),
            doubt=doubt,
            state=state,
            watched_seconds=points[-1].time - points[0].time,
            risen_share=1 - rise.from_bytes / rise.to_bytes,
            seconds_left=room / rise.bytes_per_second,
        )
        if not (is_known or is_due(rise.seconds, circumstances)):
            return None
        return describe(rise, parts, holder, limit, circumstances)

    def _doubt(self, rise: Rise, holder: Holder | None) -> Doubt | None:
        training = self._training
        if training is None:
            # A program that has loaded a framework, and made no step yet, is starting up.
            maps = (proc.read(f"/proc/{pid}/maps") for pid in self._pids)
            self._has_framework = self._has_framework or any(map(_FRAMEWORKS.search, maps))
            if self._has_framework:
                return Doubt.START_UP
        later = rise.points[-1].time - (training.second_epoch_at if training else math.inf)
        is_early = later < _AFTER_THE_FIRST_EPOCH * rise.seconds
        if holder is None:
            return Doubt.FIRST_EPOCH if training and training.epochs and is_early else None
        if holder.is_bounded:
            return Doubt.BOUNDED
        uses = uses_of(holder)
        return Doubt.CACHE if uses.is_emptied or (uses.is_looked_up and is_early) else None


def _at_work(points: list[Point], steps: Sequence[Point]) -> tuple[list[Point], list[float]]:
    """The points between the job's start-up and its exit, and how far it had come at each."""
    if steps:
        points = [each for each in points if steps[0].time <= each.time <= steps[-1].time]
        return points, [value_at(steps, each.time) for each in points]
    latest = [each for each in points if each.time >= points[-1].time - _EXIT_SECONDS]
    highest = max(reversed(latest), key=lambda each: each.low, default=None)
    points = [each for each in points if highest and each.time <= highest.time]
    return points, [each.time for each in points]


def _fastest(growths: Iterable[Growth]) -> float:
    return max((each["bytes_per_hour"] for each in growths), default=0.0)
