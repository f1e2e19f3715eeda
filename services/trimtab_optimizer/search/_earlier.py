"""One earlier study, as two surfaces over the present search space."""

from functools import cached_property

import numpy as np
from optuna import Study

from trimtab_optimizer.search._axes import Floats
from trimtab_optimizer.search._gp import Inputs, Posterior
from trimtab_optimizer.search._models import inputs_for, margin_kernel, score_kernel
from trimtab_optimizer.search._probit import as_observations
from trimtab_optimizer.search._results import Results, read_result
from trimtab_optimizer.search._scales import rank_scores
from trimtab_optimizer.search._space import Space, keys_of

# The surfaces over a listed grid are computed once; elsewhere, for every suggestion.
_MOST_TRIALS_IF_LISTED = 300
_MOST_TRIALS_OTHERWISE = 100
_LEADERS = 8
_SAFE_MARGIN = 1.0
_LEAST_DOUBT = 0.5


class EarlierStudy:
    def __init__(self, study: Study, space: Space) -> None:
        self.name, self._space = study.study_name, space
        directions = study.directions
        trials = [t for t in study.get_trials(deepcopy=False) if t.state.is_finished()]
        rows = [read_result(trial, space, directions) for trial in trials]
        results = Results.collect(rows, len(space.axes), len(directions))
        placed = ~np.isnan(results.points)
        self.shared_axes = np.asarray(placed.any(axis=0))
        self._results = results[np.asarray(placed.any(axis=1))]
        self._scores = self._results.scores(rank_scores)
        self._merits = np.where(self._results.usable, self._scores, -np.inf)
        self.knows_unusable_points = not self._results.usable.all()

    @property
    def tells_points_apart(self) -> bool:
        return len(np.unique(self._merits)) > 1

    def leaders(self) -> Floats:
        """Its best points, which may lie outside the space or lack parameters."""
        return self._results.points[np.argsort(-self._merits)[:_LEADERS]]

    def surfaces(self, points: Floats, coordinates: Floats) -> tuple[Floats, Floats]:
        """The scores that it expects, and margins that are positive where it expects to succeed."""
        inputs = self._inputs(coordinates)
        scores = self._score_model.mean(inputs)
        outcomes = np.full(len(points), _SAFE_MARGIN)
        if self.knows_unusable_points:
            # In units of doubt, and bounded, so that no one study can rule a region out.
            mean, deviation = self._outcome_model.predict(inputs)
            outcomes = (mean / np.hypot(deviation, _LEAST_DOUBT)).clip(-2, 2) * _SAFE_MARGIN
        if self._space.is_listed:
            self._recall(points, scores, outcomes)
        return scores, outcomes

    def _recall(self, points: Floats, scores: Floats, outcomes: Floats) -> None:
        """Overwrites estimates with results: the models smooth, and see part of a long study."""
        found = [self._row_of.get(key, -1) for key in keys_of(points[:, self.shared_axes])]
        rows = np.array(found, dtype=np.intp)
        usable = (rows >= 0) & self._results.usable[rows]
        unusable = (rows >= 0) & ~usable
        scores[usable] = self._scores[rows[usable]]
        outcomes[usable] = np.maximum(outcomes[usable], _SAFE_MARGIN)
        outcomes[unusable] = np.minimum(outcomes[unusable], -_SAFE_MARGIN)

    def _inputs(self, coordinates: Floats) -> Inputs:
        shared_columns = self.shared_axes[self._space.axis_of_column]
        return inputs_for(coordinates * shared_columns, coordinates[:, :0])

    @cached_property
    def _row_of(self) -> dict[bytes, int]:
        """The best trial at each point; there are several if the study had more parameters."""
        order = np.argsort(self._merits)
        keys = keys_of(self._results.points[order][:, self.shared_axes])
        return dict(zip(keys, order.tolist(), strict=True))

    @cached_property
    def _sample(self) -> tuple[Results, Floats, Inputs]:
        limit = _MOST_TRIALS_IF_LISTED if self._space.is_listed else _MOST_TRIALS_OTHERWISE
        rows = self._results.representatives(limit)
        results = self._results[rows]
        return results, self._scores[rows], self._inputs(self._space.embed(results.points))

    @cached_property
    def _score_model(self) -> Posterior:
        results, scores, inputs = self._sample
        measured = inputs.take(results.measured), scores[results.measured]
        return Posterior(score_kernel(self._space.axis_of_column, 0).fitted(*measured), *measured)

    @cached_property
    def _outcome_model(self) -> Posterior:
        results, _, inputs = self._sample
        kernel = margin_kernel(self._space.axis_of_column, 0)
        kernel = kernel.fitted(inputs, *as_observations(kernel, inputs, results.usable))
        return Posterior(kernel, inputs, *as_observations(kernel, inputs, results.usable))
