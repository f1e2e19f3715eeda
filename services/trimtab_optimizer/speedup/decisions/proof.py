"""What pairs of fresh runs prove. The runs that chose the winner have no say, since it was chosen
for their luck too. Each pair is one run of the baseline and one of the winner, back to back.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trimtab_optimizer.speedup.decisions.runs import Run
from trimtab_search.statistics import CONFIDENCE, Interval, difference_interval

# The whole interval must lie above this. A smaller gain is lost in the noise of whole runs.
LEAST_SPEEDUP = 1.03
FEWEST_PAIRS = 2
_MOST_PAIRS = 12
# Each look at the runs is a chance of a false claim, so the proof ends early only at this level.
_BEYOND_DOUBT = 0.99
# It is given up once a gain that is worth the runs is this unlikely.
_WORTHWHILE, _UNLIKELY = 1.1, 0.7


@dataclass(frozen=True)
class Proof:
    baseline: Sequence[Run] = ()
    winner: Sequence[Run] = ()

    @property
    def pairs(self) -> int:
        return len(self.winner)

    @property
    def speedup(self) -> float:
        return math.exp(statistics.fmean(self._gains))

    @property
    def holds(self) -> bool:
        return self.pairs >= FEWEST_PAIRS and self.interval()[0] > LEAST_SPEEDUP

    @property
    def is_settled(self) -> bool:
        """Whether further pairs would be wasted."""
        if self.pairs < FEWEST_PAIRS:
            return False
        if self.pairs >= _MOST_PAIRS or self.interval(_UNLIKELY)[1] < _WORTHWHILE * 0.95:
            return True
        if self.pairs == FEWEST_PAIRS:
            return False
        is_futile = self.speedup < LEAST_SPEEDUP or (
            self.interval(_UNLIKELY)[1] < _WORTHWHILE and not self.holds
        )
        return is_futile or self.interval(_BEYOND_DOUBT)[0] > LEAST_SPEEDUP

    def interval(self, confidence: float = CONFIDENCE) -> Interval:
        """Student's interval over the pairs, which holds whatever drift they share."""
        low, high = difference_interval(self._gains, [0.0], confidence)
        return math.exp(low), math.exp(min(high, 100))

    def with_pair(self, baseline: Run, winner: Run) -> "Proof":
        return Proof([*self.baseline, baseline], [*self.winner, winner])

    @property
    def _gains(self) -> list[float]:
        pairs = zip(self.winner, self.baseline, strict=True)
        return [math.log(winner.throughput / baseline.throughput) for winner, baseline in pairs]
