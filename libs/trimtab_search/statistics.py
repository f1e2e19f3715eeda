"""The statistics of repeated runs: how sure a mean is, and whether two sets of runs differ.

Everything rests on Student's t. `compare` judges benchmarks, and the intervals a search's winner.
"""

import math
import re
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from trimtab_core.errors import InvalidInputError

CONFIDENCE = 0.95
# The chance that a whole table of unchanged results shows any difference. It is well under 5%
# because real timings are only roughly normal.
FALSE_ALARM_RATE = 0.02
MOST_RUNS = 10_000
# The chance that the number of runs that we advise is enough, if the means and spreads are true.
_POWER = 0.8
_LARGEST = 1e150
# Means that differ by less than this share differ by rounding alone.
_ROUNDING = 1e-12

Sample = Sequence[float]
Interval = tuple[float, float]


class Verdict(StrEnum):
    """Faster means better, whichever way the benchmark counts."""

    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "no clear difference"


@dataclass(frozen=True)
class Summary:
    count: int
    mean: float
    # None for one run, which says nothing of its spread.
    deviation: float | None

    @property
    def error(self) -> float:
        """The standard error of the mean. One run is taken to be exact."""
        return (self.deviation or 0) / math.sqrt(self.count)

    @property
    def interval(self) -> Interval | None:
        """The 95% interval of the mean, or None for one run."""
        if self.deviation is None:
            return None
        return _around(self.mean, _margin(self.error, self.count - 1))


@dataclass(frozen=True)
class Comparison:
    baseline: Summary
    candidate: Summary
    verdict: Verdict
    # The candidate's mean less the baseline's, in the result's own unit.
    difference: float
    # Of the difference, widened for the number of comparisons. It excludes zero exactly when the
    # verdict is clear. None if each side ran once.
    interval: Interval | None
    # The difference as a share of the size of the baseline's mean. None if that is zero.
    change: float | None
    minimize: bool
    # This comparison's part of the false alarm rate.
    rate: float

    def is_regression(self, threshold: float) -> bool:
        """Clearly slower, and by at least this share. From a mean of zero, any share is passed."""
        if self.verdict is not Verdict.SLOWER:
            return False
        return self.change is None or abs(self.change) >= threshold - _ROUNDING

    def rules_out(self, threshold: float) -> bool:
        """Whether even the worse end of the interval is slower by less than this share."""
        if self.interval is None or self.is_regression(threshold):
            return False
        worst = self.interval[1] if self.minimize else -self.interval[0]
        return worst <= (threshold + 2 * _ROUNDING) * abs(self.baseline.mean)

    def runs_to_decide(self, threshold: float, *, on_both_sides: bool) -> int:
        """The candidate's runs that should show a regression or rule it out; `MOST_RUNS` at most.

        The means and the spreads are taken to stay as they are.
        """
        deviations = [
            s.deviation for s in (self.baseline, self.candidate) if s.deviation is not None
        ]
        if not deviations:
            return 2
        worsening = self.difference if self.minimize else -self.difference
        allowed = threshold * abs(self.baseline.mean)
        distance = allowed - worsening if worsening < allowed else worsening

        def is_enough(runs: int) -> bool:
            count = max(runs if on_both_sides else 1, self.baseline.count)
            baseline = replace(
                self.baseline, count=count, deviation=deviations[0] if count > 1 else None
            )
            candidate = replace(self.candidate, count=runs, deviation=deviations[-1])
            error = math.hypot(deviations[0] / math.sqrt(count), deviations[-1] / math.sqrt(runs))
            margin = _verdict_margin(baseline, candidate, self.rate) or 0
            return margin + statistics.NormalDist().inv_cdf(_POWER) * error < distance

        # More runs on one side alone can widen Welch's interval, so a bound is found first.
        fewest = self.candidate.count + 1
        doubled = (min(fewest * 2**step, MOST_RUNS) for step in range(MOST_RUNS.bit_length()))
        most = next(filter(is_enough, doubled), MOST_RUNS)
        return bisect_left(range(most), True, min(fewest, most), key=is_enough)


def summarize(values: Sample) -> Summary:
    """The mean and the spread of results. Raises `InvalidInputError` without usable values."""
    if not values or not all(abs(value) < _LARGEST for value in values):
        raise InvalidInputError("results: a mean needs at least one, and all must be finite")
    return _summary(values)


def mean_interval(sample: Sample) -> Interval:
    summary = _summary(sample)
    return summary.interval or (summary.mean, summary.mean)


def difference_interval(first: Sample, second: Sample, confidence: float = CONFIDENCE) -> Interval:
    """Welch's interval for the first mean less the second."""
    a, b = _summary(first), _summary(second)
    return _around(a.mean - b.mean, _margin(*_welch(a, b), 1 - confidence))


def pooled_difference_interval(first: Sample, second: Sample) -> Interval:
    """The interval of the difference, for samples so small that they must share one spread."""
    a, b = _summary(first), _summary(second)
    return _around(a.mean - b.mean, _margin(*_pooled(a, b)))


def margin_of(spread: float, count: float, freedom: int, confidence: float) -> float:
    """How far a mean of `count` runs may stray, given a spread with these degrees of freedom."""
    return _margin(spread / math.sqrt(count), freedom, 1 - confidence)


def ratio_interval(first: Sample, second: Sample) -> Interval | None:
    """Fieller's interval for the first mean over the second, or None if the second could be 0.

    It leaves out 1 exactly when `difference_interval` leaves out 0.
    """
    a, b = _summary(first), _summary(second)
    _, freedom = _welch(a, b)
    margins = [_margin(each.error, freedom) for each in (a, b)]
    if margins[1] >= abs(b.mean):
        return None
    ratio, (above, below) = a.mean / b.mean, (margin / abs(b.mean) for margin in margins)
    rest = 1 - below * below
    reach = math.hypot(above * math.sqrt(rest), ratio * below)
    return (ratio - reach) / rest, (ratio + reach) / rest


def compare(pairs: Sequence[tuple[Sample, Sample]], *, minimize: bool) -> list[Comparison]:
    """Compare each (baseline, candidate) pair of repetitions, by Welch's test.

    Pass all the pairs of a table or a gate in one call: the false alarm rate is shared among them
    (Bonferroni's rule). Leave out a pair if one side has no result.
    """
    sides = [(summarize(baseline), summarize(candidate)) for baseline, candidate in pairs]
    tests = sum(baseline.count + candidate.count > 2 for baseline, candidate in sides)
    rate = FALSE_ALARM_RATE / max(1, tests)
    return [_compare(baseline, candidate, rate, minimize) for baseline, candidate in sides]


def parse_threshold(text: str, field: str = "--fail-on-regression") -> float:
    """`5%` as 0.05. The sign is required, as 0.5 could mean either 0.5% or 50%."""
    if match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+) ?%", text.strip()):
        return float(match[1]) / 100
    raise InvalidInputError(f"{field}: {text!r} is not a percentage; write one such as 5%")


def _compare(baseline: Summary, candidate: Summary, rate: float, minimize: bool) -> Comparison:
    difference = candidate.mean - baseline.mean
    change = difference / abs(baseline.mean) if baseline.mean else math.inf
    verdict, interval = Verdict.UNCLEAR, None
    if (margin := _verdict_margin(baseline, candidate, rate)) is not None:
        margin = max(margin, _ROUNDING * abs(baseline.mean))
        interval = _around(difference, margin)
        if abs(difference) > margin:
            verdict = Verdict.FASTER if (difference < 0) == minimize else Verdict.SLOWER
    share = None if math.isinf(change) else change
    return Comparison(baseline, candidate, verdict, difference, interval, share, minimize, rate)


def _verdict_margin(a: Summary, b: Summary, rate: float) -> float | None:
    """None if each side ran once. A lone run is taken to be as noisy as the other side's."""
    if a.count == b.count == 1:
        return None
    return _margin(*(_pooled(a, b) if 1 in (a.count, b.count) else _welch(a, b)), rate)


def _summary(values: Sample) -> Summary:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Summary(len(values), float(statistics.mean(values)), deviation)


def _welch(a: Summary, b: Summary) -> tuple[float, float]:
    """The standard error of a difference of means, and its degrees of freedom."""
    error = math.hypot(a.error, b.error)
    parts = [(each.error / error) ** 4 / (each.count - 1) for each in (a, b) if each.error]
    return error, 1 / (sum(parts) or 1)


def _pooled(a: Summary, b: Summary) -> tuple[float, float]:
    """As `_welch`, for samples that are taken to have the same spread."""
    freedom = a.count + b.count - 2
    spread = math.hypot(*((each.deviation or 0) * math.sqrt(each.count - 1) for each in (a, b)))
    return spread * math.sqrt((1 / a.count + 1 / b.count) / (freedom or 1)), freedom


def _around(middle: float, margin: float) -> Interval:
    return middle - margin, middle + margin


def _margin(error: float, freedom: float, rate: float = 1 - CONFIDENCE) -> float:
    """How far an estimate with this error strays, in either direction, at this rate."""
    if not error:
        return 0.0
    # SciPy is slow to import, and neither a command nor a service needs it in order to start.
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, rate / 2)) * error
