"""What both APIs ask, in one form: given these trials, which points come next?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TypeAlias

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.compat.suggestion.parameters import Choices, Parameter
from trimtab_optimizer.compat.suggestion.settings import Algorithm, Settings, quoted

# The APIs take no token, so no request may cost more than these allow.
MAX_PARAMETERS = 100
MAX_LISTED_VALUES = 100_000
MAX_TRIALS = 20_000
MAX_POINTS = 1000
MAX_SETTINGS = 100
MAX_UNORDERED_VALUES = 1000
# The most that a gRPC client accepts by default.
_MAX_REPLY_BYTES = 4 * 2**20
_BYTES_PER_PAIR = 12

# One value for each parameter, in the order of the space.
Point: TypeAlias = tuple[str, ...]


class State(Enum):
    MEASURED = auto()
    FAILED = auto()
    RUNNING = auto()
    # Ended for a reason that says nothing about its point.
    KILLED = auto()


@dataclass(frozen=True)
class Trial:
    point: Point
    state: State
    # Lower is better, whatever the objective's direction. Infinite unless measured.
    loss: float = math.inf

    @classmethod
    def finished(cls, point: Point, objective: float, *, maximize: bool) -> "Trial":
        if not math.isfinite(objective):
            return cls(point, State.FAILED)
        return cls(point, State.MEASURED, -objective if maximize else objective)


class Space:
    """Parameters sorted by name. `field` is where the request keeps them."""

    def __init__(self, parameters: Iterable[Parameter], algorithm: Algorithm, field: str) -> None:
        self.parameters = sorted(parameters, key=lambda parameter: parameter.name)
        self.names = [parameter.name for parameter in self.parameters]
        if not self.names:
            raise InvalidInputError(f"{field}: there are none; give at least one parameter")
        for name, following in zip(self.names, [*self.names[1:], None], strict=True):
            if not name:
                raise InvalidInputError(f"{field}: a parameter has no name; give each one")
            if name == following:
                raise InvalidInputError(f"{field}: {quoted(name)} appears twice; keep one")
        # 0 if the space is continuous.
        self.size = math.prod(parameter.size for parameter in self.parameters)
        self._check_suits(algorithm, field)

    def find(self, values: Mapping[str, str]) -> Point | None:
        """None for a configuration from another space, as after an edit to the experiment."""
        found = [p.find(values[p.name]) for p in self.parameters if p.name in values]
        point = tuple(value for value in found if value is not None)
        return point if len(point) == len(self.parameters) else None

    def at(self, positions: Iterable[float]) -> Point:
        return tuple(p.at(x) for p, x in zip(self.parameters, positions, strict=True))

    def quantiles(self, shares: Iterable[float]) -> Point:
        return tuple(p.quantile(x) for p, x in zip(self.parameters, shares, strict=True))

    def positions(self, point: Point) -> list[float]:
        return [p.position(value) for p, value in zip(self.parameters, point, strict=True)]

    def _check_suits(self, algorithm: Algorithm, field: str) -> None:
        if algorithm is Algorithm.GRID:
            for parameter in self.parameters:
                if not parameter.size:
                    raise InvalidInputError(
                        f"{field}: a grid cannot walk {quoted(parameter.name)}; give it a step"
                    )
            values = sum(parameter.size for parameter in self.parameters)
            check_count(field, values, MAX_LISTED_VALUES, "values for a grid")
        elif algorithm.learns:
            lists = [p for p in self.parameters if isinstance(p, Choices) and not p.ordered]
            values = sum(parameter.size for parameter in lists)
            check_count(field, values, MAX_UNORDERED_VALUES, "values that are not numbers")


@dataclass(frozen=True)
class Problem:
    space: Space
    settings: Settings
    # Oldest first; only those within the space.
    trials: Sequence[Trial]
    count: int
    # How many points the caller has had before.
    issued: int
    # How many of those the request does not show.
    hidden: int = 0

    @cached_property
    def taken(self) -> frozenset[Point]:
        return frozenset(trial.point for trial in self.trials)

    def check_room(self, field: str) -> None:
        """Make sure that `count` new points exist and fit in a reply. `field` holds the count."""
        left = max(self.space.size - len(self.taken) - self.hidden, 0)
        if self.space.size and self.count > left:
            raise InvalidInputError(
                f"{field}: {self.count} points are wanted, but only {left} of the space's "
                f"{self.space.size} are untried; ask for fewer, or widen the space"
            )
        point_bytes = sum(
            len(p.name.encode()) + p.longest_value + _BYTES_PER_PAIR for p in self.space.parameters
        )
        check_count(field, self.count, _MAX_REPLY_BYTES // point_bytes, "points of this length")


def check_count(field: str, count: int, most: int, noun: str) -> None:
    if count < 0:
        raise InvalidInputError(f"{field}: {count} is negative; give 0 or more")
    if count > most:
        raise InvalidInputError(f"{field}: {count:,} {noun} are too many; the most is {most:,}")


def listed(name: str, values: Sequence[str], field: str) -> Choices:
    if not values:
        raise InvalidInputError(f"{field}: {quoted(name)} has no values; list at least one")
    return Choices(name, values)
