"""Earlier studies as surfaces over the present search space."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna import Study

from trimtab_optimizer.search._axes import Floats
from trimtab_optimizer.search._gp import Inputs, Posterior
from trimtab_optimizer.search._models import inputs_for, outcome_kernel, value_kernel
from trimtab_optimizer.search._probit import as_observations
from trimtab_optimizer.search._results import Results, read_result
from trimtab_optimizer.search._space import Space, keys_of

_MOST_STUDIES = 16
_MOST_MODELLED_TRIALS = 300
_LEADERS_PER_STUDY = 8


class Guides(NamedTuple):
    """What each earlier study (a column) expects of some points (the rows)."""

    scores: Floats
    outcomes: Floats
    """Positive where a usable result is more likely than not."""


class _EarlierStudy:
    def __init__(self, study: Study, space: Space) -> None:
        self.name, self._space = study.study_name, space
        directions = study.directions
        trials = [t for t in study.get_trials(deepcopy=False) if t.state.is_finished()]
        rows = [read_result(trial, space, directions) for trial in trials]
        results = Results.collect(rows, len(space.axes), len(directions))
        placed = ~np.isnan(results.points)
        self.shared = np.logical_and(placed.any(axis=0), [axis.size > 1 for axis in space.axes])
        self._results = results[np.asarray(placed[:, self.shared].any(axis=1))]

    @property
    def tells_points_apart(self) -> bool:
        results = self._results
        return len(np.unique(np.where(results.usable, results.scores(), -np.inf))) > 1

    def leaders(self) -> Floats:
        usable = self._results[self._results.usable]
        return usable.points[np.argsort(-usable.scores())[:_LEADERS_PER_STUDY]]

    def surfaces(self, points: Floats, coordinates: Floats) -> tuple[Floats, Floats]:
        inputs = self._inputs(coordinates)
        score_model, outcome_model = self._models
        scores = score_model.mean(inputs)
        mean, deviation = outcome_model.predict(inputs)
        outcomes = (mean / np.sqrt(deviation**2 + 0.25)).clip(-2, 2)
        # The models smooth, and see only part of a long study; a result on record is exact.
        for row, key in enumerate(keys_of(points[:, self.shared])):
            if (record := self._records.get(key)) is not None:
                score, usable = record
                outcomes[row] = max(outcomes[row], 1.0) if usable else min(outcomes[row], -1.0)
                if usable:
                    scores[row] = score
        return scores, outcomes

    def _inputs(self, coordinates: Floats) -> Inputs:
        shared_columns = self.shared[self._space.axis_of_column]
        return inputs_for(coordinates * shared_columns, np.empty((len(coordinates), 0)))

    @cached_property
    def _records(self) -> dict[bytes, tuple[float, bool]]:
        """The best result at each point; there are several if the study had more parameters."""
        results, scores = self._results, self._results.scores()
        order = np.argsort(np.where(results.usable, scores, -np.inf))
        records = zip(scores[order].tolist(), results.usable[order].tolist(), strict=True)
        return dict(zip(keys_of(results.points[order][:, self.shared]), records, strict=True))

    @cached_property
    def _models(self) -> tuple[Posterior, Posterior]:
        rows = self._results.representatives(_MOST_MODELLED_TRIALS)
        results, scores = self._results[rows], self._results.scores()[rows]
        inputs = self._inputs(self._space.embed(results.points))
        measured = inputs.take(results.measured), scores[results.measured]
        score_kernel = value_kernel(self._space.axis_of_column, 0).fitted(*measured)
        kernel = outcome_kernel(self._space.axis_of_column, 0)
        kernel = kernel.fitted(inputs, *as_observations(kernel, inputs, results.usable))
        outcomes = as_observations(kernel, inputs, results.usable)
        return Posterior(score_kernel, *measured), Posterior(kernel, inputs, *outcomes)


class History:
    """A snapshot of the earlier studies that say something about the space."""

    def __init__(self, studies: Sequence[Study], space: Space) -> None:
        self._space = space
        earlier = [_EarlierStudy(study, space) for study in studies]
        informative = [study for study in earlier if study.tells_points_apart]
        self._studies = sorted(informative, key=lambda s: -s.shared.sum())[:_MOST_STUDIES]
        self.names = [study.name for study in self._studies]

    def __len__(self) -> int:
        return len(self._studies)

    def guides(self, points: Floats) -> Guides:
        if not self._studies or not self._space.is_listed:
            return self._evaluate(points)
        row_of, table = self._table
        rows = np.array([row_of.get(key, -1) for key in keys_of(points)], dtype=np.intp)
        guides = Guides(table.scores[rows], table.outcomes[rows])
        if (off_grid := rows < 0).any():
            guides.scores[off_grid], guides.outcomes[off_grid] = self._evaluate(points[off_grid])
        return guides

    @cached_property
    def leaders(self) -> Floats:
        """Points of the space that the earlier studies favour."""
        if not self._studies:
            return np.empty((0, len(self._space.axes)))
        return np.vstack([study.leaders() for study in self._studies])

    @cached_property
    def _table(self) -> tuple[dict[bytes, int], Guides]:
        grid = self._space.grid
        return {key: row for row, key in enumerate(keys_of(grid))}, self._evaluate(grid)

    def _evaluate(self, points: Floats) -> Guides:
        guides = Guides(*np.empty((2, len(points), len(self._studies))))
        if self._studies:
            coordinates = self._space.embed(points)
            for i, study in enumerate(self._studies):
                guides.scores[:, i], guides.outcomes[:, i] = study.surfaces(points, coordinates)
        return guides
