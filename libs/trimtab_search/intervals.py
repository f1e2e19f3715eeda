"""Confidence intervals by Student's t. A single value is taken to be exact."""

import math
import statistics
from collections.abc import Sequence

LEVEL = 0.95

Sample = Sequence[float]
Interval = tuple[float, float]


def of_mean(sample: Sample) -> Interval:
    return _around(statistics.mean(sample), _error(sample), len(sample) - 1, LEVEL)


def of_difference(first: Sample, second: Sample, level: float = LEVEL) -> Interval:
    """Welch's interval for the first mean less the second."""
    difference = statistics.mean(first) - statistics.mean(second)
    error = math.hypot(_error(first), _error(second))
    return _around(difference, error, _welch_freedom(first, second), level)


def of_pooled_difference(first: Sample, second: Sample) -> Interval:
    """The same for samples too small for a spread of their own, which are taken to share one."""
    freedom = len(first) + len(second) - 2
    squares = (_error(each) * math.sqrt(len(each) * (len(each) - 1)) for each in (first, second))
    error = math.hypot(*squares) * math.sqrt((1 / len(first) + 1 / len(second)) / (freedom or 1))
    return _around(statistics.mean(first) - statistics.mean(second), error, freedom, LEVEL)


def of_ratio(first: Sample, second: Sample) -> Interval | None:
    """Fieller's interval for the first mean over the second, or None if that could be 0.

    It leaves out 1 exactly when `of_difference` leaves out 0.
    """
    divisor, freedom = statistics.mean(second), _welch_freedom(first, second)
    margins = [_margin(_error(each), freedom, LEVEL) for each in (first, second)]
    if margins[1] >= abs(divisor):
        return None
    ratio, (above, below) = statistics.mean(first) / divisor, (m / abs(divisor) for m in margins)
    rest = 1 - below * below
    reach = math.hypot(above * math.sqrt(rest), ratio * below)
    return (ratio - reach) / rest, (ratio + reach) / rest


def _error(sample: Sample) -> float:
    return statistics.stdev(sample) / math.sqrt(len(sample)) if len(sample) > 1 else 0


def _welch_freedom(first: Sample, second: Sample) -> float:
    whole = math.hypot(_error(first), _error(second))
    parts = [(_error(x) / whole) ** 4 / (len(x) - 1) for x in (first, second) if _error(x)]
    return 1 / (sum(parts) or 1)


def _around(middle: float, error: float, freedom: float, level: float) -> Interval:
    margin = _margin(error, freedom, level)
    return middle - margin, middle + margin


def _margin(error: float, freedom: float, level: float) -> float:
    if not error:
        return 0
    # SciPy is slow to import, and a service that has run no search needs none of it.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + level) / 2)) * error
