"""Compares the steps of one time with those of another, and a rank's with its peers'."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Floats
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Function, function_of, own_frames
from trimtab_analysis.profiles.stretches import A_TENTH, Stretch, highest_stretch, whole
from trimtab_analysis.profiles.timeline import PASSES, Part, Timeline
from trimtab_core.frames import NATIVE

SLOWER = 1.12
MORE_WORK = 1.05
# Parts that have slowed alike have done so to within this factor of each other.
_ALIKE = 1.45
_LEAST_PART = 0.03
_FEWEST_SAMPLES = 8
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv")


@dataclass(frozen=True)
class Steps:
    """Some steps of one rank. Every figure is for one step."""

    timeline: Timeline
    slices: Floats

    def of(self, values: Floats) -> float:
        return self.timeline.per_step(values, self.slices)

    @property
    def count(self) -> float:
        return float(self.timeline.steps @ self.slices)

    @property
    def own(self) -> float:
        return self.of(self.timeline.total(self.timeline.own))

    @property
    def seconds(self) -> float:
        return self.of(self.timeline.stepping)

    @property
    def work(self) -> float:
        return self.of(self.timeline.signal(signals.WORK))

    @property
    def run_queue(self) -> float:
        return self.of(self.timeline.signal(signals.RUN_QUEUE))

    def part(self, part: Part) -> float:
        return self.of(self.timeline.total(self.timeline.of(part) & ~self.timeline.blamed))

    def rows(self) -> tuple[Floats, Floats]:
        """By row of the timeline: its seconds, and the samples that show them in all the steps."""
        seconds = self.timeline.seconds @ self.slices / max(self.count, 1e-9)
        return seconds, self.timeline.counts @ self.slices

    def functions(self) -> tuple[Counter[Function], Counter[Function]]:
        """The seconds within each of the user's functions, and the samples that show them."""
        timeline, seconds, counts = self.timeline, Counter[Function](), Counter[Function]()
        weights, samples = self.rows()
        for row in np.flatnonzero(timeline.own):
            for function in set(map(function_of, own_frames(timeline.rows[row].stack))):
                seconds[function] += weights[row]
                counts[function] += samples[row]
        return seconds, counts


@dataclass(frozen=True)
class Difference:
    """A rank's steps that are slower than others: its own earlier ones, or a peer's."""

    slow: Steps
    usual: Steps
    stretch: Stretch

    @property
    def ratio(self) -> float:
        return self.slow.own / self.usual.own

    @property
    def excess(self) -> float:
        return self.slow.own - self.usual.own

    @property
    def slowdown(self) -> float:
        return self.slow.seconds / max(self.slow.seconds - self.excess, self.slow.seconds / 1000)

    @property
    def work_ratio(self) -> float | None:
        return self.slow.work / self.usual.work if self.slow.work and self.usual.work else None

    @property
    def is_explained_by_work(self) -> bool:
        work = self.work_ratio or 1.0
        return work >= MORE_WORK and self.ratio <= slowdown_allowed_for(work)

    @property
    def trains_something_else(self) -> bool:
        """Whether the slow steps train another model, as in a sweep, or unfrozen layers of it."""
        sizes = self.slow.timeline.signal(signals.PARAMETERS)
        now, before = (np.median(sizes[each.slices > 0]) for each in (self.slow, self.usual))
        optimizer, forward = (
            self.slow.part(part) / (self.usual.part(part) or math.inf)
            for part in (Part.OPTIMIZER, Part.FORWARD)
        )
        backward = self.part_ratios().get(Part.BACKWARD, self.ratio)
        return bool(now > MORE_WORK * before or min(optimizer, backward) > 1.6 * forward > 0)

    @property
    def is_explained_by_run_queue(self) -> bool:
        return self.slow.run_queue - self.usual.run_queue >= 0.4 * self.excess

    def part_ratios(self) -> dict[Part, float]:
        """How many times as long each pass takes, for those that are large enough to go by."""
        pairs = {part: (self.slow.part(part), self.usual.part(part)) for part in PASSES}
        least = _LEAST_PART * self.usual.own
        return {part: now / before for part, (now, before) in pairs.items() if before > least}

    @property
    def is_even(self) -> bool:
        """Whether the parts have all slowed, and by about as much."""
        ratios = self.part_ratios().values()
        return min(ratios, default=1) > 1.02 and max(ratios) <= _ALIKE * min(ratios)

    def function_that_stands_out(self) -> Function | None:
        """A function that the usual steps hardly run, and that holds most of the difference."""
        (slow, counts), (usual, _) = self.slow.functions(), self.usual.functions()
        extra = {
            function: seconds - usual[function]
            for function, seconds in slow.items()
            if seconds > 3 * self.ratio * usual[function] and counts[function] >= _FEWEST_SAMPLES
        }
        best = max(extra, key=extra.__getitem__, default=None)
        return best if best and extra[best] >= self.excess / 2 else None


def slowdown_allowed_for(work_ratio: float) -> float:
    """The most that more work explains. Attention's time grows as the square of the length."""
    return (1 + A_TENTH) * work_ratio**2


def growth(timeline: Timeline) -> Difference | None:
    """The rank's own work against what it was before, if it has become slower for long enough."""
    own = timeline.total(timeline.own)
    stretch = highest_stretch(timeline, own, timeline.steps)
    if stretch is None or stretch.before.sum() < 2:
        return None
    found = Difference(Steps(timeline, stretch.inside), Steps(timeline, stretch.before), stretch)
    if not found.usual.own or found.slowdown < SLOWER:
        return None
    lost = found.excess * found.slow.count / (timeline.stepping @ timeline.training)
    return found if lost >= (A_TENTH / 3 if stretch.lasts else A_TENTH) else None


def stragglers(run: Run) -> Iterator[Difference]:
    """Each rank that works longer in a step than a typical peer, from the start or from later."""
    for timeline in run.ranks if len(run.ranks) > 1 else ():
        grown = growth(timeline)
        for stretch in (*([grown.stretch] if grown else ()), whole(timeline)):
            start, end = timeline.starts[stretch.first], timeline.ends[stretch.last]
            slow = Steps(timeline, stretch.inside)
            peers = [Steps(each, each.between(start, end)) for each in run.ranks]
            peers = sorted((each for each in peers if each.own), key=lambda each: each.own)
            found = Difference(slow, peers[(len(peers) - 1) // 2], stretch) if peers else None
            if found and found.slowdown >= SLOWER:
                yield found
                break


def is_in_a_pipeline(timeline: Timeline) -> bool:
    def transfers(row: int) -> bool:
        return any(
            (frame.library in ("torch", NATIVE) and frame.function in _POINT_TO_POINT)
            or frame.name.startswith("torch.distributed.pipelining")
            for frame in timeline.rows[row].stack
        )

    return any(map(transfers, np.flatnonzero(timeline.of(Part.COMMUNICATION, *PASSES)).tolist()))


def work_varies(timeline: Timeline) -> bool:
    """Whether the work differs by a tenth from step to step."""
    steps = Steps(timeline, timeline.training)
    return steps.of(timeline.signal(signals.WORK_SQUARED)) > (1 + A_TENTH**2) * steps.work**2
