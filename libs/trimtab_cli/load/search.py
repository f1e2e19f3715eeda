"""Which rate to try next, in the search for the highest one within a limit."""

import math
from collections import Counter

_RESOLUTION = 1.04
_GROWTH = 2.0
_FIRST_STRIDE = 1.1
_SHARE_OF_CAPACITY = 0.92
# A pass ends the doubt about a rate. A failure may be a passing stall, so it takes two.
_FAILURES_TO_BE_SURE = 2


class RateSearch:
    """Doubles the rate in short probes until one fails, then closes in with full steps.

    Only a full step counts for or against a rate. Before the search ends, the failure just above
    the best rate is repeated, and if that passes the search climbs on.
    """

    def __init__(self, start: float, lowest: float, highest: float) -> None:
        self._lowest, self._highest = min(lowest, highest), highest
        self._probe = self._clamp(start)
        self._failures: Counter[float] = Counter()
        self._guess = 0.0
        self._stride = _GROWTH
        self.probing = True
        self.best = 0.0

    @property
    def ceiling(self) -> float:
        """The lowest rate above the best that has failed."""
        return min((rate for rate in self._failures if rate > self.best), default=math.inf)

    def next_rate(self) -> float | None:
        """The rate to try next, or None when the search is over."""
        if not self.best and not self._failures:
            return self._probe
        if self.best >= self._highest:
            return None
        ceiling = self.ceiling
        if ceiling <= max(self.best * _RESOLUTION, self._lowest):
            return ceiling if self._failures[ceiling] < _FAILURES_TO_BE_SURE else None
        if self.best:
            return self._clamp(min(math.sqrt(self.best * ceiling), self.best * self._stride))
        # Nothing has passed yet: step down, further with each failure.
        return self._clamp(min(self._guess, ceiling / _FIRST_STRIDE ** len(self._failures) ** 2))

    def record(self, rate: float, *, passed: bool, throughput: float) -> None:
        if self.probing:
            self.probing = passed and rate < self._highest
            if self.probing:
                self._probe = self._clamp(rate * _GROWTH)
        elif passed:
            if self.best:
                self._stride = min(self._stride**2, _GROWTH)
            self.best = max(self.best, rate)
        else:
            self._failures[rate] += 1
            self._stride = _FIRST_STRIDE
            # What an overloaded server gets done is about its capacity, unless it collapses.
            self._guess = max(throughput * _SHARE_OF_CAPACITY, rate / _GROWTH**2)

    def _clamp(self, rate: float) -> float:
        return min(max(rate, self._lowest), self._highest)
