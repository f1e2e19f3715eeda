"""Shares the time out among the runs, and holds some back for the proof."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab_optimizer.speedup.decisions.proof import FEWEST_PAIRS
from trimtab_optimizer.speedup.decisions.runs import Changes, Run

# With no limit from the user, all is over within five minutes if the fewest runs fit in them.
# A job that is slower than that gets the time for the usual runs.
_USUAL_SECONDS, _FEWEST_RUNS, _USUAL_RUNS = 285, 8, 12
# The first run is measured for this share of the time, within these bounds.
_WINDOW_SHARE, _WINDOW_SECONDS = 1 / 60, (1.0, 30.0)
# The proof gets this share of the time, as long as that is no more than these pairs.
_PROOF_SHARE, _PROOF_PAIRS = 0.45, 5
# For the steps between two runs, and for the result to reach the user.
_OVERHEAD_SECONDS = 0.3
_CLOSING_SECONDS, _CLOSING_SHARE = 2.0, 0.025
_MARGIN = 1.15
# A run that takes this many times as long as it should, and these seconds more, has hung.
_HUNG_TIMES, _HUNG_SECONDS = 3, 10


@dataclass(frozen=True)
class Budget:
    # 0 if the user gave none.
    timeout_seconds: float
    # The search's own list, which grows.
    runs: Sequence[Run]

    @property
    def total(self) -> float:
        first = self.runs[0].seconds if self.runs else 0
        is_slow = _FEWEST_RUNS * first > _USUAL_SECONDS
        return self.timeout_seconds or (_USUAL_RUNS * first if is_slow else _USUAL_SECONDS)

    @property
    def left(self) -> float:
        return self._last_moment - (self.runs[-1].ended_at if self.runs else 0)

    @property
    def window(self) -> float:
        """For how many seconds the first run is measured."""
        shortest, longest = _WINDOW_SECONDS
        return min(max(shortest, _WINDOW_SHARE * (self.timeout_seconds or 300)), longest)

    @property
    def least_total(self) -> float:
        """The time in which a few settings could be tried and one be proved."""
        return _USUAL_RUNS * self.seconds_for({}) * _MARGIN

    @property
    def _last_moment(self) -> float:
        return self.total - max(_CLOSING_SECONDS, _CLOSING_SHARE * self.total)

    def is_spent_at(self, run: Run) -> bool:
        return run.ended_at >= self._last_moment

    def at_most(self, seconds: float) -> float:
        """A run's time limit. It is never 0, which would mean none."""
        return max(min(seconds, self.left), 0.01)

    def seconds_for(self, changes: Changes) -> float:
        """A configuration that has not run yet is expected to take as long as the baseline."""
        own = [run.seconds for run in self.runs if run.changes == changes and not run.failure]
        return (own[-1] if own else self.runs[0].seconds) + _OVERHEAD_SECONDS

    def left_for_search(self, best: Changes) -> float:
        pair = (self.seconds_for({}) + self.seconds_for(best)) * _MARGIN
        for_proof = min(max(FEWEST_PAIRS * pair, _PROOF_SHARE * self.total), _PROOF_PAIRS * pair)
        return self.left - for_proof

    def allows_pair(self, winner: Changes) -> bool:
        return self.left > self.seconds_for({}) + self.seconds_for(winner)

    def hung_after(self, changes: Changes, steps: int) -> float:
        """The seconds after which a run of so many steps is killed."""
        first = self.runs[0]
        slowest = max(self.seconds_for(changes), first.seconds * min(steps / first.steps, 2))
        return _HUNG_TIMES * slowest + _HUNG_SECONDS
