"""One rank's profiler events as columns, at no more than 20 bytes an event."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab_analysis.arrays import Floats, Mask
from trimtab_analysis.gpu.intervals import Intervals


class Role(Enum):
    # On the host. An annotation is a `record_function` block, and a call is one into the runtime or
    # the driver, such as cudaLaunchKernel.
    OPERATOR = auto()
    ANNOTATION = auto()
    PYTHON = auto()
    CALL = auto()
    # A step's mark on the GPU's timeline, which is no work.
    DEVICE_MARK = auto()
    # Work on the device. A copy is one between host and device, and MEMORY is any other, or a fill.
    KERNEL = auto()
    COLLECTIVE = auto()
    COPY = auto()
    MEMORY = auto()


class Activity(NamedTuple):
    """What many events have in common."""

    role: Role
    name: str
    # On the host, a number for the thread. On the device, a number for the GPU.
    track: int
    # Of a collective: its process group, if the trace gives it.
    group: str = ""


@dataclass(frozen=True)
class Events:
    """In the order of their starts. Times are seconds."""

    activities: Sequence[Activity]
    # An index into `activities`.
    activity: NDArray[np.int32]
    start: Floats
    duration: NDArray[np.float32]
    # Shared by a call and the work that it launches, and 0 for neither. Empty on the host.
    correlation: NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.start)

    @property
    def end(self) -> Floats:
        return self.start + self.duration

    @property
    def track(self) -> NDArray[np.int32]:
        return np.array([each.track for each in self.activities], np.int32)[self.activity]

    @property
    def names(self) -> list[str]:
        return [self.activities[each].name for each in self.activity.tolist()]

    def where(self, wanted: Callable[[Activity], object]) -> Mask:
        return np.array([bool(wanted(each)) for each in self.activities], np.bool_)[self.activity]

    def only(self, rows: Mask) -> "Events":
        correlation = self.correlation[rows] if len(self.correlation) else self.correlation
        columns = self.activity[rows], self.start[rows], self.duration[rows]
        return Events(self.activities, *columns, correlation)

    def named(self, pattern: re.Pattern[str], *roles: Role) -> "Events":
        return self.only(self.where(lambda each: each.role in roles and pattern.search(each.name)))

    def covering(self, wanted: Callable[[Activity], object]) -> Intervals:
        """The time in which any of the wanted events runs."""
        rows = self.where(wanted)
        starts = self.start[rows]
        ends = starts + self.duration[rows]
        ends.sort()
        return Intervals.of_sorted(starts, ends)


@dataclass(frozen=True)
class Activities:
    host: Events
    calls: Events
    device: Events
    # For each of the device's events, the row in `calls` that launched it; -1 if there is none.
    launch: NDArray[np.int32]
    # The trace's own time, in seconds, at which these clocks read 0.
    origin: float

    @property
    def launching_threads(self) -> set[int]:
        """Those that launch kernels, which a thread that only copies batches does not."""
        is_kernel = self.device.where(lambda each: each.role is Role.KERNEL)
        calls = self.calls.activity[self.launch[is_kernel & (self.launch >= 0)]]
        used = np.flatnonzero(np.bincount(calls)).tolist()
        return {self.calls.activities[each].track for each in used}
