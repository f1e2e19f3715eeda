"""Finds a rank's steps, on the host and on a GPU that may be far behind it."""

import re
from dataclasses import dataclass

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.gpu.activities import Activities, Events, Role
from trimtab_analysis.traces.spans import CHECKPOINT, LOADER

STEP_MARK = re.compile(r"^ProfilerStep#(\d{1,15})$")
OPTIMIZER = re.compile(r"^Optimizer\.step#")
# The names that PyTorch gives, and those that people give with `record_function`.
PHASES = {
    LOADER: re.compile(r"enumerate\(DataLoader\)|^\W*data[-_ ]?load", re.IGNORECASE),
    "forward": re.compile(r"DataParallel\.forward$|^\W*forward\W*$", re.IGNORECASE),
    CHECKPOINT: re.compile(r"^\W*(save[-_ ]?)?checkpoint([-_ ]?save)?\W*$", re.IGNORECASE),
}
# Before PyTorch 1.12, a `record_function` block had the category of an operator.
MARKING = Role.ANNOTATION, Role.OPERATOR
# Steps differ in size, but one with under this share of the usual is no step.
_FRAGMENT = 0.25
# An error in the step time that is smaller than this share is not worth a correction.
_NEGLIGIBLE = 0.03


@dataclass(frozen=True)
class Steps:
    """Whole steps on the host, in order. Each runs from the end of the one before."""

    numbers: Ints
    # Where the first step begins, and where each one ends.
    bounds: Floats
    # Where each step's own mark begins, which may be after the wait for its batch.
    marked_from: Floats
    threads: frozenset[int]

    def __len__(self) -> int:
        return len(self.numbers)


def find_steps(activities: Activities) -> Steps:
    """Goes by the profiler's marks, or else by the optimizer. There may be no steps."""
    marks = activities.host.named(STEP_MARK, *MARKING)
    optimizers = activities.host.named(OPTIMIZER, *MARKING)
    threads = frozenset({*marks.track.tolist(), *optimizers.track.tolist()})
    # With no launches to follow, only the GPU's own marks say which step its work belongs to.
    if not len(marks) or not (activities.launch >= 0).any():
        marks = activities.host.named(STEP_MARK, Role.DEVICE_MARK) or marks
    numbers, starts, ends = _marked(marks)
    updates = _updates(optimizers)
    # A profiler whose step() is never called puts one mark around all of the steps.
    is_one_around_all = (
        len(ends) == 1 and len(updates) > 2 and np.ptp(updates) > (ends - starts) / 2
    )
    if is_one_around_all or (not len(ends) and len(updates) > 1):
        return Steps(np.arange(1, len(updates)), updates, updates[:-1], threads)
    if len(ends) > 1 and _ends_in_a_stub(activities, starts, ends):
        numbers, starts, ends = numbers[:-1], starts[:-1], ends[:-1]
    if len(ends) > 1 and np.median(starts[1:] - ends[:-1]) > _NEGLIGIBLE * np.median(np.diff(ends)):
        # Part of each step lies before its mark, and for the first one that was not traced.
        return Steps(numbers[1:], ends, np.append(ends[0], starts[2:]), threads)
    # A mark may end a little after the next begins, where the clock is coarse.
    bounds = np.append(starts[:1], np.minimum(ends, np.append(starts[1:], np.inf)))
    return Steps(numbers, np.maximum.accumulate(bounds), starts, threads)


def _marked(marks: Events) -> tuple[Ints, Floats, Floats]:
    """Each step's number, start and end. A GPU has the mark once for each stream."""
    given = np.array([name.partition("#")[2] for name in marks.names], np.int64)
    numbers, step = np.unique(given, return_inverse=True)
    ends = np.maximum.accumulate(arrays.largest(step, marks.end - _slack(marks)))
    return numbers, arrays.smallest(step, marks.start), ends


def _slack(events: Events) -> Floats:
    """A duration keeps seven digits, and work that starts as a step ends is the next one's."""
    return events.duration.astype(np.float64) * 2e-7 + 2e-9


def _updates(optimizers: Events) -> Floats:
    """When each update ended. Optimizers that are nested, or that step in a row, make one."""
    if not len(optimizers):
        return np.empty(0)
    last = optimizers.activities[optimizers.activity[optimizers.end.argmax()]].name
    ends = optimizers.covering(lambda each: each.name == last).ends - _slack(optimizers).max()
    pause = np.diff(ends, append=np.inf)
    updates: Floats = ends[pause > _FRAGMENT * np.ptp(ends) / len(ends)]
    return updates


def _ends_in_a_stub(activities: Activities, starts: Floats, ends: Floats) -> bool:
    """The last call of step() opens a step that the end of profiling closes.

    On a GPU it is known by launching next to nothing, since it may wait long for the device.
    """
    launches = np.sort(activities.calls.start[activities.launch[activities.launch >= 0]])
    counts = np.searchsorted(launches, ends) - np.searchsorted(launches, starts)
    sizes = counts if np.median(counts[:-1]) else ends - starts
    return bool(sizes[-1] < _FRAGMENT * np.median(sizes[:-1]))


def with_work(activities: Activities, steps: Steps) -> Steps:
    """Leaves out the first and last steps that have no GPU work, since that was not recorded.

    The profiler stops recording when its buffers are full, which cuts one more step short.
    """
    launched = np.searchsorted(steps.bounds, launch_times(activities), "right")
    working = np.flatnonzero(np.bincount(launched, minlength=len(steps) + 2)[1 : len(steps) + 1])
    first, last = (working[0], working[-1] + 1) if len(working) else (0, 0)
    last -= first + 1 < last < len(steps)
    kept = slice(first, last)
    bounds = steps.bounds[first : last + 1]
    return Steps(steps.numbers[kept], bounds, steps.marked_from[kept], steps.threads)


def launch_times(activities: Activities) -> Floats:
    """When each of the device's events was launched; if that is not known, the latest it can be."""
    is_known = activities.launch >= 0
    times = activities.device.start.copy()
    times[is_known] = activities.calls.start[activities.launch[is_known]]
    np.copyto(times, np.minimum.accumulate(times[::-1])[::-1], where=~is_known)
    return times


def on_device(activities: Activities, launched: Floats, on_host: Floats) -> tuple[Floats, Floats]:
    """The bounds of the steps on the GPU, and the start and end of the time to measure.

    A step ends on the GPU once the work that it launched is done. The time to measure is the
    host's, unless its lead over the GPU changes so much that its steps would mislead.
    """
    device, step = activities.device, np.searchsorted(on_host, launched, "right")
    done = np.maximum.accumulate(arrays.largest(step, device.end, len(on_host) + 1))[:-1]
    bounds = np.maximum(on_host, done)
    # If the first work had to queue, the GPU was busy with an earlier step, traced or not.
    first = int((step == 1).argmax())
    if (call := activities.launch[first]) >= 0:
        queued = device.start[first] - launched[first] - activities.calls.duration[call]
        bounds[0] = np.clip(on_host[0] + queued, *bounds[:2])
    if abs(np.ptp(bounds) / max(np.ptp(on_host), 1e-9) - 1) <= _NEGLIGIBLE:
        return bounds, on_host[[0, -1]]
    if len(bounds) > 2:
        # The host had no lead in the first step, so a gap before it counts only as far as the
        # other steps have one.
        begun = np.minimum(arrays.smallest(step, device.start, len(on_host) + 1)[1:-1], bounds[1:])
        usual_gap = np.median(np.maximum(begun[1:] - done[1:-1], 0))
        bounds[0] = np.clip(begun[0] - usual_gap, *bounds[:2])
    return bounds, bounds[[0, -1]]
