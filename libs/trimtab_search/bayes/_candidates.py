"""Finds the most promising point that has not been tried."""

from collections.abc import Callable, Sequence

import numpy as np

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._results import Results
from trimtab_search.bayes._space import Space, keys_of

_EXHAUSTIVE_SIZE = 600
_CENTRES = 4
_SWEPT_POINTS = 20_000


class Taken:
    """The points that must not be suggested again."""

    def __init__(self, results: Results, pending: Floats) -> None:
        self._keys = {*keys_of(results.points), *keys_of(pending)}
        self.count = len(self._keys)
        # A trial that gave a result without asking for a parameter stands for all its values.
        missing = np.isnan(results.points)
        self._partial_keys = [
            (~unasked, {*keys_of(results.points[(missing == unasked).all(axis=1)][:, ~unasked])})
            for unasked in np.unique(missing[results.measured & missing.any(axis=1)], axis=0)
        ]

    def others(self, points: Floats) -> Floats:
        """Those of the points that are not taken, each once."""
        for asked, keys in self._partial_keys:
            points = points[
                [r for r, key in enumerate(keys_of(points[:, asked])) if key not in keys]
            ]
        rows = {key: row for row, key in enumerate(keys_of(points)) if key not in self._keys}
        return points[list(rows.values())]


class Candidates:
    """The points that one trial may take: untried, and true to the values fixed for it.

    In a large space they are drawn in batches of `count`.
    """

    def __init__(
        self, space: Space, taken: Taken, fixed: Floats, count: int, rng: np.random.Generator
    ) -> None:
        self._space, self._taken, self._fixed, self._rng = space, taken, fixed, rng
        self._count = count

    def best(self, promise: Callable[[Floats], Floats], leaders: Sequence[Floats]) -> Floats:
        """Scores all of a small grid. In a larger space, looks widely and then closely.

        Each group of `leaders` gets an equal share of the points that are drawn near them.
        """
        points = self._pool(leaders)
        values = promise(points)
        if self._space.size > _EXHAUSTIVE_SIZE:
            centres = points[np.argsort(-values)[:_CENTRES]]
            closer = self._allowed(self._space.neighbours(centres, self._count, self._rng))
            points, values = np.vstack([points, closer]), np.concatenate([values, promise(closer)])
        return np.asarray(points[values.argmax()])

    def _pool(self, leaders: Sequence[Floats]) -> Floats:
        """Never empty: once the space is spent, it holds a repeat."""
        space, rng = self._space, self._rng
        if space.size <= _EXHAUSTIVE_SIZE:
            points = self._allowed(rng.permutation(space.grid))
        else:
            groups = [space.draw(self._count, rng)]
            centres = [space.nearest(group, rng) for group in leaders if len(group)]
            for group in centres:
                groups += [group, space.neighbours(group, self._count // len(centres), rng)]
            points = self._allowed(np.vstack(groups))
            if not len(points):
                points = self._allowed(self._sweep())[:_EXHAUSTIVE_SIZE]
        return points if len(points) else space.draw(1, rng)

    def _allowed(self, points: Floats) -> Floats:
        points = np.where(np.isnan(self._fixed), points, self._fixed)
        return self._space.allowed(self._taken.others(points))

    def _sweep(self) -> Floats:
        """More distinct points than have been tried, or all there are, so one must be free."""
        space = self._space
        if space.is_listed:
            return self._rng.permutation(space.grid)
        points = space.draw(self._taken.count + _SWEPT_POINTS, self._rng)
        remaining = np.arange(len(points))
        for i, axis in enumerate(space.axes):
            if np.isnan(self._fixed[i]) and np.isfinite(float(axis.size)):
                remaining, indices = np.divmod(remaining, min(int(axis.size), len(points)))
                points[:, i] = axis.levels(indices)
        return self._rng.permutation(points)
