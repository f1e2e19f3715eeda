"""One earlier study, as two surfaces over the present search space."""

import numpy as np
from optuna import Study

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import Inputs, Posterior
from trimtab_search.bayes._models import inputs_for, margin_kernel, score_kernel
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._results import Results, read_result
from trimtab_search.bayes._scales import rank_scores
from trimtab_search.bayes._space import Space, keys_of

_SAFE_MARGIN = 1.0
_LEAST_DOUBT = 0.5


class EarlierStudy:
    """The finished trials of a study, as far as they have a place in the space."""

    def __init__(self, study: Study, space: Space) -> None:
        self.name, directions = study.study_name, study.directions
        trials = [t for t in study.get_trials(deepcopy=False) if t.state.is_finished()]
        rows = [read_result(trial, space, directions) for trial in trials]
        self.results = Results.collect(rows, len(space.axes), len(directions))
        self.shared_axes = np.asarray(~np.isnan(self.results.points).all(axis=0))
        self.scores = self.results.scores(rank_scores)
        merits = np.where(self.results.usable, self.scores, -np.inf)
        self.worst_to_best = np.argsort(merits, kind="stable")
        self.tells_points_apart = len(np.unique(merits)) > 1

    def leaders(self, count: int) -> Floats:
        return self.results.points[self.worst_to_best[-count:]]


class Surfaces:
    """Models of an earlier study, fitted to at most `limit` of its trials."""

    def __init__(self, study: EarlierStudy, space: Space, limit: int) -> None:
        self._study = study
        self._shared_columns = study.shared_axes[space.axis_of_column]
        rows = study.results.representatives(limit)
        sample = study.results[rows]
        inputs = self._shared_part(space.embed(sample.points))

        measured = inputs.take(sample.measured), study.scores[rows][sample.measured]
        self._score = Posterior(score_kernel(space.axis_of_column, 0).fitted(*measured), *measured)

        self._outcome = None
        if not sample.usable.all():
            kernel = margin_kernel(space.axis_of_column, 0)
            kernel = kernel.fitted(inputs, *as_observations(kernel, inputs, sample.usable))
            observations = as_observations(kernel, inputs, sample.usable)
            self._outcome = Posterior(kernel, inputs, *observations)

        # A study with more parameters has several trials at one point; the best is kept.
        order = study.worst_to_best if space.is_listed else study.worst_to_best[:0]
        keys = keys_of(study.results.points[order][:, study.shared_axes])
        self._row_of = dict(zip(keys, order.tolist(), strict=True))

    def at(self, points: Floats, inputs: Inputs) -> tuple[Floats, Floats]:
        """The expected scores, and margins that are positive where a usable result is likely."""
        if not self._shared_columns.all():
            inputs = self._shared_part(inputs.coordinates)
        scores = self._score.mean(inputs)
        outcomes = np.full(len(points), _SAFE_MARGIN)
        if self._outcome:
            # In units of doubt, and bounded, so that no one study can rule a region out.
            mean, deviation = self._outcome.predict(inputs)
            outcomes *= (mean / np.hypot(deviation, _LEAST_DOUBT)).clip(-2, 2)
        if self._row_of:
            self._recall(points, scores, outcomes)
        return scores, outcomes

    def _recall(self, points: Floats, scores: Floats, outcomes: Floats) -> None:
        """Overwrites estimates with results: the models smooth, and see part of a long study."""
        study = self._study
        found = [self._row_of.get(key, -1) for key in keys_of(points[:, study.shared_axes])]
        rows = np.array(found, dtype=np.intp)
        usable = (rows >= 0) & study.results.usable[rows]
        unusable = (rows >= 0) & ~usable
        scores[usable] = study.scores[rows[usable]]
        outcomes[usable] = np.maximum(outcomes[usable], _SAFE_MARGIN)
        outcomes[unusable] = np.minimum(outcomes[unusable], -_SAFE_MARGIN)

    def _shared_part(self, coordinates: Floats) -> Inputs:
        return inputs_for(coordinates * self._shared_columns, coordinates[:, :0])
