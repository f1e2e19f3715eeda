"""The statistics of repeated runs: how sure a mean is, and whether two sets of runs differ."""

import math
import re
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from scipy.special import ndtri, stdtrit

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


class Verdict(StrEnum):
    """Faster means better, whichever way the benchmark counts."""

    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "no clear difference"


@dataclass(frozen=True)
class Summary:
    count: int
    mean: float
    # One run says nothing of its spread, so it has neither of these.
    deviation: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Comparison:
    baseline: Summary
    candidate: Summary
    verdict: Verdict
    # The candidate's mean less the baseline's, in the result's own unit.
    difference: float
    # Of the difference, widened for the number of comparisons. It excludes zero exactly when the
    # verdict is clear. None if each side ran once.
    interval: tuple[float, float] | None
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
            margin = _margin(baseline, candidate, self.rate) or 0
            return margin + float(ndtri(_POWER)) * error < distance

        # More runs on one side alone can widen Welch's interval, so a bound is found first.
        fewest = self.candidate.count + 1
        doubled = (min(fewest * 2**step, MOST_RUNS) for step in range(MOST_RUNS.bit_length()))
        most = next(filter(is_enough, doubled), MOST_RUNS)
        return bisect_left(range(most), True, min(fewest, most), key=is_enough)


def summarize(values: Sequence[float]) -> Summary:
    """The mean with Student's 95% interval. Raises `InvalidInputError` without usable values."""
    if not values or not all(abs(value) < _LARGEST for value in values):
        raise InvalidInputError("results: a mean needs at least one, and all must be finite")
    count, mean = len(values), float(statistics.mean(values))
    if count == 1:
        return Summary(count, mean, None, None)
    deviation = statistics.stdev(values)
    margin = _quantile(count - 1, 1 - CONFIDENCE) * deviation / math.sqrt(count)
    return Summary(count, mean, deviation, (mean - margin, mean + margin))


def compare(
    pairs: Sequence[tuple[Sequence[float], Sequence[float]]], *, minimize: bool
) -> list[Comparison]:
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
    if (margin := _margin(baseline, candidate, rate)) is not None:
        margin = max(margin, _ROUNDING * abs(baseline.mean))
        interval = (difference - margin, difference + margin)
        if abs(difference) > margin:
            verdict = Verdict.FASTER if (difference < 0) == minimize else Verdict.SLOWER
    share = None if math.isinf(change) else change
    return Comparison(baseline, candidate, verdict, difference, interval, share, minimize, rate)


def _margin(a: Summary, b: Summary, rate: float) -> float | None:
    if a.deviation is None or b.deviation is None:
        # A lone run is taken to be as noisy as those on the other side.
        repeated = b if a.deviation is None else a
        if repeated.deviation is None:
            return None
        error = repeated.deviation * math.sqrt(1 + 1 / repeated.count)
        return _quantile(repeated.count - 1, rate) * error
    error_a, error_b = a.deviation / math.sqrt(a.count), b.deviation / math.sqrt(b.count)
    if not (error := math.hypot(error_a, error_b)):
        return 0.0
    freedom = 1 / ((error_a / error) ** 4 / (a.count - 1) + (error_b / error) ** 4 / (b.count - 1))
    return _quantile(freedom, rate) * error


def _quantile(freedom: float, rate: float) -> float:
    """The size that Student's t exceeds, in either direction, at this rate."""
    return -float(stdtrit(freedom, rate / 2))
