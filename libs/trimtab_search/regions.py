"""The part of a space that its rules allow, found by halving boxes until each is all in or out.

That finds the few allowed points among billions, counts them, and proves that there are none.
Where rules defeat it, the work is bounded, and the count is then an upper bound.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from trimtab_core.errors import InvalidInputError
from trimtab_search.dimensions import Choices, Dimension, Values
from trimtab_search.expressions import UNKNOWN, Condition, Expression, Span, between, span_of

_MAX_RULES = 32
# Work is counted in nodes of expressions, each of which takes about a microsecond.
_WORK_TO_COUNT = 200_000
# A search could use up a space this small, so more work goes into finding the whole of it.
_SPARSE, _FURTHER_ROUNDS = 1000, 10
_WORK_TO_FIND = 20_000
_WORK_FOR_NEXT_IN_ORDER = 20_000_000
_TRIES_TO_FIND_ANY = 20
_PLAIN_DRAWS = 50
# A continuous range is halved as if it had this many steps.
_CONTINUOUS_STEPS = 2**24

# The first and the last index on each axis.
_Box = tuple[tuple[int, int], ...]
# Gives the halves of a box in the order in which to look at them.
_Split = Callable[[_Box], Sequence[_Box]]


class _Axis:
    """A dimension's values by index, in rising order if they are numbers."""

    def __init__(self, dimension: Dimension) -> None:
        self._dimension = dimension
        self.size = _CONTINUOUS_STEPS + 1 if dimension.size == math.inf else int(dimension.size)
        self._listed = [*map(span_of, dimension.values)] if isinstance(dimension, Choices) else []
        self._is_numeric = all(span.ends for span in self._listed)
        if self._is_numeric:
            self._listed.sort()
        self.span = lru_cache(maxsize=1024)(self._span)

    def value(self, index: int) -> str:
        if self._listed:
            return self._listed[index].text or ""
        if self._dimension.size == math.inf:
            return self._dimension.at_position(index / _CONTINUOUS_STEPS)
        return self._dimension.at(index)

    def _span(self, first: int, last: int) -> Span:
        if first == last:
            return span_of(self.value(first))
        low, high = self.span(first, first).ends, self.span(last, last).ends
        if not (self._is_numeric and low and high):
            return UNKNOWN
        # Values that differ as text may be one number, and so this never counts as a single value.
        return between(low[0], high[1])._replace(text=None)


class Region:
    """What some conditions allow of some dimensions."""

    def __init__(
        self, dimensions: Mapping[str, Dimension], conditions: Sequence[Condition]
    ) -> None:
        self.dimensions = dimensions
        self._conditions = conditions
        self._axes = {name: _Axis(each) for name, each in dimensions.items()}
        self._whole = tuple((0, axis.size - 1) for axis in self._axes.values())
        self._cost = sum(each.cost for each in conditions) + 10 * len(dimensions)
        # What `survey` finds: allowed boxes with their running volume, and whether they are all.
        self._boxes: list[_Box] = []
        self._volumes: list[int] = []
        self._is_complete = False
        self.size: float = 0

    def survey(self, work: int) -> None:
        """Count the allowed configurations. Raises `InvalidInputError` if none is found."""
        rng, pending = random.Random(0), [self._whole]
        for _ in range(1 + _FURTHER_ROUNDS):
            if sum(map(_volume, self._boxes)) < _SPARSE:
                self._boxes += self._allowed_boxes(pending, self._by_chance(rng), work)
        self._is_complete = not pending
        self.size = sum(map(_volume, (*self._boxes, *pending)))
        if any(each.size == math.inf for each in self.dimensions.values()):
            self.size = math.inf
        for _ in range(_TRIES_TO_FIND_ANY if pending else 0):
            if not self._boxes and (found := self._find(self._by_chance(rng))):
                self._boxes = [found]
        if not self._boxes:
            rules = " and ".join(dict.fromkeys(repr(c.rule[:100]) for c in self._conditions))
            lack = "was found that meets" if pending else "meets"
            raise InvalidInputError(
                f"where: no configuration {lack} {rules}; loosen it, or change the parameters"
            )
        self._volumes = list(accumulate(map(_volume, self._boxes)))

    def broken_rule(self, values: Values) -> str | None:
        spans = {name: _cached_span_of(values[name]) for name in self.dimensions}
        return next((each.rule for each in self._conditions if not each.holds(spans)), None)

    def draw(self, rng: random.Random, *, evenly: bool) -> dict[str, str]:
        """An allowed configuration, on the dimensions' own scales unless it is to be `evenly`."""
        for _ in range(0 if evenly and self._is_complete else _PLAIN_DRAWS):
            values = {name: each.draw(rng) for name, each in self.dimensions.items()}
            if not self.broken_rule(values):
                return values
        box = None if self._is_complete else self._find(self._by_chance(rng))
        box = box or rng.choices(self._boxes, cum_weights=self._volumes)[0]
        return self._values([rng.randint(*ends) for ends in box])

    def near(self, values: Values) -> dict[str, str] | None:
        """An allowed configuration close to this one, if one is found."""
        wanted = [each.position(values[name]) for name, each in self.dimensions.items()]

        def place(axis: int, index: int) -> float:
            name = list(self._axes)[axis]
            return self.dimensions[name].position(self._axes[name].value(index))

        def distance(box: _Box) -> float:
            return sum(
                max(place(axis, first) - wanted[axis], wanted[axis] - place(axis, last), 0) ** 2
                for axis, (first, last) in enumerate(box)
            )

        def split(box: _Box) -> list[_Box]:
            return sorted(_halves(box, self._widest(box)), key=distance)

        if (box := self._find(split)) is None:
            return None
        while _volume(box) > 1:
            box = split(box)[0]
        return self._values([first for first, _ in box])

    def in_order(self) -> Iterator[dict[str, str]]:
        """Every allowed configuration. The last dimension changes fastest."""

        def split(box: _Box) -> Sequence[_Box]:
            axis = next(axis for axis, (first, last) in enumerate(box) if first < last)
            return _halves(box, axis)

        pending = [self._whole]
        while box := next(self._allowed_boxes(pending, split, _WORK_FOR_NEXT_IN_ORDER), None):
            while _volume(box) > 1:
                box, rest = split(box)
                pending.append(rest)
            yield self._values([first for first, _ in box])

    def _find(self, split: _Split) -> _Box | None:
        work = max(_WORK_TO_FIND, 2 * self._cost * _volume(self._whole).bit_length())
        return next(self._allowed_boxes([self._whole], split, work), None)

    def _allowed_boxes(self, pending: list[_Box], split: _Split, work: int) -> Iterator[_Box]:
        """Depth first. What is left in `pending` was not looked at before the work ran out."""
        while pending and work > 0:
            box, work = pending.pop(), work - self._cost
            pairs = zip(self._axes.items(), box, strict=True)
            spans = {name: axis.span(*ends) for (name, axis), ends in pairs}
            verdicts = {each.holds(spans) for each in self._conditions}
            if False in verdicts:
                continue
            if None in verdicts:
                pending += reversed(split(box))
            else:
                yield box

    def _by_chance(self, rng: random.Random) -> _Split:
        return lambda box: _halves(box, self._widest(box))[:: rng.choice((1, -1))]

    def _widest(self, box: _Box) -> int:
        """The axis whose ends differ by the largest ratio, as rules so often hold products.

        A list of words comes first, since it says nothing until it is split.
        """
        axes = list(self._axes.values())

        def width(axis: int) -> tuple[bool, float]:
            first, last = box[axis]
            return axes[axis].span(first, last) == UNKNOWN, (last - first) / (last + 1)

        return max(range(len(box)), key=width)

    def _values(self, indices: Sequence[int]) -> dict[str, str]:
        pairs = zip(self._axes.items(), indices, strict=True)
        return {name: axis.value(index) for (name, axis), index in pairs}


_cached_span_of = lru_cache(maxsize=4096)(span_of)


def conditions_of(dimensions: Mapping[str, Dimension], rules: Sequence[str]) -> list[Condition]:
    if len(rules) > _MAX_RULES:
        raise InvalidInputError(f"where: give at most {_MAX_RULES} rules")
    return [each for rule in rules for each in Expression(rule, dimensions, "where").conditions()]


@lru_cache(maxsize=16)
def regions_of(
    named: tuple[tuple[str, Dimension], ...], rules: tuple[str, ...]
) -> Sequence[Region]:
    """A surveyed region for each set of dimensions that the rules tie together."""
    conditions = conditions_of(dict(named), rules)
    groups: list[frozenset[str]] = []
    for condition in conditions:
        joined = condition.names.union(*(each for each in groups if each & condition.names))
        groups = [*(each for each in groups if not each <= joined), joined]
    regions = [
        Region(
            {name: each for name, each in named if name in group},
            [each for each in conditions if each.names <= group],
        )
        for group in groups
    ]
    for region in regions:
        region.survey(_WORK_TO_COUNT // len(regions))
    return regions


def _halves(box: _Box, axis: int) -> list[_Box]:
    first, last = box[axis]
    middle = (first + last) // 2
    return [(*box[:axis], ends, *box[axis + 1 :]) for ends in ((first, middle), (middle + 1, last))]


def _volume(box: _Box) -> int:
    return math.prod(last - first + 1 for first, last in box)
