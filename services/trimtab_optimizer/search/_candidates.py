"""Finds the most promising point that has not been tried."""

from collections.abc import Callable, Set

import numpy as np
from scipy.spatial.distance import cdist

from trimtab_optimizer.search._axes import Floats
from trimtab_optimizer.search._space import Space, keys_of

_EXHAUSTIVE_SIZE = 600
_RANDOM_POINTS = 250
_NEIGHBOURS = 150
_CENTRES = 4
_SCATTER_CHOICES = 3


class Candidates:
    """The points that one trial may take: untried, and true to the values fixed for it."""

    def __init__(
        self, space: Space, taken: Set[bytes], fixed: Floats, rng: np.random.Generator
    ) -> None:
        self._space, self._taken, self._fixed, self._rng = space, taken, fixed, rng

    def scattered(self, tried: Floats) -> Floats:
        """Of a few random points, the farthest from those tried."""
        points = self._pool(tried[:0])[:_SCATTER_CHOICES]
        distances = cdist(self._space.embed(points), self._space.embed(tried))
        return np.asarray(points[distances.min(axis=1, initial=np.inf).argmax()])

    def best(self, promise: Callable[[Floats], Floats], leaders: Floats) -> Floats:
        """Scores all of a small grid. In a larger space, looks widely and then closely."""
        points = self._pool(leaders)
        values = promise(points)
        if self._space.size > _EXHAUSTIVE_SIZE:
            centres = points[np.argsort(-values)[:_CENTRES]]
            closer = self._allowed(self._space.neighbours(centres, _NEIGHBOURS, self._rng))
            points, values = np.vstack([points, closer]), np.concatenate([values, promise(closer)])
        return np.asarray(points[values.argmax()])

    def _pool(self, leaders: Floats) -> Floats:
        """Never empty: once the space is spent, it holds a repeat."""
        space, rng = self._space, self._rng
        if space.size <= _EXHAUSTIVE_SIZE:
            points = self._allowed(rng.permutation(space.grid))
        else:
            groups = [space.draw(_RANDOM_POINTS, rng)]
            if len(leaders):
                leaders = space.nearest(leaders, rng)
                groups += [leaders, space.neighbours(leaders, _NEIGHBOURS, rng)]
            points = self._allowed(np.vstack(groups))
            if not len(points):
                points = self._allowed(self._sweep())[:_EXHAUSTIVE_SIZE]
        return points if len(points) else space.draw(1, rng)

    def _allowed(self, points: Floats) -> Floats:
        points = np.where(np.isnan(self._fixed), points, self._fixed)
        rows = {key: row for row, key in enumerate(keys_of(points)) if key not in self._taken}
        return points[list(rows.values())]

    def _sweep(self) -> Floats:
        """More distinct points than have been tried, or all there are, so one must be free."""
        space = self._space
        points = space.draw(len(self._taken) + _RANDOM_POINTS, self._rng)
        remaining = np.arange(len(points))
        for i, axis in enumerate(space.axes):
            if np.isnan(self._fixed[i]) and np.isfinite(float(axis.size)):
                remaining, indices = np.divmod(remaining, min(int(axis.size), len(points)))
                points[:, i] = axis.levels(indices)
        return self._rng.permutation(points)
