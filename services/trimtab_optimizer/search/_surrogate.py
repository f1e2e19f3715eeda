"""The models of the present study, and how promising they find a point."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from trimtab_optimizer.search._axes import Floats
from trimtab_optimizer.search._gp import Inputs, Kernel, Posterior
from trimtab_optimizer.search._history import History
from trimtab_optimizer.search._models import guide_weights, inputs_for, outcome_kernel, value_kernel
from trimtab_optimizer.search._probit import as_observations
from trimtab_optimizer.search._results import Results
from trimtab_optimizer.search._space import Space

_MOST_MODELLED_TRIALS = 200


class Kernels(NamedTuple):
    score: Kernel
    outcome: Kernel


def fit_kernels(space: Space, history: History, results: Results) -> Kernels:
    results = results[results.representatives(_MOST_MODELLED_TRIALS)]
    for_scores, for_outcomes = _inputs(space, history, results.points)
    measured = results.measured
    score = value_kernel(space.axis_of_column, len(history))
    score = score.fitted(for_scores.take(measured), results.scores()[measured])
    outcome = outcome_kernel(space.axis_of_column, len(history))
    if not results.usable.all():
        observations = as_observations(outcome, for_outcomes, results.usable)
        outcome = outcome.fitted(for_outcomes, *observations)
    return Kernels(score, outcome)


class Surrogate:
    def __init__(
        self,
        space: Space,
        history: History,
        kernels: Kernels,
        results: Results,
        pending: Floats,
        preference: Floats | None,
    ) -> None:
        self._space, self._history = space, history
        results = results[results.representatives(_MOST_MODELLED_TRIALS, preference)]
        for_scores, for_outcomes = _inputs(space, history, results.points)
        all_scores = results.scores(preference)
        inputs, scores = for_scores.take(results.measured), all_scores[results.measured]
        self._score = Posterior(kernels.score, inputs, scores)
        self._best = all_scores[results.usable].max(initial=-np.inf)
        order = np.argsort(-all_scores[results.usable])
        self.leaders = results.points[results.usable][order[:4]]
        if len(pending):
            waiting = _inputs(space, history, pending[-_MOST_MODELLED_TRIALS // 2 :])[0]
            assumed = self._score.mean(waiting) - 0.5
            self._score = Posterior(
                kernels.score, inputs.followed_by(waiting), np.concatenate([scores, assumed])
            )
        observations = as_observations(kernels.outcome, for_outcomes, results.usable)
        self._outcome = Posterior(kernels.outcome, for_outcomes, *observations)

    def promise(self, points: Floats) -> Floats:
        """The logarithm of the expected improvement, counting none for an unusable result."""
        for_scores, for_outcomes = _inputs(self._space, self._history, points)
        mean, deviation = self._score.predict(for_scores)
        best = self._best if math.isfinite(self._best) else 0.0
        promise = np.log(deviation) + _log_improvement((mean - best) / deviation)
        mean, deviation = self._outcome.predict(for_outcomes)
        return np.asarray(
            promise + log_ndtr(mean / np.sqrt(deviation**2 + self._outcome.kernel.noise))
        )

    def history_weights(self) -> Floats:
        return guide_weights(self._score.feature_coefficients(), len(self._history))


def _inputs(space: Space, history: History, points: Floats) -> tuple[Inputs, Inputs]:
    coordinates, guides = space.embed(points), history.guides(points)
    return inputs_for(coordinates, guides.scores), inputs_for(coordinates, guides.outcomes)


def _log_improvement(margins: Floats) -> Floats:
    """log E[max(Z + margin, 0)] for a standard normal Z, accurate far into the lower tail."""
    bounded = margins.clip(-1e4, 10)
    ratio = 1 + bounded * math.sqrt(math.pi / 2) * erfcx(-bounded / math.sqrt(2))
    near = np.log(ratio) - bounded**2 / 2 - math.log(2 * math.pi) / 2
    return np.where(margins > 10, np.log(np.maximum(margins, 10)), near)
