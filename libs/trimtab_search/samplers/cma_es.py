"""CMA-ES over positions, replayed from the finished trials.

Optuna's sampler keeps the strategy's state in its own trials' attributes. A request cannot carry
those, so through Optuna every call would begin again at the first generation.
"""

import numpy as np
from cmaes import CMA

from trimtab_optimizer.compat.suggestion.problem import Point, Problem, State
from trimtab_search.threads import single_threaded

_FIRST_SIGMA = 0.25
_REPLAYED_GENERATIONS = 200


class Evolution:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._space = problem.space
        self._seed = seed
        self._strategy = self._start(np.full(len(self._space.names), 0.5))
        finished = [t for t in problem.trials if t.state in (State.MEASURED, State.FAILED)]
        size = self._strategy.population_size
        for start in range(0, len(finished) - size + 1, size)[-_REPLAYED_GENERATIONS:]:
            generation = sorted(finished[start : start + size], key=lambda trial: trial.loss)
            if generation[0].state is State.FAILED:
                continue
            # Only the order matters to CMA-ES, and a failure has no number.
            ranked = [np.array(self._space.positions(trial.point)) for trial in generation]
            self._tell(ranked)

    def propose(self) -> Point:
        with single_threaded():
            return self._space.at(self._strategy.ask().tolist())

    def reserve(self, point: Point) -> None:
        """A generation's members are drawn independently."""

    def _start(self, mean: np.ndarray) -> CMA:
        bounds = np.tile([0.0, 1.0], (len(mean), 1))
        return CMA(mean, _FIRST_SIGMA, bounds, n_max_resampling=10, seed=self._seed)

    def _tell(self, ranked: list[np.ndarray]) -> None:
        """Starts again at the best member once converged, or upset by points it never drew."""
        try:
            with single_threaded(), np.errstate(over="raise", invalid="raise", divide="raise"):
                self._strategy.tell([(member, float(i)) for i, member in enumerate(ranked)])
                spent = self._strategy.should_stop()
        except (ArithmeticError, np.linalg.LinAlgError):
            spent = True
        if spent:
            self._strategy = self._start(ranked[0])
