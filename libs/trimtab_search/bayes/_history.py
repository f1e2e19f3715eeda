"""The earlier studies together, and what they expect of any point."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna import Study

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._earlier import EarlierStudy, Surfaces
from trimtab_search.bayes._models import inputs_for
from trimtab_search.bayes._space import Space, keys_of

_MOST_STUDIES = 16
_MODELLED_TRIALS = 300
_FEWEST_MODELLED_TRIALS = 40
_LEADERS = 24


class Guides(NamedTuple):
    """What each earlier study (a column) expects of some points (the rows)."""

    scores: Floats
    outcomes: Floats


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
        each = [study.leaders(_LEADERS // len(self)) for study in self._studies]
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
