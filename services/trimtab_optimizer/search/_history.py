"""The earlier studies together, and what they expect of any point."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna import Study

from trimtab_optimizer.search._axes import Floats
from trimtab_optimizer.search._earlier import EarlierStudy
from trimtab_optimizer.search._space import Space, keys_of

_MOST_STUDIES = 16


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
        self.knows_unusable_points = any(study.knows_unusable_points for study in self._studies)
        self.leaders = np.vstack(
            [np.empty((0, len(space.axes))), *(study.leaders() for study in self._studies)]
        )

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
