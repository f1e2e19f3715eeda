"""Finished trials as arrays, and the scores that the models learn from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtri

from trimtab_optimizer.search._axes import Flags, Floats, Indices
from trimtab_optimizer.search._space import Space


class Result(NamedTuple):
    point: list[float]
    gains: list[float]
    """The objectives, signed so that more is better. NaN if failed, minus infinity if pruned."""
    constraints: dict[str, float]


def read_result(trial: FrozenTrial, space: Space, directions: Sequence[StudyDirection]) -> Result:
    gains = [math.nan] * len(directions)
    if trial.state == TrialState.PRUNED:
        gains = [-math.inf] * len(directions)
    elif trial.state == TrialState.COMPLETE and all(map(math.isfinite, trial.values)):
        gains = [
            value if direction == StudyDirection.MAXIMIZE else -value
            for value, direction in zip(trial.values, directions, strict=True)
        ]
    return Result(space.encode(trial.params), gains, trial.constraints)


@dataclass(frozen=True)
class Results:
    """One row for each trial, oldest first."""

    points: Floats
    gains: Floats
    constraints: Floats
    """One column for each limit: positive where it is broken, NaN where it was not measured."""

    @classmethod
    def collect(cls, results: Sequence[Result], axes: int, objectives: int) -> "Results":
        limits = sorted({name for result in results for name in result.constraints})
        constraints = [[r.constraints.get(name, math.nan) for r in results] for name in limits]
        return cls(
            np.array([result.point for result in results], dtype=float).reshape(-1, axes),
            np.array([result.gains for result in results], dtype=float).reshape(-1, objectives),
            np.array(constraints, dtype=float).reshape(len(limits), len(results)).T,
        )

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice | Indices | Flags) -> "Results":
        return Results(self.points[rows], self.gains[rows], self.constraints[rows])

    @cached_property
    def measured(self) -> Flags:
        """The trials that did not fail."""
        return np.asarray(~np.isnan(self.gains[:, 0]))

    @cached_property
    def over_limit(self) -> Flags:
        return np.asarray((self.constraints > 0).any(axis=1))

    @cached_property
    def usable(self) -> Flags:
        """The trials that could win."""
        return self.measured & ~self.over_limit

    def scores(self, preference: Floats | None = None) -> Floats:
        """One number for each measured trial, by rank and so free of units; NaN for the rest.

        Several objectives are joined by an augmented Chebyshev function, which can single out
        any part of the Pareto front. `preference` weighs them; the default is equal weights.
        """
        gains = self.gains[self.measured]
        joined = gains[:, 0]
        if gains.shape[1] > 1:
            shortfalls = np.column_stack([quantiles(-column) for column in gains.T])
            if preference is not None:
                shortfalls = shortfalls * preference
            joined = -shortfalls.max(axis=1) - 0.05 * shortfalls.sum(axis=1)
        scores = np.full(len(self), np.nan)
        scores[self.measured] = normal_scores(joined)
        return scores

    def representatives(self, limit: int, preference: Floats | None = None) -> Indices:
        """At most `limit` rows: the best, the latest, and an even sample of the others."""
        if len(self) <= limit:
            return np.arange(len(self))
        chosen = np.zeros(len(self), dtype=bool)
        losses = np.where(self.usable, -self.scores(preference), np.inf)
        chosen[np.argsort(losses, kind="stable")[: limit // 3]] = True
        chosen[-(limit // 6) :] = True
        others = np.flatnonzero(~chosen)
        # A fixed stride would alias with a study that walked a grid in order.
        chosen[np.random.default_rng(0).permutation(others)[: limit - chosen.sum()]] = True
        return np.flatnonzero(chosen)


def quantiles(values: Floats) -> Floats:
    """Ranks scaled into (0, 1); ties share the middle of their ranks."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return ranks / (2.0 * max(len(values), 1))


def normal_scores(values: Floats) -> Floats:
    return np.asarray(ndtri(quantiles(values)))
