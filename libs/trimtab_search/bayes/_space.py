"""A search space. A *point* is a configuration as a row of codes, one for each axis."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution

from trimtab_search.bayes._axes import Flags, Floats, Indices, axis_for

_LARGEST_LISTED_GRID = 20_000

Rule = Callable[[dict[str, Any]], bool]


class Space:
    def __init__(
        self, distributions: Mapping[str, BaseDistribution], rule: Rule | None = None
    ) -> None:
        self._rule = rule
        # Sorted, so that a mapping read back in another order gives the same search.
        axes = {name: axis_for(name, distributions[name]) for name in sorted(distributions)}
        # A parameter with one value gets no axis, unless there is nothing else.
        self.names = [name for name, axis in axes.items() if axis.size > 1] or [*axes]
        self.axes = [axes.pop(name) for name in self.names]
        first = np.zeros(1, dtype=np.intp)
        self._constants = {
            name: axis.decode(axis.levels(first).item()) for name, axis in axes.items()
        }
        self.size = math.prod(float(axis.size) for axis in self.axes)
        self.is_listed = self.size <= _LARGEST_LISTED_GRID
        self.columns: Indices = np.concatenate([axis.columns for axis in self.axes])
        widths = [len(axis.columns) for axis in self.axes]
        self.axis_of_column: Indices = np.repeat(np.arange(len(widths)), widths)

    def encode(self, params: Mapping[str, Any]) -> list[float]:
        """The point of a configuration, with NaN for what is missing or has no place."""
        return [
            axis.encode(params[name]) if name in params else math.nan
            for name, axis in zip(self.names, self.axes, strict=True)
        ]

    def decode(self, point: Floats) -> dict[str, Any]:
        return self._constants | {
            name: axis.decode(code)
            for name, axis, code in zip(self.names, self.axes, point.tolist(), strict=True)
        }

    def allowed(self, points: Floats) -> Floats:
        """Those of the points that the rule does not exclude."""
        if self._rule is None:
            return points
        kept: Flags = np.array([self._rule(self.decode(point)) for point in points], dtype=bool)
        return points[kept]

    def embed(self, points: Floats) -> Floats:
        """Coordinates for the models; `axis_of_column` says whose each column is."""
        return np.hstack([axis.embed(points[:, i]) for i, axis in enumerate(self.axes)])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return np.column_stack([axis.draw(count, rng) for axis in self.axes])

    def nearest(self, points: Floats, rng: np.random.Generator) -> Floats:
        """The closest points within the space, with what is missing drawn at random."""
        if (missing := np.isnan(points)).any():
            points = np.where(missing, self.draw(len(points), rng), points)
        return np.column_stack([axis.nearest(points[:, i]) for i, axis in enumerate(self.axes)])

    def neighbours(self, centres: Floats, count: int, rng: np.random.Generator) -> Floats:
        """Random points that differ from one of the centres in a few parameters."""
        points = centres[rng.integers(len(centres), size=count)]
        reach = np.exp(rng.uniform(math.log(0.005), math.log(0.5), count))
        moves = rng.random(points.shape) < 1 / len(self.axes)
        moves[np.arange(count), rng.integers(len(self.axes), size=count)] = True
        for i, axis in enumerate(self.axes):
            points[:, i] = np.where(moves[:, i], axis.move(points[:, i], reach, rng), points[:, i])
        return points

    @cached_property
    def grid(self) -> Floats:
        """Every allowed point. Only for a listed space."""
        indices = np.indices([int(axis.size) for axis in self.axes]).reshape(len(self.axes), -1)
        return self.allowed(
            np.column_stack([axis.levels(indices[i]) for i, axis in enumerate(self.axes)])
        )


def keys_of(points: Floats) -> list[bytes]:
    """A hashable identity for each point."""
    rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}")
    keys: list[bytes] = rows.ravel().tolist()
    return keys
