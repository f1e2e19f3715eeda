"""The models of the present study, and how promising they find a point.

The score is modelled only where it was measured. A failure therefore does not drag down its
neighbours, and the best configuration is often one of them. Whether a trial is usable has a model
of its own, and so has the margin to each limit.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import Inputs, Kernel, Posterior
from trimtab_search.bayes._history import History
from trimtab_search.bayes._models import guide_weights, inputs_for, margin_kernel, score_kernel
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._results import Results
from trimtab_search.bayes._scales import margins, smooth_scores
from trimtab_search.bayes._space import Space

_MOST_MODELLED_TRIALS = 200
_MOST_MODELLED_PENDING = 100
_LEADERS = 4
_UNEXPLAINED_VARIANCE = 0.3
# A failure teaches the score model nothing, so the expected improvement stays high where trials
# fail. Counting the chance of a usable result only once would keep drawing the search there.
_CAUTION = 2


class Kernels(NamedTuple):
    score: Kernel
    outcome: Kernel
    limits: list[Kernel]


class _Evidence:
    """What each model is trained on."""

    def __init__(
        self, space: Space, history: History, results: Results, preference: Floats | None
    ) -> None:
        self.results = results = results[results.representatives(_MOST_MODELLED_TRIALS, preference)]
        for_scores, self.for_outcomes = _inputs(space, history, results.points, remember=True)
        self.for_scores = for_scores.take(results.measured)
        self.scores = results.scores(smooth_scores, preference)[results.measured]
        if history and len(self.scores):
            # A warm search tries only good points. Stretched to unit variance, their small
            # differences would seem to contradict the guides.
            self.scores *= math.sqrt(self.for_scores.prior_mean.var() + _UNEXPLAINED_VARIANCE)
        self.limits = []
        for column in results.constraints.T:
            known = np.isfinite(column)
            self.limits.append((self.for_outcomes.take(known), margins(column[known])))

    def outcomes(self, kernel: Kernel) -> tuple[Inputs, Floats, Floats]:
        return self.for_outcomes, *as_observations(kernel, self.for_outcomes, self.results.usable)


def fit_kernels(space: Space, history: History, results: Results) -> Kernels:
    evidence = _Evidence(space, history, results, None)
    score = score_kernel(space.axis_of_column, len(history))
    margin = margin_kernel(space.axis_of_column, len(history))
    return Kernels(
        score.fitted(evidence.for_scores, evidence.scores),
        margin if results.usable.all() else margin.fitted(*evidence.outcomes(margin)),
        [margin.fitted(*limit) for limit in evidence.limits],
    )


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
        evidence = _Evidence(space, history, results, preference)
        results, scores = evidence.results, evidence.scores
        usable_scores = scores[results.usable[results.measured]]
        self.leaders = results.points[results.usable][np.argsort(-usable_scores)[:_LEADERS]]
        self._to_beat = usable_scores.max(initial=scores.min(initial=0.0))

        self._score = Posterior(kernels.score, evidence.for_scores, scores)
        if len(pending):
            # Supposing that running trials disappoint sends the next one elsewhere.
            running, _ = _inputs(space, history, pending[-_MOST_MODELLED_PENDING:])
            mean, deviation = self._score.predict(running)
            supposed = np.concatenate([scores, np.minimum(mean - deviation, self._to_beat)])
            self._score = Posterior(
                kernels.score, evidence.for_scores.followed_by(running), supposed
            )

        self._margins = [
            (Posterior(kernel, *limit), 1)
            for kernel, limit in zip(kernels.limits, evidence.limits, strict=True)
        ]
        if history.knows_unusable_points or not results.usable.all():
            outcome = Posterior(kernels.outcome, *evidence.outcomes(kernels.outcome))
            self._margins.append((outcome, 1 if self._margins else _CAUTION))

    def promise(self, points: Floats) -> Floats:
        """The logarithm of the expected improvement, discounted by the risk of getting none."""
        for_scores, for_outcomes = _inputs(self._space, self._history, points)
        mean, deviation = self._score.predict(for_scores)
        promise: Floats = np.log(deviation) + _log_improvement((mean - self._to_beat) / deviation)
        for margin, weight in self._margins:
            mean, deviation = margin.predict(for_outcomes)
            promise += weight * log_ndtr(mean / np.sqrt(deviation**2 + margin.kernel.noise))
        return promise

    def history_weights(self) -> Floats:
        return guide_weights(self._score.feature_coefficients(), len(self._history))


def _inputs(
    space: Space, history: History, points: Floats, *, remember: bool = False
) -> tuple[Inputs, Inputs]:
    """For the score model, and for the models of margins."""
    coordinates, guides = space.embed(points), history.guides(points, remember=remember)
    for_scores = inputs_for(coordinates, guides.scores)
    return for_scores, inputs_for(coordinates, guides.outcomes) if history else for_scores


def _log_improvement(leads: Floats) -> Floats:
    """log E[max(Z + lead, 0)] for a standard normal Z, accurate far into the lower tail."""
    bounded = leads.clip(-1e4, 10)
    ratio = 1 + bounded * math.sqrt(math.pi / 2) * erfcx(-bounded / math.sqrt(2))
    near = np.log(ratio) - bounded**2 / 2 - math.log(2 * math.pi) / 2
    return np.where(leads > 10, np.log(np.maximum(leads, 10)), near)
