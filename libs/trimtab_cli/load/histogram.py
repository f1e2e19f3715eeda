"""Percentiles in memory that does not grow with the length of a run."""

import math
from collections import Counter

_LOG_BUCKET_RATIO = math.log(1.002)
_SMALLEST = 1e-6


class Histogram:
    """Durations in seconds. A percentile is at most 0.2% too high, and never too low."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self.count = 0
        self.total = 0.0
        self.largest = 0.0

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SMALLEST)) / _LOG_BUCKET_RATIO)] += 1
        self.count += 1
        self.total += seconds
        self.largest = max(self.largest, seconds)

    def percentile(self, percent: float) -> float:
        """The percentile by nearest rank, or 0 if there are no values."""
        remaining = rank(percent, self.count)
        for bucket in sorted(self._counts):
            remaining -= self._counts[bucket]
            if remaining <= 0:
                return min(math.exp(bucket * _LOG_BUCKET_RATIO), self.largest)
        return 0.0


def rank(percent: float, count: int) -> int:
    """How many of `count` values lie at or below a percentile."""
    # Rounded first, or 99.9% of 1,000 would be a hair over 999.
    return math.ceil(round(percent * count / 100, 6))
