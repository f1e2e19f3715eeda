"""Sets two runs' times side by side: an entry for each function in each phase, for equal work."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from trimtab_analysis.arrays import Floats, Ints, sums
from trimtab_core import phases
from trimtab_protos.trimtab.collector.v1 import PhaseTime, Place, RunSummary, RunTotals, StackTime

PAUSES = (phases.EVALUATION, phases.CHECKPOINT)
_MOST_ENTRIES = 48
# The shares of a phase that hardly any sample met in one run are taken from the other run.
_BORROWED_SAMPLES = 0.3
# Samples stand for uneven lengths of time, so they tell less than their number suggests.
_SAMPLES_WORTH = 0.75
# Evaluation that goes by the clock keeps its rate for each unit of work only roughly.
_SAME_RATE = 1.1
# The share of a step that a thread is blocked outside any sleep, as by page faults and the sampler.
_KERNEL_ERROR = 0.01
# Two measures agree if they are within this many standard errors.
_AGREEING = 3.0


class Entry(NamedTuple):
    phase: str
    # A name that is the same in both runs. Empty for what no function of the user's holds.
    function: str = ""
    # A function of the user's that this one calls, and others do too.
    helper: str = ""
    is_waiting: bool = False


@dataclass(frozen=True)
class Side:
    """One run's part of the ledger. Arrays are by entry, and times for a step of the new size."""

    seconds: Floats
    covariance: Floats
    stacks: list[list[StackTime]]


class Ledger:
    def __init__(self, old: RunSummary, new: RunSummary) -> None:
        work = [(each.totals or RunTotals()).work_per_step for each in (old, new)]
        # How many of the old run's steps do the work of one new step.
        self.work_ratio = work[1] / work[0] if all(work) else 1.0
        timed = _with_fair_pauses(old, new, self.work_ratio)
        held = _by_entry(old.stacks, new.stacks, {name for each in timed for name in each})
        self.entries = sorted({entry for each in held for entry in each})
        names = sorted({entry.phase for entry in self.entries})
        self.phase_of: Ints = np.array([names.index(entry.phase) for entry in self.entries])
        stacks = [[each.get(entry, []) for entry in self.entries] for each in held]
        sampled = [self._sampled(each) for each in stacks]
        pooled = self._shares(sum((shares * count for shares, count in sampled), np.zeros(1)))
        sides = [
            self._side([each.get(name, PhaseTime()) for name in names], *samples, pooled, own)
            for each, samples, own in zip(timed, sampled, stacks, strict=True)
        ]
        waits = np.array([entry.is_waiting for entry in self.entries], float)
        exact = [_with_exact_waits(*each, waits) for each in zip(sides, (old, new), strict=True)]
        self.old, self.new = filter(None, exact) if all(exact) else sides

    @property
    def slowdown(self) -> float:
        return float(self.new.seconds.sum() / self.old.seconds.sum())

    @property
    def interpreted(self) -> Floats:
        """By entry, the share of its time in the interpreter, over both runs."""
        both = [old + new for old, new in zip(self.old.stacks, self.new.stacks, strict=True)]
        samples = np.array([sum(each.samples for each in own) for own in both], float)
        python = np.array([sum(each.interpreting_samples for each in own) for own in both], float)
        shares: Floats = np.minimum(python / (samples + 1), 1)
        return shares

    def _sampled(self, stacks: list[list[StackTime]]) -> tuple[Floats, Floats]:
        """By entry: its share of its phase, and the samples in that phase."""
        seconds = np.array([sum(each.seconds_per_step for each in own) for own in stacks], float)
        samples = np.array([sum(each.samples for each in own) for own in stacks], float)
        return self._shares(seconds), sums(self.phase_of, samples)[self.phase_of]

    def _shares(self, amounts: Floats) -> Floats:
        amounts = amounts + 1e-40
        return amounts / sums(self.phase_of, amounts)[self.phase_of]

    def _side(
        self,
        timed: list[PhaseTime],
        shares: Floats,
        samples: Floats,
        pooled: Floats,
        stacks: list[list[StackTime]],
    ) -> Side:
        """A phase's time is nearly exact, and its samples divide it as a multinomial draw does."""
        seconds = np.array([each.seconds_per_step for each in timed])[self.phase_of]
        errors = np.array([each.error for each in timed])[self.phase_of] * pooled
        count = samples + _BORROWED_SAMPLES
        shares = (shares * samples + pooled * _BORROWED_SAMPLES) / count
        scale = seconds / np.sqrt(_SAMPLES_WORTH * count)
        dividing = (np.diag(pooled) - np.outer(pooled, pooled)) * np.outer(scale, scale)
        together = self.phase_of[:, None] == self.phase_of
        return Side(seconds * shares, (dividing + np.outer(errors, errors)) * together, stacks)


def _with_exact_waits(side: Side, run: RunSummary, waits: Floats) -> Side | None:
    """The kernel times the thread's sleeps exactly, which corrects their share of the samples.

    None if the two disagree, as when the thread also waits for other threads.
    """
    step = side.seconds.sum()
    missing = max(0.0, 1 - run.on_core_share - run.queued_share) * step - waits @ side.seconds
    pulls = side.covariance @ waits
    variance = waits @ pulls + (_KERNEL_ERROR * step) ** 2
    if not run.on_core_share or missing**2 > _AGREEING**2 * variance:
        return None
    seconds = np.maximum(side.seconds + pulls * missing / variance, 0)
    covariance = side.covariance - np.outer(pulls, pulls) / variance
    return replace(side, seconds=seconds * step / seconds.sum(), covariance=covariance)


def _with_fair_pauses(
    old: RunSummary, new: RunSummary, work_ratio: float
) -> tuple[dict[str, PhaseTime], dict[str, PhaseTime]]:
    """Each run's phases, for a step of the new size.

    A run of 100 steps that evaluates every 60 does so once, and one of 130 twice. Where one period
    could give both runs' counts, both are charged at the same rate. If one run ended before its
    first was due, neither is charged.
    """
    sides = (
        {each.name: _scaled(each, work_ratio) for each in old.phases},
        {each.name: each for each in new.phases},
    )
    # A run's steps, and its length in steps of the new size.
    steps = [(each.totals or RunTotals()).steps for each in (old, new)]
    lengths = steps[0] / work_ratio, steps[1]
    for name in PAUSES:
        having = [n for n, side in enumerate(sides) if name in side]
        if len(having) == 1:
            (n,) = having
            first = sides[n][name].steps_to_first * lengths[n] / steps[n]
            if lengths[1 - n] < _SAME_RATE * first:
                del sides[n][name]
        elif having:
            counts = np.array([max(1, side[name].count) for side in sides], float)
            # The steady steps are cut from a longer run, so a count may be one off either way.
            if ((counts - 1) / lengths).max() < _SAME_RATE * ((counts + 1) / lengths).min():
                factors = counts.sum() / sum(lengths) * np.array(lengths) / counts
                for side, factor in zip(sides, factors.tolist(), strict=True):
                    side[name] = _scaled(side[name], factor)
    return sides


def _scaled(phase: PhaseTime, factor: float) -> PhaseTime:
    seconds, error = phase.seconds_per_step * factor, phase.error * factor
    return replace(phase, seconds_per_step=seconds, error=error)


def _by_entry(
    old: Sequence[StackTime], new: Sequence[StackTime], timed: set[str]
) -> list[dict[Entry, list[StackTime]]]:
    runs = [[each for each in stacks if each.phase in timed] for stacks in (old, new)]
    names = _common_names([place for each in run for place in each.where] for run in runs)
    paths = [[[names[p.function, p.file] for p in each.where] for each in run] for run in runs]
    callers: defaultdict[str, set[str]] = defaultdict(set)
    for path in (path for run in paths for path in run):
        for callee, caller in itertools.pairwise(path):
            callers[callee].add(caller)

    def entry_of(stack: StackTime, path: list[str]) -> Entry:
        is_helper = len(path) > 1 and len(callers[path[0]]) > 1
        function, helper = (path[1], path[0]) if is_helper else ("".join(path[:1]), "")
        return Entry(stack.phase, function, helper, stack.is_waiting)

    entered = [
        [(entry_of(stack, path), stack) for stack, path in zip(run, own, strict=True)]
        for run, own in zip(runs, paths, strict=True)
    ]
    weights: defaultdict[Entry, float] = defaultdict(float)
    for entry, stack in (pair for run in entered for pair in run):
        weights[entry] += stack.seconds_per_step
    kept = set(sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_ENTRIES])
    held: list[dict[Entry, list[StackTime]]] = [{}, {}]
    for side, run in zip(held, entered, strict=True):
        for entry, stack in run:
            side.setdefault(entry if entry in kept else Entry(entry.phase), []).append(stack)
    for phase in timed - {entry.phase for entry in weights}:
        held[0][Entry(phase)] = []
    return held


def _common_names(runs: Iterable[list[Place]]) -> dict[tuple[str, str], str]:
    """Names each function with no more of its file's path than tells it from its namesakes.

    So it stays the same function when its lines move, its file is renamed, or the checkout is in
    another folder.
    """
    files: defaultdict[str, list[set[str]]] = defaultdict(lambda: [set(), set()])
    for side, places in enumerate(runs):
        for place in places:
            files[place.function][side].add(place.file)
    names: dict[tuple[str, str], str] = {}
    for function, sides in files.items():
        parts = {file: PurePath(file).parts[::-1] for side in sides for file in side}
        depths = range(max(map(len, parts.values())) + 1)
        telling = (
            depth
            for depth in depths
            if all(len({parts[file][:depth] for file in side}) == len(side) for side in sides)
        )
        depth = next(telling, depths[-1])
        names |= {(function, file): "/".join((function, *parts[file][:depth])) for file in parts}
    return names
