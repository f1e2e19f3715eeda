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
# A gain that is beyond doubt gets up to this many pairs while its interval is this wide.
_PAIRS_FOR_PRECISION, _WIDE = 5, 1.3
# The proof is given up once the interval at this level lies below a gain that is worth the runs.
# After only the fewest pairs, it must lie lower.
_UNLIKELY, _WORTHWHILE, _HOPELESS = 0.7, 1.1, 1.05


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
        likely_at_most = self.interval(_UNLIKELY)[1]
        if self.pairs >= _MOST_PAIRS or likely_at_most < _HOPELESS:
            return True
        if self.pairs == FEWEST_PAIRS:
            return False
        if self.interval(_BEYOND_DOUBT)[0] > LEAST_SPEEDUP:
            return self.pairs >= _PAIRS_FOR_PRECISION or self.interval()[1] < _WIDE * self.speedup
        return self.speedup < LEAST_SPEEDUP or (likely_at_most < _WORTHWHILE and not self.holds)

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
