"""The earlier studies, and what they expect of any point of the present search space."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna import Study

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import Inputs, Posterior
from trimtab_search.bayes._models import inputs_for, margin_kernel, score_kernel
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._results import Results, read_result
from trimtab_search.bayes._scales import rank_scores
from trimtab_search.bayes._space import Space, keys_of

_MOST_STUDIES = 16
_MODELLED_TRIALS = 300
_FEWEST_MODELLED_TRIALS = 40
_LEADERS = 24
_SAFE_MARGIN = 1.0
_LEAST_DOUBT = 0.5


class Guides(NamedTuple):
    """What each earlier study (a column) expects of some points (the rows)."""

    scores: Floats
    outcomes: Floats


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


class History:
    """A snapshot of the earlier studies that say something about the space."""

    def __init__(self, studies: Sequence[Study], space: Space) -> None:
        self._space = space
        earlier = [EarlierStudy(study, space) for study in studies]
        informative = [study for study in earlier if study.tells_points_apart]
        self._studies = sorted(informative, key=lambda s: -s.shared_axes.sum())[:_MOST_STUDIES]
        self.names = [study.name for study in self._studies]
        self.knows_unusable_points = not all(s.results.usable.all() for s in self._studies)
        self._row_of: dict[bytes, int] = {}
        self._remembered = np.empty((0, 2, len(self._studies)))

    def __len__(self) -> int:
        return len(self._studies)

    @cached_property
    def leaders(self) -> Floats:
        """The best points of each study, which may lie outside the space or lack parameters."""
        count = _LEADERS // max(len(self), 1)
        each = [study.results.points[study.worst_to_best[-count:]] for study in self._studies]
        return np.vstack([np.empty((0, len(self._space.axes))), *each])

    def guides(self, points: Floats, *, remember: bool = False) -> Guides:
        """`remember` is for points that will be asked about again, as those of trials are."""
        if not self._studies:
            return Guides(points[:, :0], points[:, :0])
        if self._space.is_listed and not self._row_of:
            # In pieces, because the kernel matrix of a whole grid can take hundreds of megabytes.
            grid = self._space.grid
            pieces = np.array_split(grid, 1 + len(grid) // 500)
            self._remember(grid, np.vstack([self._evaluate(piece) for piece in pieces]))
        rows = np.array([self._row_of.get(key, -1) for key in keys_of(points)], dtype=np.intp)
        new = rows < 0
        values = np.empty((len(points), 2, len(self)))
        values[~new] = self._remembered[rows[~new]]
        if new.any():
            values[new] = self._evaluate(points[new])
            if remember:
                self._remember(points[new], values[new])
        return Guides(values[:, 0], values[:, 1])

    @cached_property
    def _surfaces(self) -> list[Surfaces]:
        limit = _MODELLED_TRIALS
        if not self._space.is_listed:
            # They are computed for every suggestion here, so the studies share one budget.
            limit = max(limit // max(len(self), 3), _FEWEST_MODELLED_TRIALS)
        return [Surfaces(study, self._space, limit) for study in self._studies]

    def _remember(self, points: Floats, values: Floats) -> None:
        first_row, self._remembered = len(self._remembered), np.vstack([self._remembered, values])
        self._row_of.update((key, row) for row, key in enumerate(keys_of(points), first_row))

    def _evaluate(self, points: Floats) -> Floats:
        inputs = inputs_for(self._space.embed(points), points[:, :0])
        return np.array([surfaces.at(points, inputs) for surfaces in self._surfaces]).T
