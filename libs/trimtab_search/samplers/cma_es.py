"""CMA-ES over the positions of values, replayed from the finished trials.

Optuna's sampler keeps the strategy's state in its own trials' attributes. Neither a request nor a
stored trial has those, so through Optuna a new sampler would begin again at the first generation.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from cmaes import CMA

from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.samplers import Progress, Sampler
from trimtab_search.space import Space
from trimtab_search.threads import single_threaded

# As Optuna starts. Wider first steps do worse within a few dozen trials where many fail.
_FIRST_SIGMA = 1 / 6
# A replay covers between one and two times this many generations. Its start moves in whole
# strides, so that most calls only add to what the last one replayed.
_STRIDE = 100


class CmaEs(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # A parameter with one value would only make generations larger and shrink the steps.
        varying = {name: each for name, each in self.space.dimensions.items() if each.size > 1}
        self._varying = Space.of(varying) if varying else self.space
        self._centre = [0.5] * len(self._varying.dimensions)
        self._strategy = _start(self._centre)
        self._replayed: list[Observation] = []

    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        self._replay(progress.trials)
        self._strategy.reseed_rng(progress.rng.getrandbits(31))
        fixed = self.space.at(0.5 for _ in self.space.dimensions)
        while True:
            with single_threaded():
                positions = self._strategy.ask().tolist()
            yield fixed | self._varying.at(positions)

    def _replay(self, trials: Sequence[Observation]) -> None:
        finished = [t for t in trials if t.outcome not in (Outcome.PENDING, Outcome.IGNORED)]
        size = self._strategy.population_size
        generations = len(finished) // size
        first = max(generations // _STRIDE - 1, 0) * _STRIDE
        members = finished[first * size : generations * size]
        if members[: len(self._replayed)] != self._replayed:
            self._strategy, self._replayed = _start(self._centre), []
        for start in range(len(self._replayed), len(members), size):
            # Only the order matters to CMA-ES, and a failure has no number.
            ranked = sorted(members[start : start + size], key=self.problem.loss)
            if math.isfinite(self.problem.loss(ranked[0])):
                self._tell([self._varying.positions(trial.values) for trial in ranked])
        self._replayed = members

    def _tell(self, ranked: Sequence[Sequence[float]]) -> None:
        """Starts again at the best member once converged, or upset by points it never drew."""
        try:
            with single_threaded(), np.errstate(over="raise", invalid="raise", divide="raise"):
                self._strategy.tell([(np.array(x), float(rank)) for rank, x in enumerate(ranked)])
                spent = self._strategy.should_stop()
        except (ArithmeticError, np.linalg.LinAlgError):
            spent = True
        if spent:
            self._strategy = _start(ranked[0])


def _start(mean: Sequence[float]) -> CMA:
    bounds = np.tile([0.0, 1.0], (len(mean), 1))
    return CMA(np.array(mean), _FIRST_SIGMA, bounds, n_max_resampling=10)
