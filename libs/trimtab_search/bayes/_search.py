"""One step of the search: results in, the next point out."""

from collections.abc import Sequence

import numpy as np
from optuna import Study

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._candidates import Candidates, Taken
from trimtab_search.bayes._history import History
from trimtab_search.bayes._results import Results
from trimtab_search.bayes._space import Space
from trimtab_search.bayes._surrogate import Kernels, Surrogate, fit_kernels

_SCATTERED_TRIALS = 3
_CANDIDATES_PER_AXIS = 25
_MOST_CANDIDATES = 175


class Search:
    """Answers depend only on the arguments, never on earlier calls. Not thread-safe."""

    def __init__(self, space: Space, history: Sequence[Study]) -> None:
        self._space = space
        self._history = History(history, space)
        self._batch = min(_CANDIDATES_PER_AXIS * len(space.axes), _MOST_CANDIDATES)
        if self._history and not space.is_listed:
            # Each candidate then costs a prediction from every earlier study.
            self._batch //= 2
        self._fitted: tuple[tuple[bytes, ...], Kernels] | None = None

    def propose(
        self, results: Results, pending: Floats, fixed: Floats, rng: np.random.Generator
    ) -> Floats:
        """The next point. `fixed` is a point with NaN for each parameter that is free."""
        candidates = Candidates(self._space, Taken(results, pending), fixed, self._batch, rng)
        if not self._history and len(results) < _SCATTERED_TRIALS:
            return candidates.scattered(np.vstack([results.points, pending]))
        # Each trial aims at another part of the Pareto front.
        objectives = results.gains.shape[1]
        preference = rng.dirichlet(np.ones(objectives)) if objectives > 1 else None
        surrogate = self._surrogate(results, pending, preference)
        return candidates.best(surrogate.promise, [surrogate.leaders, self._history.leaders])

    def history_weights(self, results: Results) -> dict[str, float]:
        weights = dict.fromkeys(self._history.names, 0.0)
        if weights:
            surrogate = self._surrogate(results, results.points[:0], None)
            for name, weight in zip(self._history.names, surrogate.history_weights(), strict=True):
                weights[name] += float(weight)
        return weights

    def _surrogate(self, results: Results, pending: Floats, preference: Floats | None) -> Surrogate:
        basis = results[: _last_refit(len(results))]
        key = (basis.points.tobytes(), basis.gains.tobytes(), basis.constraints.tobytes())
        if self._fitted is None or self._fitted[0] != key:
            self._fitted = key, fit_kernels(self._space, self._history, basis)
        return Surrogate(self._space, self._history, self._fitted[1], results, pending, preference)


def _last_refit(count: int) -> int:
    """How many of the first `count` results the kernels are fitted to.

    Fitting is the costly part, so it is repeated only when a study has grown by about a sixth. The
    schedule is fixed, so that a new sampler arrives at the same kernels as one that saw it grow.
    """
    refit = 0
    while (following := refit + 1 + refit // 6) <= count:
        refit = following
    return refit
