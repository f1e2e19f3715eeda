"""Finished trials as arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from trimtab_search.bayes._axes import Flags, Floats, Indices
from trimtab_search.bayes._scales import joined_gains, rank_scores
from trimtab_search.bayes._space import Space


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
        collected = cls(
            np.array([result.point for result in results], dtype=float).reshape(-1, axes),
            np.array([result.gains for result in results], dtype=float).reshape(-1, objectives),
            np.array(constraints, dtype=float).reshape(len(limits), len(results)).T,
        )
        # A trial with none of the parameters says nothing about the space.
        return collected[np.asarray(~np.isnan(collected.points).all(axis=1))]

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
        """The trials that neither failed nor broke a limit."""
        return self.measured & ~self.over_limit

    def scores(self, scale: Callable[[Floats], Floats], preference: Floats | None = None) -> Floats:
        """One number for each measured trial, and NaN for the rest."""
        scores = np.full(len(self), np.nan)
        scores[self.measured] = scale(joined_gains(self.gains[self.measured], preference))
        return scores

    def representatives(self, limit: int, preference: Floats | None = None) -> Indices:
        """At most `limit` rows: the best, the latest, and an even sample of the others."""
        if len(self) <= limit:
            return np.arange(len(self))
        chosen = np.zeros(len(self), dtype=bool)
        losses = np.where(self.usable, -self.scores(rank_scores, preference), np.inf)
        chosen[np.argsort(losses, kind="stable")[: limit // 3]] = True
        chosen[-(limit // 6) :] = True
        others = np.flatnonzero(~chosen)
        # A fixed stride would alias with a study that walked a grid in order.
        chosen[np.random.default_rng(0).permutation(others)[: limit - chosen.sum()]] = True
        return np.flatnonzero(chosen)
