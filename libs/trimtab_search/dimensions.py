"""The values that one parameter may take. Values are text, and ranges step exactly.

A *position* runs from 0 to 1 along a dimension, on its own scale, so that one algorithm can serve
lists, stepped ranges and continuous ranges.
"""

import math
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property
from statistics import NormalDist

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import NUMBER
from trimtab_core.units import parse_quantity
from trimtab_protos.trimtab.optimizer.v1 import Parameter

Values = Mapping[str, str]

_MAX_CHOICES = 10_000
_MAX_VALUE_CHARACTERS = 4096
_MAX_STEPS = 10**15
_CONTINUOUS_DIGITS = 6
# Enough digits for any sum of the numbers that a user or a controller may give.
_EXACT = Context(prec=400)
_BELL = NormalDist(0.5, 1 / 6)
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
    """A list. Numbers, quantities (`2Gi`) and one flag's values (`--batch=8`) have an order."""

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

    @property
    def is_ordered(self) -> bool:
        return bool(self.by_magnitude)

    @cached_property
    def in_order(self) -> tuple[str, ...]:
        """By magnitude if they have an order, and else as they were given."""
        return tuple(self.by_magnitude.values()) or self.values

    def at(self, index: int) -> str:
        return self.values[index]

    def index_of(self, value: str) -> int:
        """The value's place in `in_order`."""
        return self._indices[value]

    def at_position(self, position: float) -> str:
        return self.in_order[_index_at(position, self.size)]

    def position(self, value: str) -> float:
        return (self.index_of(value) + 0.5) / self.size

    def quantile(self, share: float) -> str:
        return self.at_position(share)

    def draw(self, rng: random.Random) -> str:
        return rng.choice(self.values)

    def find(self, text: str) -> str | None:
        """The value as this dimension spells it, if it has it."""
        if text in self._indices:
            return text
        return None if (size := magnitude(text)) is None else self.by_magnitude.get(size)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.in_order)}


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, which are never listed."""

    low: Decimal
    high: Decimal
    # None for a continuous range.
    step: Decimal | None
    log: bool = False
    # Whether random values favour the middle of the range.
    bell: bool = False
    # Whether a continuous range's values are cut to a few digits, for people to read.
    rounded: bool = True

    is_ordered = True

    @cached_property
    def size(self) -> float:
        if self.step is None:
            return math.inf
        return int(_EXACT.divide_int(_EXACT.subtract(self.high, self.low), self.step)) + 1

    @property
    def is_evenly_stepped(self) -> bool:
        return self.step is not None and not self.log

    def at(self, index: int) -> str:
        assert self.step is not None
        return _text(_EXACT.fma(index, self.step, self.low))

    def index_of(self, value: str) -> int:
        return round(self.steps_to(Decimal(value)))

    def steps_to(self, number: Decimal) -> Decimal:
        assert self.step is not None
        return _EXACT.divide(_EXACT.subtract(number, self.low), self.step)

    def at_position(self, position: float) -> str:
        if self.is_evenly_stepped:
            return self.at(_index_at(position, int(self.size)))
        start, end = self._scale
        scaled = start + (end - start) * min(max(position, 0), 1)
        return self.nearest(math.exp(scaled) if self.log else scaled)

    def position(self, value: str) -> float:
        if self.is_evenly_stepped:
            return (self.index_of(value) + 0.5) / self.size
        start, end = self._scale
        scaled = math.log(float(value)) if self.log else float(value)
        return min(max((scaled - start) / (end - start or 1), 0), 1)

    def quantile(self, share: float) -> str:
        """The value that this share of random values lies below."""
        if self.bell:
            share = _BELL.inv_cdf(_BELL.cdf(0) + share * (_BELL.cdf(1) - _BELL.cdf(0)))
        return self.at_position(share)

    def draw(self, rng: random.Random) -> str:
        if self.is_evenly_stepped and not self.bell:
            return self.at(rng.randrange(int(self.size)))
        return self.quantile(rng.random())

    def nearest(self, number: float) -> str:
        if self.step is not None:
            index = round(self.steps_to(Decimal(number)))
            return self.at(min(max(index, 0), int(self.size) - 1))
        if not self.rounded:
            # Adding zero turns -0.0 into 0.0.
            return repr(min(max(number, float(self.low)), float(self.high)) + 0.0)
        # Short enough to read, and long enough to tell a narrow range's values apart.
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = _CONTINUOUS_DIGITS + max(0, narrowness.adjusted())
        return _text(min(max(Decimal(f"{number:.{digits}g}"), self.low), self.high))

    def find(self, text: str) -> str | None:
        """The value as this dimension spells it, if it has it."""
        if not _BOUNDED_NUMBER.fullmatch(text) or not self.low <= Decimal(text) <= self.high:
            return None
        if self.step and _EXACT.remainder(_EXACT.subtract(Decimal(text), self.low), self.step):
            return None
        return _text(Decimal(text))

    @cached_property
    def _scale(self) -> tuple[float, float]:
        """The numbers at positions 0 and 1, or their logarithms."""
        low, high = float(self.low), float(self.high)
        if self.step is not None:
            # Widened, or the ends would be drawn half as often as their neighbours.
            half = float(self.step) / 2
            low, high = max(low - half, low / 2), float(self.at(int(self.size) - 1)) + half
        return (math.log(low), math.log(high)) if self.log else (low, high)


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


def draw_evenly(dimension: Dimension, rng: random.Random) -> str:
    if dimension.size == math.inf:
        return dimension.draw(rng)
    return dimension.at(rng.randrange(int(dimension.size)))


def _index_at(position: float, size: int) -> int:
    return min(max(int(position * size), 0), size - 1)


def _text(number: Decimal) -> str:
    return f"{_EXACT.normalize(number):f}" if number else "0"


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
