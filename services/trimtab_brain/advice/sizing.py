"""The sizing rule: past peaks in, the next run's memory out. `benchmarks.sizing` replays it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from trimtab_core.units import format_bytes

MIB = 2**20
REMEMBERED_RUNS = 200

_FLOOR = 256 * MIB
# Whatever was reported, the answer must fit 64 bits.
_MOST = 2**62
_BASE_MARGIN = 0.1
# Both are divided by the number of finished runs. The fixed part is for small jobs, whose peaks
# jump by a library's or a buffer's size rather than by a share of their own.
_THIN_MARGIN = 0.2
_THIN_HEADROOM = 256 * MIB
# This multiplies the interquartile range of the recent peaks, as a share of the upper quartile.
_SPREAD_MARGIN = 0.25
_THIN_RUNS = 5
_RECENT_RUNS = 20
_OOM_FACTOR = 2.0
# A spike is a peak this many times the median of the runs on either side of it.
_SPIKE_FACTOR = 1.25
_SPIKE_NEIGHBOURS = 5
_TREND_ROUNDS = 6
_LEAST_TREND = 1.02
_STEEPEST_TREND = 2.0

_CPU_MARGIN = 0.1
_CPU_THIN_MARGIN = 0.15
_CPU_STEPS_PER_CORE = 10


@dataclass(frozen=True)
class Fading:
    """A peak counts in full for `hold` rounds; then its excess halves every `half_life`."""

    hold: int
    half_life: int

    def apply(self, peak: float, typical: float, age: int) -> float:
        if age < self.hold or peak <= typical:
            return peak
        return typical + (peak - typical) * math.pow(0.5, (age - self.hold + 1) / self.half_life)


_ANY_PEAK = Fading(hold=10, half_life=5)
# A spike that has come twice is a habit of the job, and is remembered for longer.
_REPEATED_SPIKE = Fading(hold=50, half_life=10)


@dataclass(frozen=True)
class Peak:
    """One run's highest use. For a run killed for lack of memory, the level that it died at."""

    size: float
    start: float
    end: float
    # False if the run failed or still runs, so that it might have gone higher.
    finished: bool = True
    oom_killed: bool = False


@dataclass(frozen=True)
class Size:
    amount: float
    reasons: Sequence[str]


def size_memory(history: Sequence[Peak], *, is_guess: bool = False) -> Size:
    """Whole MiB for the next run. `history` is in the order of its runs' ends, and has a peak.

    A guess, from runs of other work, gets the widest margin however many they are.
    """
    peaks = [peak for peak in reversed(history[-REMEMBERED_RUNS:]) if peak.size > 0]
    ages = _ages(peaks)
    finished = [peak.size for peak in peaks if peak.finished]
    recent = (finished or [peak.size for peak in peaks])[:_RECENT_RUNS]
    typical = median(recent)
    expected, reasons = _expected_peak(peaks, ages, typical)

    proven = 0 if is_guess else len(finished)
    runs, spread = max(1, proven), _spread(recent)
    margin = _BASE_MARGIN + _THIN_MARGIN / runs + _SPREAD_MARGIN * spread
    amount = expected * (1 + margin) + _THIN_HEADROOM / runs
    reasons.append(_explain_margin(amount - expected, proven, spread))

    raised, died_at = max(_oom_floors(peaks, ages, typical), default=(0.0, 0.0))
    if raised > amount:
        amount = raised
        reasons[-1] = (
            f"raised because a run was killed for lack of memory at {format_bytes(died_at)}"
        )
    elif died_at:
        reasons.append(f"that covers the run killed for lack of memory at {format_bytes(died_at)}")
    if amount < _FLOOR:
        amount = _FLOOR
        reasons[-1] = f"raised to {format_bytes(_FLOOR)}, the least that is advised"
    return Size(math.ceil(min(amount, _MOST) / MIB) * MIB, reasons)


def size_cpu(busy_cores: Sequence[float]) -> Size:
    """Cores for the next run, from each run's 95th percentile, oldest first.

    Too little CPU slows a run and does not kill it, so a rare high run is not covered.
    """
    recent = sorted(busy_cores[-_RECENT_RUNS:])
    usual = max(quantile(recent, 0.9), min(busy_cores[-2:]))
    margin = _CPU_MARGIN + _CPU_THIN_MARGIN / len(recent)
    steps = max(1, math.ceil(round(usual * (1 + margin) * _CPU_STEPS_PER_CORE, 6)))
    reason = f"it stays within {usual:.2f} cores 95% of the time; {margin:.0%} is added"
    return Size(steps / _CPU_STEPS_PER_CORE, [reason])


def _ages(newest_first: Sequence[Peak]) -> list[int]:
    """For each peak, how many rounds of finished runs came after it.

    Runs that overlap are one round: a batch of a hundred says nothing about change over time.
    """
    ages, age, round_start = [], 0, -math.inf
    for peak in newest_first:
        if peak.end <= round_start:
            age, round_start = age + 1, -math.inf
        if peak.finished and round_start == -math.inf:
            round_start = peak.start
        ages.append(age)
    return ages


def _expected_peak(
    peaks: Sequence[Peak], ages: Sequence[int], typical: float
) -> tuple[float, list[str]]:
    highest = max(peak.size for peak in peaks)
    reasons = [f"the highest peak, start-up included, was {format_bytes(highest)}"]
    rounds = _round_peaks(peaks, ages)
    fading = _ANY_PEAK
    if len(rounds) == _TREND_ROUNDS and all(a * _LEAST_TREND < b for a, b in pairwise(rounds)):
        fading, typical = Fading(hold=2, half_life=1), rounds[0]
        reasons.append(f"the peak has fallen in each of the last {len(rounds) - 1} runs")
    expected = max(fading.apply(p.size, typical, age) for p, age in zip(peaks, ages, strict=True))
    spikes = sorted(
        _REPEATED_SPIKE.apply(peak.size, typical, ages[index])
        for index, peak in enumerate(peaks)
        if peak.size > expected and _is_spike(peaks, index)
    )
    if len(spikes) > 1 and spikes[-2] > expected:
        expected = spikes[-2]
        reasons.append(f"spikes to {format_bytes(expected)} keep coming back")
    elif expected < 0.99 * highest:
        reasons.append(f"that was long ago, and now counts as {format_bytes(expected)}")
    growth = _growth(rounds)
    if rounds and rounds[0] * growth > expected:
        expected = rounds[0] * growth
        reasons.append(
            f"the peak grows by {growth - 1:.0%} a run, so expect {format_bytes(expected)}"
        )
    return expected, reasons


def _round_peaks(peaks: Sequence[Peak], ages: Sequence[int]) -> list[float]:
    """The highest finished run of each of the latest rounds, newest first."""
    highest: dict[int, float] = {}
    for peak, age in zip(peaks, ages, strict=True):
        if peak.finished and age < _TREND_ROUNDS:
            highest[age] = max(highest.get(age, 0.0), peak.size)
    return list(highest.values())


def _growth(newest_first: Sequence[float]) -> float:
    """The usual ratio of one round to the one before, if most of them rose; otherwise 1."""
    ratios = sorted(new / old for new, old in pairwise(newest_first))
    if len(ratios) < 2 or ratios[len(ratios) // 4] < _LEAST_TREND:
        return 1.0
    return min(ratios[(len(ratios) - 1) // 2], _STEEPEST_TREND)


def _is_spike(peaks: Sequence[Peak], index: int) -> bool:
    """Tells a lone high run from a level that the job has since left."""
    sides = (
        peaks[max(0, index - _SPIKE_NEIGHBOURS) : index],
        peaks[index + 1 : index + 1 + _SPIKE_NEIGHBOURS],
    )
    level = max((median(peak.size for peak in side) for side in sides if side), default=math.inf)
    return peaks[index].size > _SPIKE_FACTOR * level


def _oom_floors(
    peaks: Sequence[Peak], ages: Sequence[int], typical: float
) -> list[tuple[float, float]]:
    """For each kill whose true need no later run has shown: what to give, and where it died."""
    floors, highest_since = [], 0.0
    for peak, age in zip(peaks, ages, strict=True):
        if peak.finished:
            highest_since = max(highest_since, peak.size)
        elif peak.oom_killed and highest_since < peak.size:
            floor = _ANY_PEAK.apply(peak.size * _OOM_FACTOR, typical, age)
            if floor > peak.size:
                floors.append((floor, peak.size))
    return floors


def _spread(sizes: Sequence[float]) -> float:
    ordered = sorted(sizes)
    return 1 - quantile(ordered, 0.25) / quantile(ordered, 0.75)


def quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


def _explain_margin(added: float, finished_runs: int, spread: float) -> str:
    causes = []
    if finished_runs < _THIN_RUNS:
        few = {0: "no such run has", 1: "only 1 run has"}
        causes.append(f"{few.get(finished_runs, f'only {finished_runs} runs have')} finished")
    if spread >= 0.1:
        causes.append(f"peaks vary by {spread:.0%}")
    because = f", wide because {' and '.join(causes)}" if causes else ""
    return f"the margin is {format_bytes(added)}{because}"
