"""Which load to try next, in the search for the highest one within the limits."""

import math
from collections import Counter
from dataclasses import dataclass, field

_RESOLUTION = 1.1
# A doubling of the load that adds less throughput than this has found the server full.
_WORTHWHILE_GAIN = 1.05
# A pass ends the doubt about a load. A failure may be a passing stall, so it takes two.
_FAILURES_TO_BE_SURE = 2


@dataclass
class LoadSearch:
    """Doubles the load until it fails, and then bisects."""

    start: float
    lowest: float
    highest: float
    is_whole: bool
    # Without a limit that counts the time in a server's queue, no number of streams would fail.
    stops_when_full: bool = False
    _throughputs: dict[float, float] = field(default_factory=dict)
    _failures: Counter[float] = field(default_factory=Counter)

    def record(self, load: float, *, passed: bool, throughput: float) -> None:
        if passed:
            self._throughputs[load] = throughput
        else:
            self._failures[load] += 1

    @property
    def is_full(self) -> bool:
        """Whether the last two doublings gained next to nothing."""
        rates = [rate for _, rate in sorted(self._throughputs.items())]
        is_flat = len(rates) > 2 and max(rates[-2:]) < _WORTHWHILE_GAIN * max(rates[:-2])
        return self.stops_when_full and not self._failures and is_flat

    @property
    def best(self) -> float:
        """The highest load that passed or, of a full server, the lowest that fills it."""
        if not self.is_full:
            return max(self._throughputs, default=0)
        enough = max(self._throughputs.values()) / _WORTHWHILE_GAIN
        return min(load for load, rate in self._throughputs.items() if rate >= enough)

    @property
    def ceiling(self) -> float:
        """The lowest load above the best that has failed."""
        return min((load for load in self._failures if load > self.best), default=math.inf)

    def next_load(self) -> float | None:
        """The load to try next, or None when the search is over."""
        best, ceiling = self.best, self.ceiling
        if self.is_full or best >= self.highest:
            return None
        if math.isinf(ceiling):
            return min(2 * best or self.start, self.highest)
        middle = math.sqrt(best * ceiling) or max(ceiling / 2, self.lowest)
        middle = round(middle) if self.is_whole else middle
        if best < middle < ceiling and ceiling > best * _RESOLUTION:
            return middle
        return ceiling if self._failures[ceiling] < _FAILURES_TO_BE_SURE else None
