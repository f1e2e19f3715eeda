"""The earlier studies, and what they expect of any point of the present search space."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna import Study

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import misfit, solve
from trimtab_search.bayes._models import MARGIN, SCORE, Hunch, Model
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._results import Results, read_result
from trimtab_search.bayes._scales import smooth_scores
from trimtab_search.bayes._space import Space, keys_of

_MOST_STUDIES = 16
_MODELLED_TRIALS = 300
_FEWEST_MODELLED_TRIALS = 30
_LEADERS = 24
_SAFE_MARGIN = 0.5
_WIDEST_MARGIN = 1.6
# A model's mean is flatter than the surface itself, the more so the fewer trials it has seen.
_SCORE_CONTRAST = 1.5
_MARGIN_CONTRAST = 1.9
# The share of their variance that related studies have in common.
_SHARED = 0.7
# Studies count as unrelated if that makes their results this much likelier, as a logarithm.
_CLEAR_DISAGREEMENT = 5.0
_LEVEL_VARIANCE = 0.75
_NOISE = 0.09
_POOLED_SCORE = SCORE._replace(hunch=Hunch(level=0.0, middle=0.6, small=0.0, power_of_two=0.55))
_POOLED_MARGIN = MARGIN._replace(
    hunch=Hunch(level=0.0, middle=0.0, small=0.0, power_of_two=0.0), length_scale=0.42
)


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
        self.scores = self.results.scores(smooth_scores)
        merits = np.where(self.results.usable, self.scores, -np.inf)
        self.worst_to_best = np.argsort(merits, kind="stable")
        self.tells_points_apart = len(np.unique(merits)) > 1

    def recall(self, points: Floats, scores: Floats, margins: Floats, level: float) -> None:
        """Overwrites estimates with results: the model smooths, and sees part of a long study."""
        found = [self._row_of.get(key, -1) for key in keys_of(points[:, self.shared_axes])]
        rows = np.array(found, dtype=np.intp)
        usable = (rows >= 0) & self.results.usable[rows]
        unusable = (rows >= 0) & ~usable
        scores[usable] = self.scores[rows[usable]] - level
        margins[usable] = np.maximum(margins[usable], _SAFE_MARGIN)
        margins[unusable] = np.minimum(margins[unusable], -_SAFE_MARGIN)

    @cached_property
    def _row_of(self) -> dict[bytes, int]:
        # A study with more parameters has several trials at one point; the best is kept.
        keys = keys_of(self.results.points[self.worst_to_best][:, self.shared_axes])
        return dict(zip(keys, self.worst_to_best.tolist(), strict=True))


class Surfaces:
    """One model of all the earlier studies, fitted to at most `limit` trials of each.

    A study's surface is a part that all of them share plus a part of its own. So where one study
    has not looked, the others speak for it.
    """

    def __init__(self, studies: Sequence[EarlierStudy], space: Space, limit: int) -> None:
        self._studies, self._space = studies, space
        self._scores, self._margins = Model(_POOLED_SCORE, space), Model(_POOLED_MARGIN, space)
        samples = [(study, study.results.representatives(limit)) for study in studies]
        coordinates = space.embed(
            np.vstack([study.results.points[rows] for study, rows in samples])
        )
        scores = np.concatenate([study.scores[rows] for study, rows in samples])
        usable = np.concatenate([study.results.usable[rows] for study, rows in samples])
        owners = np.repeat(np.eye(len(studies)), [len(rows) for _, rows in samples], axis=0)

        measured = ~np.isnan(scores)
        self._measured = inputs = self._scores.inputs(coordinates[measured])
        residuals = scores[measured] - inputs.prior_mean
        alike = self._scores.kernel.between(inputs, inputs)
        together = owners[measured] @ owners[measured].T

        def covariance_at(share: float) -> Floats:
            # A study that tried only good points scores them no higher, so each has its own level.
            return np.asarray(alike * (share + (1 - share) * together) + _LEVEL_VARIANCE * together)

        related, unrelated = (misfit(covariance_at(s), _NOISE, residuals) for s in (_SHARED, 0))
        share = _SHARED if related < unrelated + _CLEAR_DISAGREEMENT else 0
        # How far each trial (a row) speaks for each study (a column).
        kinship = share + (1 - share) * owners
        weights = solve(covariance_at(share), _NOISE, residuals)
        self._score_weights = weights[:, None] * kinship[measured]
        self._levels = _LEVEL_VARIANCE * weights @ owners[measured]

        self._tried = inputs = self._margins.inputs(coordinates)
        self._margin_weights = None
        if not usable.all():
            kernel = self._margins.kernel
            covariance = kernel.between(inputs, inputs) * (kinship @ owners.T)
            targets, noise = as_observations(covariance, inputs.prior_mean, kernel.noise, usable)
            weights = solve(covariance, kernel.noise + noise, targets - inputs.prior_mean)
            self._margin_weights = weights[:, None] * kinship

    def at(self, points: Floats) -> Guides:
        coordinates = self._space.embed(points)
        inputs = self._scores.inputs(coordinates)
        scores = self._scores.kernel.between(inputs, self._measured) @ self._score_weights
        scores += inputs.prior_mean[:, None]
        margins = np.full(scores.shape, _SAFE_MARGIN)
        if self._margin_weights is not None:
            cross = self._margins.kernel.between(self._margins.inputs(coordinates), self._tried)
            # Bounded, so that history alone cannot rule a region out.
            margins = (cross @ self._margin_weights).clip(-_WIDEST_MARGIN, _WIDEST_MARGIN)
        if self._space.is_listed:
            for column, study in enumerate(self._studies):
                study.recall(points, scores[:, column], margins[:, column], self._levels[column])
        return Guides(_SCORE_CONTRAST * scores, _MARGIN_CONTRAST * margins)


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
    def _surfaces(self) -> Surfaces:
        limit = max(_MODELLED_TRIALS // len(self), _FEWEST_MODELLED_TRIALS)
        return Surfaces(self._studies, self._space, limit)

    def _remember(self, points: Floats, values: Floats) -> None:
        first_row, self._remembered = len(self._remembered), np.vstack([self._remembered, values])
        self._row_of.update((key, row) for row, key in enumerate(keys_of(points), first_row))

    def _evaluate(self, points: Floats) -> Floats:
        return np.stack(self._surfaces.at(points), axis=1)
