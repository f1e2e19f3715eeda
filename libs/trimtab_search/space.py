"""The configurations that a search may try: a value of each dimension, within the rules."""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from trimtab_protos.trimtab.optimizer.v1 import Parameter
from trimtab_search.dimensions import (
    Choices,
    Dimension,
    Range,
    Values,
    check_value,
    decimal,
    dimension_of,
    draw_evenly,
    extremes,
    magnitude,
)
from trimtab_search.regions import Region, conditions_of, regions_of

__all__ = [
    "Choices",
    "Dimension",
    "Key",
    "Range",
    "Space",
    "Values",
    "check_value",
    "decimal",
    "dimension_of",
    "extremes",
    "magnitude",
]

Key = tuple[str, ...]

_RANDOM_DRAWS = 200
# With this many even draws for each taken configuration, the last free one is all but sure to come.
_EVEN_DRAWS_EACH = 40


class Space:
    """Named dimensions. A configuration has a value of each, and meets every rule.

    A rule is an expression such as `a * b <= 64`. Rules that leave nothing are refused.
    """

    def __init__(self, parameters: Sequence[Parameter], rules: Sequence[str] = ()) -> None:
        self.dimensions = {p.name: dimension_of(p, f"param {p.name}") for p in parameters}
        self.rules = tuple(rules)
        self._regions = regions_of(tuple(self.dimensions.items()), self.rules) if rules else ()
        self._ruled = {name for region in self._regions for name in region.dimensions}

    @classmethod
    def of(cls, dimensions: Mapping[str, Dimension]) -> "Space":
        space = cls([])
        space.dimensions.update(dimensions)
        return space

    @property
    def size(self) -> float:
        """Under rules that are too hard to count by, it may be too high."""
        sizes = [each.size for name, each in self.dimensions.items() if name not in self._ruled]
        sizes += [region.size for region in self._regions]
        return math.inf if math.inf in sizes else math.prod(sizes)

    def key(self, values: Values) -> Key:
        return tuple(values[name] for name in self.dimensions)

    def holds(self, values: Values) -> bool:
        found = (each.find(values[name]) for name, each in self.dimensions.items())
        return None not in found and self.allows(values)

    def allows(self, values: Values) -> bool:
        return self.broken_rule(values) is None

    def broken_rule(self, values: Values) -> str | None:
        """The first rule that the values break. They need not lie within the dimensions."""
        return next(filter(None, (region.broken_rule(values) for region in self._regions)), None)

    def within_rules(self, values: Values) -> dict[str, str]:
        """The configuration, with the values that break a rule moved to allowed ones nearby.

        Where none is found they stay, so the result must still be checked.
        """
        moved = dict(values)
        for region in self._regions:
            if region.broken_rule(values):
                moved |= region.near(values) or {}
        return moved

    def at(self, positions: Iterable[float]) -> dict[str, str]:
        pairs = zip(self.dimensions.items(), positions, strict=True)
        return {name: each.at_position(position) for (name, each), position in pairs}

    def positions(self, values: Values) -> list[float]:
        return [each.position(values[name]) for name, each in self.dimensions.items()]

    def grid(self, *, as_morphling: bool) -> Iterator[dict[str, str]]:
        """The last parameter changes fastest. Morphling sorts names and values as text first."""
        if self.rules:
            yield from self._as_one_region().in_order()
            return
        columns = {
            name: [dimension.at(index) for index in range(int(dimension.size))]
            for name, dimension in self.dimensions.items()
        }
        if as_morphling:
            columns = {name: sorted(columns[name]) for name in sorted(columns)}
        for row in itertools.product(*columns.values()):
            yield dict(zip(columns, row, strict=True))

    def draw_new(self, rng: random.Random, taken: Collection[Key]) -> dict[str, str] | None:
        """A random configuration that is not taken. None if there is none left."""
        for attempt in range(_RANDOM_DRAWS + _EVEN_DRAWS_EACH * len(taken)):
            # The last values of a log or bell-shaped range may be too rare to wait for.
            evenly = attempt >= _RANDOM_DRAWS
            values = {
                name: draw_evenly(each, rng) if evenly else each.draw(rng)
                for name, each in self.dimensions.items()
            }
            for region in self._regions:
                values |= region.draw(rng, evenly=evenly)
            if self.key(values) not in taken:
                return values
        return None

    def draws(self, rng: random.Random, taken: Collection[Key]) -> Iterator[dict[str, str]]:
        """`draw_new` until none is left. The caller adds to `taken` those that it accepts."""
        return iter(lambda: self.draw_new(rng, taken), None)

    def largest(self) -> dict[str, str]:
        """The configuration that asks for the most, where its values are amounts."""
        values = {name: extremes(dimension)[-1] for name, dimension in self.dimensions.items()}
        return self.within_rules(values)

    def _as_one_region(self) -> Region:
        return Region(self.dimensions, conditions_of(self.dimensions, self.rules))
