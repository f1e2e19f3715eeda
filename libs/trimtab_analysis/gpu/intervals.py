"""Sets of moments, kept as disjoint intervals in order."""

from dataclasses import dataclass

import numpy as np

from trimtab_analysis.arrays import Floats


@dataclass(frozen=True)
class Intervals:
    starts: Floats
    ends: Floats

    @staticmethod
    def merged(starts: Floats, ends: Floats) -> "Intervals":
        """The union of intervals that may overlap, and come in any order."""
        return Intervals.of_sorted(np.sort(starts), np.sort(ends))

    @staticmethod
    def of_sorted(starts: Floats, ends: Floats) -> "Intervals":
        """The same, given the starts in order and the ends in an order of their own."""
        # Nothing is open after the nth end if only n intervals have started by then.
        is_break = np.ones(len(starts) + 1, np.bool_)
        is_break[1:-1] = starts[1:] > ends[:-1]
        return Intervals(starts[is_break[:-1]], ends[is_break[1:]])

    def gaps(self, start: float, end: float) -> "Intervals":
        """What this leaves free of the time from `start` to `end`."""
        near = slice(np.searchsorted(self.ends, start), np.searchsorted(self.starts, end))
        starts, ends = np.append(start, self.ends[near]), np.append(self.starts[near], end)
        is_open = starts < ends
        return Intervals(starts[is_open], ends[is_open])

    def __and__(self, other: "Intervals") -> "Intervals":
        first = np.searchsorted(other.ends, self.starts, "right")
        counts = np.maximum(np.searchsorted(other.starts, self.ends) - first, 0)
        ours = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(ours)) + (first - np.cumsum(counts) + counts)[ours]
        return Intervals(
            np.maximum(self.starts[ours], other.starts[theirs]),
            np.minimum(self.ends[ours], other.ends[theirs]),
        )

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & other.gaps(self.starts[0], self.ends[-1]) if len(self.starts) else self

    def seconds_before(self, times: Floats) -> Floats:
        """For each of the times, how much of the set lies before it."""
        if not len(self.starts):
            return np.zeros(len(times))
        last = np.maximum(np.searchsorted(self.starts, times) - 1, 0)
        to_come = self.ends[last] - np.clip(times, self.starts[last], self.ends[last])
        lengths = self.ends - self.starts
        seconds: Floats = np.cumsum(lengths, out=lengths)[last] - to_come
        return seconds

    def moments(self, spacing: float) -> Floats:
        """A moment in every `spacing` seconds of the set."""
        passed = np.cumsum(self.ends - self.starts)
        offsets = np.arange(spacing / 2, passed.max(initial=0), spacing)
        within = np.minimum(np.searchsorted(passed, offsets), len(passed) - 1)
        moments: Floats = self.ends[within] - (passed[within] - offsets)
        return moments
