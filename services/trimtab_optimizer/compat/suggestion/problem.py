"""What both APIs ask, in one form, and the limits on it: given these trials, what comes next?"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.compat.suggestion.settings import Settings, quoted
from trimtab_search.algorithms import GRID, Algorithm
from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.search import Search
from trimtab_search.space import Choices, Dimension, Space, Values

# The APIs take no token, so no request may cost more than these allow.
MAX_PARAMETERS = 100
MAX_LISTED_VALUES = 100_000
MAX_TRIALS = 20_000
MAX_POINTS = 1000
MAX_SETTINGS = 100
_MAX_UNORDERED_VALUES = 1000
_MODELLED_TRIALS = 1000
# The most that a gRPC client accepts by default.
_MAX_REPLY_BYTES = 4 * 2**20
_BYTES_PER_PAIR = 12
_LONGEST_FLOAT = 24
_NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,2})?"
)


@dataclass(frozen=True)
class Request:
    space: Space
    settings: Settings
    maximize: bool
    # Oldest first; only those within the space.
    trials: Sequence[Observation]
    count: int
    # How many points the caller has had before.
    issued: int
    # How many of those the request does not show.
    hidden: int = 0

    def check_room(self, field: str) -> None:
        """Make sure that `count` new points exist and fit in a reply. `field` holds the count."""
        if (size := self.space.size) < math.inf:
            taken = {self.space.key(trial.values) for trial in self.trials}
            if self.count > (left := max(size - len(taken) - self.hidden, 0)):
                raise InvalidInputError(
                    f"{field}: {self.count} points are wanted, but only {left} of the space's "
                    f"{size} are untried; ask for fewer, or widen the space"
                )
        point_bytes = sum(
            len(name.encode()) + _longest_value(dimension) + _BYTES_PER_PAIR
            for name, dimension in self.space.dimensions.items()
        )
        check_count(field, self.count, _MAX_REPLY_BYTES // point_bytes, "points of this length")

    def answer(self, out_of_time: Callable[[], bool]) -> list[dict[str, str]]:
        problem = Problem(
            self.space,
            [self.maximize],
            seed=self.settings.seed,
            startup_trials=self.settings.startup_trials,
            as_morphling=True,
            hidden=self.hidden,
            most_modelled=_MODELLED_TRIALS,
        )
        search = Search(self.settings.algorithm.name, problem)
        return search.suggest(self.trials, self.count, issued=self.issued, out_of_time=out_of_time)


def checked_space(
    parameters: Iterable[tuple[str, Dimension]], algorithm: Algorithm, field: str
) -> Space:
    """The parameters sorted by name. `field` is where the request keeps them."""
    dimensions: dict[str, Dimension] = {}
    for name, dimension in sorted(parameters, key=lambda pair: pair[0]):
        if not name:
            raise InvalidInputError(f"{field}: a parameter has no name; give each one")
        if name in dimensions:
            raise InvalidInputError(f"{field}: {quoted(name)} appears twice; keep one")
        dimensions[name] = dimension
    if not dimensions:
        raise InvalidInputError(f"{field}: there are none; give at least one parameter")
    if algorithm.name == GRID:
        for name, dimension in dimensions.items():
            if dimension.size == math.inf:
                raise InvalidInputError(
                    f"{field}: a grid cannot walk {quoted(name)}; give it a step"
                )
        values = sum(int(each.size) for each in dimensions.values())
        check_count(field, values, MAX_LISTED_VALUES, "values for a grid")
    elif algorithm.learns:
        values = sum(int(each.size) for each in dimensions.values() if not each.is_ordered)
        check_count(field, values, _MAX_UNORDERED_VALUES, "values that are not numbers")
    return Space.of(dimensions)


def listed(name: str, values: Sequence[str], field: str) -> Choices:
    if not values:
        raise InvalidInputError(f"{field}: {quoted(name)} has no values; list at least one")
    return Choices(tuple(dict.fromkeys(values)))


def recognised(space: Space, given: Mapping[str, str]) -> Values | None:
    """A trial's values as the space spells them. None if it is from another, as after an edit."""
    values = {}
    for name, dimension in space.dimensions.items():
        if name not in given or (value := _spelling(dimension, given[name])) is None:
            return None
        values[name] = value
    return values


def finished(values: Values, objective: float) -> Observation:
    if not math.isfinite(objective):
        return Observation(values, Outcome.FAILED)
    return Observation(values, Outcome.MEASURED, (objective,))


def as_number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text.strip()) else None


def check_count(field: str, count: int, most: int, noun: str) -> None:
    if count < 0:
        raise InvalidInputError(f"{field}: {count} is negative; give 0 or more")
    if count > most:
        raise InvalidInputError(f"{field}: {count:,} {noun} are too many; the most is {most:,}")


def _spelling(dimension: Dimension, text: str) -> str | None:
    """Another algorithm may have made the value in floating point, so it need not be exact."""
    if isinstance(dimension, Choices):
        return dimension.find(text)
    if dimension.step is None:
        try:
            value = float(text)
        except ValueError:
            return None
        is_inside = float(dimension.low) <= value <= float(dimension.high)
        return dimension.nearest(value) if is_inside else None
    if (number := as_number(text)) is None:
        return None
    steps = dimension.steps_to(number)
    index = round(steps)
    is_on_a_step = abs(steps - index) < Decimal("1e-6") and 0 <= index < dimension.size
    return dimension.at(index) if is_on_a_step else None


def _longest_value(dimension: Dimension) -> int:
    """In bytes, roughly."""
    if isinstance(dimension, Choices):
        return max(len(value.encode()) for value in dimension.values)
    if dimension.step is None:
        return _LONGEST_FLOAT
    return len(f"{dimension.low:f}{dimension.step:f}{dimension.size}")
