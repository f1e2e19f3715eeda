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
from trimtab_search.bayes._models import GUIDED_MARGIN, GUIDED_SCORE, MARGIN, SCORE, Model
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._results import Results
from trimtab_search.bayes._scales import margins, smooth_scores
from trimtab_search.bayes._space import Space

_MOST_MODELLED_TRIALS = 200
_MOST_MODELLED_PENDING = 100
_LEADERS = 4
_UNEXPLAINED_VARIANCE = 0.2
# A failure teaches the score model nothing, so the expected improvement stays high where trials
# fail. Counting the chance of a usable result only once would keep drawing the search there.
_CAUTION = 2.4
# The score model's doubt counts for this much at the first trial, and grows as this power of the
# number of trials, until the search is grown up.
_CURIOSITY = 0.6, 0.18
_GUIDED_CURIOSITY = 0.35, 0.38
_GROWN_UP_TRIALS = 25
# After this many trials without a failure, none is expected.
_WARY_TRIALS = 8


class Priors:
    """What is expected of the present study, from the space and the earlier studies."""

    def __init__(self, space: Space, history: History) -> None:
        self.space, self.history = space, history
        self.score = Model(GUIDED_SCORE if history else SCORE, space, len(history))
        self.margin = Model(GUIDED_MARGIN if history else MARGIN, space, len(history))

    def inputs(self, points: Floats, *, remember: bool = False) -> tuple[Inputs, Inputs]:
        """For the score model, and for the models of margins."""
        coordinates = self.space.embed(points)
        scores, outcomes = self.history.guides(points, remember=remember)
        return self.score.inputs(coordinates, scores), self.margin.inputs(coordinates, outcomes)


class Kernels(NamedTuple):
    score: Kernel
    outcome: Kernel
    limits: list[Kernel]


class _Evidence:
    """What each model is trained on."""

    def __init__(self, priors: Priors, results: Results, preference: Floats | None) -> None:
        self.results = results = results[results.representatives(_MOST_MODELLED_TRIALS, preference)]
        for_scores, self.for_outcomes = priors.inputs(results.points, remember=True)
        self.for_scores = for_scores.take(results.measured)
        self.scores = results.scores(smooth_scores, preference)[results.measured]
        if priors.history and len(self.scores):
            # A warm search tries only good points. Stretched to unit variance, their small
            # differences would seem to contradict the guides.
            expected = self.for_scores.prior_mean
            self.scores *= math.sqrt(expected.var() + _UNEXPLAINED_VARIANCE)
            self.scores += expected.mean()
        self.limits = []
        for column in results.constraints.T:
            known = np.isfinite(column)
            self.limits.append((self.for_outcomes.take(known), margins(column[known])))

    def outcomes(self, kernel: Kernel) -> tuple[Inputs, Floats, Floats]:
        inputs, usable = self.for_outcomes, self.results.usable
        covariance = kernel.between(inputs, inputs)
        return inputs, *as_observations(covariance, inputs.prior_mean, kernel.noise, usable)


def fit_kernels(priors: Priors, results: Results) -> Kernels:
    evidence = _Evidence(priors, results, None)
    score, margin = priors.score.kernel, priors.margin.kernel
    return Kernels(
        score.fitted(evidence.for_scores, evidence.scores),
        margin if results.usable.all() else margin.fitted(*evidence.outcomes(margin)),
        [margin.fitted(*limit) for limit in evidence.limits],
    )


class Surrogate:
    def __init__(
        self,
        priors: Priors,
        kernels: Kernels,
        results: Results,
        pending: Floats,
        preference: Floats | None,
    ) -> None:
        self._priors = priors
        evidence = _Evidence(priors, results, preference)
        results, scores = evidence.results, evidence.scores
        usable_scores = scores[results.usable[results.measured]]
        self.leaders = results.points[results.usable][np.argsort(-usable_scores)[:_LEADERS]]
        self._to_beat = usable_scores.max(initial=scores.min(initial=0.0))

        self._score = Posterior(kernels.score, evidence.for_scores, scores)
        if len(pending):
            # Supposing that running trials disappoint sends the next one elsewhere.
            running, _ = priors.inputs(pending[-_MOST_MODELLED_PENDING:])
            mean, deviation = self._score.predict(running)
            supposed = np.concatenate([scores, np.minimum(mean - deviation, self._to_beat)])
            self._score = Posterior(
                kernels.score, evidence.for_scores.followed_by(running), supposed
            )

        self._margins: list[tuple[Posterior, float]] = [
            (Posterior(kernel, *limit), 1)
            for kernel, limit in zip(kernels.limits, evidence.limits, strict=True)
        ]
        # A young search takes the gains that its model sees, and an old one looks further afield.
        trials = min(len(results) + len(pending) + 1, _GROWN_UP_TRIALS)
        first, growth = _GUIDED_CURIOSITY if priors.history else _CURIOSITY
        self._curiosity = first * trials**growth
        has_failures = priors.history.knows_unusable_points or not results.usable.all()
        if has_failures or len(results) < _WARY_TRIALS:
            outcome = Posterior(kernels.outcome, *evidence.outcomes(kernels.outcome))
            self._margins.append((outcome, 1 if self._margins else _CAUTION))

    def promise(self, points: Floats) -> Floats:
        """The logarithm of the expected improvement, discounted by the risk of getting none."""
        for_scores, for_outcomes = self._priors.inputs(points)
        mean, deviation = self._score.predict(for_scores)
        deviation *= self._curiosity
        lead = mean - self._to_beat
        promise: Floats = np.log(deviation) + _log_improvement(lead / deviation)
        for margin, weight in self._margins:
            mean, deviation = margin.predict(for_outcomes)
            promise += weight * log_ndtr(mean / np.sqrt(deviation**2 + margin.kernel.noise))
        return promise

    def history_weights(self) -> Floats:
        return self._priors.score.guide_weights(self._score.feature_coefficients())


def _log_improvement(leads: Floats) -> Floats:
    """log E[max(Z + lead, 0)] for a standard normal Z, accurate far into the lower tail."""
    bounded = leads.clip(-1e4, 10)
    ratio = 1 + bounded * math.sqrt(math.pi / 2) * erfcx(-bounded / math.sqrt(2))
    near = np.log(ratio) - bounded**2 / 2 - math.log(2 * math.pi) / 2
    return np.where(leads > 10, np.log(np.maximum(leads, 10)), near)
