"""Gathers spans from files, and chooses the steps worth looking at."""

import bisect
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.traces.spans import LOADER, MOST_STEPS, STEP, Label, Spans, lay_out
from trimtab_analysis.traces.trace import Trace
from trimtab_core.errors import InvalidInputError

# Steps further apart than this were traced on different occasions.
_LONGEST_BREAK = 3
_FEWEST_STEPS = 4
_SLOWER = 1.12
_MOST_SPANS = 20_000_000


class Span(NamedTuple):
    label: Label
    start: float
    end: float
    thread: int = 0


class Recording:
    def __init__(self, *, steps_are_whole: bool = False) -> None:
        self._steps_are_whole = steps_are_whole
        self.stages: dict[int, int] = {}
        self._labels = {Label(STEP): 0}
        # A span's label, rank, step and thread; and its start and duration.
        self._rows = array("q")
        self._times = array("d")

    def add(self, rank: int, step: int, span: Span) -> None:
        if not (0 <= rank < 2**31 and 0 <= step < 2**53):
            raise ValueError(f"rank {rank} or step {step} is out of range")
        if not (math.isfinite(span.start) and 0 <= span.end - span.start < 1e9):
            raise ValueError(f"{span.label.name} has no sound start and duration")
        if len(self._times) == 2 * _MOST_SPANS:
            raise InvalidInputError(
                f"the trace has over {_MOST_SPANS:,} spans; give fewer steps or fewer ranks"
            )
        label = self._labels.setdefault(span.label, len(self._labels))
        self._rows.extend((label, rank, step, int(span.thread) % 2**63))
        self._times.extend((span.start, span.end - span.start))

    def add_by_time(
        self, rank: int, steps: Sequence[tuple[int, Span]], spans: Iterable[Span]
    ) -> None:
        """Give each span to the step that it is in, or else to the next. The steps are in order."""
        ends = [span.end for _, span in steps]
        for number, span in steps:
            self.add(rank, number, span)
        for span in spans:
            # The host may begin to wait for a batch while the device is still in the step before.
            index = bisect.bisect_right(ends, span.end if span.label.name == LOADER else span.start)
            if index < len(steps):
                self.add(rank, steps[index][0], span)

    def trace(self) -> Trace:
        label, rank, step, thread = np.array(self._rows, np.int64).reshape(-1, 4).T
        start, duration = np.array(self._times).reshape(-1, 2).T
        spans = Spans(
            list(self._labels), label, rank, step, start, duration, thread, stages=self.stages
        )
        if not (label == 0).any():
            return Trace()
        chosen = spans.only(np.isin(step, _slowest_steps(spans.only(label == 0))))
        return lay_out(chosen, steps_are_whole=self._steps_are_whole)


def _slowest_steps(marks: Spans) -> Ints:
    """Chooses the slowest stretch, since a mean with a file's healthy steps would hide it."""
    marks = marks.only(np.lexsort((marks.step, marks.rank)))
    follows = np.append(False, (np.diff(marks.rank) == 0) & (np.diff(marks.step) == 1))
    periods = np.where(follows, marks.end - np.roll(marks.end, 1), marks.duration)
    steps, index = np.unique(marks.step, return_inverse=True)
    period = arrays.low_medians(index, periods)
    stretches = np.split(np.arange(len(steps)), np.flatnonzero(np.diff(steps) > _LONGEST_BREAK) + 1)
    usable = [each for each in stretches if len(each) >= _FEWEST_STEPS] or [np.arange(len(steps))]
    chosen = max(usable, key=lambda each: float(np.median(period[each])))
    slowest: Ints = steps[chosen[_slower_side(period[chosen])]][-MOST_STEPS:]
    return slowest


def _slower_side(periods: Floats) -> slice:
    """If step times jump once, the side that is slower; else all of them."""
    count = len(periods)
    if count < 3 * _FEWEST_STEPS:
        return slice(None)
    bounded = np.clip(periods, *np.quantile(periods, (0.1, 0.9)))
    drift = np.abs(np.cumsum(bounded - bounded.mean()))
    cut = int(drift[_FEWEST_STEPS - 1 : -_FEWEST_STEPS].argmax()) + _FEWEST_STEPS
    for slow, fast in (slice(cut, None), slice(cut)), (slice(cut), slice(cut, None)):
        is_apart = np.quantile(periods[slow], 0.1) > np.quantile(periods[fast], 0.75)
        # A slow start is warm-up, unless it lasts.
        lasts = slow.start or cut > count / 2
        if is_apart and np.median(periods[slow]) > _SLOWER * np.median(periods[fast]):
            return slow if lasts else fast
    return slice(None)
