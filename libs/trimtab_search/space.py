"""The configurations that a search may try. Values are text, and ranges step exactly."""

import itertools
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import NUMBER
from trimtab_core.units import parse_quantity
from trimtab_protos.trimtab.optimizer.v1 import Parameter

Values = Mapping[str, str]
Key = tuple[str, ...]

_MAX_CHOICES = 10_000
_MAX_VALUE_CHARACTERS = 4096
_MAX_STEPS = 10**15
_CONTINUOUS_DIGITS = 6
_RANDOM_DRAWS = 200
_EXACT = Context(prec=100)
_BOUNDED_NUMBER = re.compile(r"[+-]?(?:\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})(?:[eE][+-]?[0-2]?\d)?")
_FLAG = re.compile(rf"(--?[A-Za-z][\w.-]*[= ])({NUMBER})")


def magnitude(text: str) -> float | None:
    """The number in `16`, `2000Mi` or `--batch=16`, by which such values are ordered."""
    if match := _FLAG.fullmatch(text):
        text = match[2]
    if re.fullmatch(NUMBER, text):
        return float(text) if math.isfinite(float(text)) else None
    try:
        return float(parse_quantity(text, ""))
    except InvalidInputError:
        return None


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]

    @property
    def size(self) -> int:
        return len(self.values)

    @cached_property
    def by_magnitude(self) -> dict[float, str]:
        """In rising order, or empty if the choices have no order."""
        sizes = {size: text for text in self.values if (size := magnitude(text)) is not None}
        flags = {match[1] if (match := _FLAG.fullmatch(text)) else "" for text in self.values}
        return dict(sorted(sizes.items())) if len(sizes) == self.size and len(flags) == 1 else {}

    def at(self, index: int) -> str:
        return self.values[index]

    def draw(self, rng: random.Random) -> str:
        return rng.choice(self.values)

    def find(self, text: str) -> str | None:
        """The value as this dimension spells it, if it has it."""
        if text in self.values:
            return text
        return None if (size := magnitude(text)) is None else self.by_magnitude.get(size)


@dataclass(frozen=True)
class Range:
    low: Decimal
    high: Decimal
    # None for a continuous range.
    step: Decimal | None
    log: bool

    @property
    def size(self) -> float:
        if self.step is None:
            return math.inf
        return int(_EXACT.divide_int(_EXACT.subtract(self.high, self.low), self.step)) + 1

    def at(self, index: int) -> str:
        assert self.step is not None
        return _text(_EXACT.fma(index, self.step, self.low))

    def draw(self, rng: random.Random) -> str:
        low, high = float(self.low), float(self.high)
        if self.log:
            margin = 0.5 if self.step else 0
            return self.nearest(
                math.exp(rng.uniform(math.log(low - margin), math.log(high + margin)))
            )
        if self.step is None:
            return self.nearest(rng.uniform(low, high))
        return self.at(rng.randrange(int(self.size)))

    def nearest(self, number: float) -> str:
        if self.step is not None:
            index = round((Decimal(number) - self.low) / self.step)
            return self.at(min(max(index, 0), int(self.size) - 1))
        # Short enough to read, and long enough to tell a narrow range's values apart.
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = _CONTINUOUS_DIGITS + max(0, narrowness.adjusted())
        return _text(min(max(Decimal(f"{number:.{digits}g}"), self.low), self.high))

    def find(self, text: str) -> str | None:
        if not _BOUNDED_NUMBER.fullmatch(text) or not self.low <= Decimal(text) <= self.high:
            return None
        if self.step and _EXACT.remainder(_EXACT.subtract(Decimal(text), self.low), self.step):
            return None
        return _text(Decimal(text))


Dimension = Choices | Range


def dimension_of(parameter: Parameter, field: str) -> Dimension:
    if parameter.choices:
        if parameter.low or parameter.high or parameter.step or parameter.log:
            raise InvalidInputError(f"{field}: give choices or a range, not both")
        if len(parameter.choices) > _MAX_CHOICES:
            raise InvalidInputError(f"{field}: list at most {_MAX_CHOICES} values, or use a range")
        for text in parameter.choices:
            check_value(text, field)
        return Choices(tuple(dict.fromkeys(parameter.choices)))
    if not (parameter.low or parameter.high):
        raise InvalidInputError(f"{field}: it has no values; give choices or a range")
    low, high = decimal(parameter.low, field), decimal(parameter.high, field)
    step = decimal(parameter.step, field) if parameter.step else None
    if low > high:
        raise InvalidInputError(f"{field}: min {low} exceeds max {high}; swap them or lower min")
    if step is not None and step <= 0:
        raise InvalidInputError(f"{field}: the step is {step}; it must be above 0")
    if parameter.log and (low <= 0 or step not in (None, 1) or (step and low != int(low))):
        raise InvalidInputError(f"{field}: a log range must start above 0, and takes no step")
    if low == high:
        return Choices((_text(low),))
    found = Range(low, high, step, parameter.log)
    if step is not None and found.size > _MAX_STEPS:
        raise InvalidInputError(f"{field}: the step is too fine; use a continuous range")
    return found


def check_value(text: str, field: str) -> None:
    if "\0" in text or len(text) > _MAX_VALUE_CHARACTERS:
        raise InvalidInputError(
            f"{field}: a value must have at most {_MAX_VALUE_CHARACTERS} characters, and no NUL"
        )


def decimal(text: str, field: str) -> Decimal:
    if not (text.isascii() and _BOUNDED_NUMBER.fullmatch(text)):
        raise InvalidInputError(
            f"{field}: {text[:60]!r} is not a number of at most 18 digits, such as 8 or 0.25"
        )
    return Decimal(text)


def _text(number: Decimal) -> str:
    return f"{_EXACT.normalize(number):f}" if number else "0"


class Space:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.dimensions = {p.name: dimension_of(p, f"param {p.name}") for p in parameters}

    @property
    def size(self) -> float:
        sizes = [dimension.size for dimension in self.dimensions.values()]
        return math.inf if math.inf in sizes else math.prod(sizes)

    def key(self, values: Values) -> Key:
        return tuple(values[name] for name in self.dimensions)

    def holds(self, values: Values) -> bool:
        return all(each.find(values[name]) is not None for name, each in self.dimensions.items())

    def grid(self, *, as_morphling: bool) -> Iterator[dict[str, str]]:
        """The last parameter changes fastest. Morphling sorts names and values as text first."""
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
        for _ in range(_RANDOM_DRAWS):
            values = {name: dimension.draw(rng) for name, dimension in self.dimensions.items()}
            if self.key(values) not in taken:
                return values
        # So many draws miss only in a space that is nearly spent, and so small enough to list.
        if self.size > 100 * len(taken):
            return None
        left = [values for values in self.grid(as_morphling=False) if self.key(values) not in taken]
        return rng.choice(left) if left else None

    def largest(self) -> dict[str, str]:
        """The configuration that asks for the most, where its values are amounts."""
        return {name: extremes(dimension)[-1] for name, dimension in self.dimensions.items()}


def extremes(dimension: Dimension) -> list[str]:
    """All choices, or enough of a range to stand for it; the largest comes last."""
    if isinstance(dimension, Choices):
        return sorted(dimension.values, key=lambda text: magnitude(text) or 0)
    if dimension.step is None:
        middle = dimension.nearest(
            float(dimension.low) + float(dimension.high - dimension.low) / math.e
        )
        return [_text(dimension.low), middle, _text(dimension.high)]
    last = int(dimension.size) - 1
    return [dimension.at(index) for index in (0, min(1, last), last)]
