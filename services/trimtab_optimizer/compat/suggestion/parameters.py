"""Parameters as both APIs carry them: every value is text.

A *position* runs from 0 to 1 along a parameter, on its own scale, so that one algorithm can serve
lists, stepped ranges and continuous ranges.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction
from functools import cached_property
from statistics import NormalDist

from trimtab_search import space

_NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,2})?"
)
# Enough digits for any sum of numbers that `_NUMBER` admits.
_EXACT = Context(prec=400)
_BELL = NormalDist(0.5, 1 / 6)


class Parameter(ABC):
    name: str
    # How many values there are; 0 for a continuous range.
    size: int
    # Whether random values favour the middle of the range.
    bell = False

    @abstractmethod
    def find(self, text: str) -> str | None:
        """This parameter's own spelling of a value; None if it is not one of its values."""

    @abstractmethod
    def at(self, position: float) -> str:
        """The value nearest to a position."""

    @abstractmethod
    def position(self, value: str) -> float: ...

    @property
    @abstractmethod
    def longest_value(self) -> int:
        """In bytes, roughly."""

    def quantile(self, share: float) -> str:
        """The value that this share of random values lies below."""
        if self.bell:
            share = _BELL.inv_cdf(_BELL.cdf(0) + share * (_BELL.cdf(1) - _BELL.cdf(0)))
        return self.at(share)


class Finite(Parameter):
    @abstractmethod
    def value(self, index: int) -> str: ...

    @abstractmethod
    def index(self, value: str) -> int: ...

    def at(self, position: float) -> str:
        return self.value(min(max(int(position * self.size), 0), self.size - 1))

    def position(self, value: str) -> float:
        return (self.index(value) + 0.5) / self.size


class Choices(Finite):
    """A list. Numbers, quantities (`2Gi`) and flags (`--batch=8`) are kept in ascending order."""

    def __init__(self, name: str, values: Sequence[str]) -> None:
        self.name = name
        distinct = tuple(dict.fromkeys(values))
        # Empty unless each value has a magnitude of its own.
        self.ordered = space.Choices(distinct).by_magnitude
        self.values = list(self.ordered.values() or distinct)
        self.size = len(self.values)
        self._indices = {value: index for index, value in enumerate(self.values)}

    def find(self, text: str) -> str | None:
        if text in self._indices:
            return text
        magnitude = space.magnitude(text)
        return None if magnitude is None else self.ordered.get(magnitude)

    def value(self, index: int) -> str:
        return self.values[index]

    def index(self, value: str) -> int:
        return self._indices[value]

    @property
    def longest_value(self) -> int:
        return max(len(value.encode()) for value in self.values)


class Steps(Finite):
    """`low`, `low + step` and so on up to `high`, in exact decimal arithmetic, and never listed."""

    def __init__(
        self, name: str, low: Decimal, high: Decimal, step: Decimal, *, log: bool, bell: bool
    ) -> None:
        self.name, self.low, self.step, self.log, self.bell = name, low, step, log, bell
        self.size = (Fraction(high) - Fraction(low)) // Fraction(step) + 1

    def find(self, text: str) -> str | None:
        if (number := as_number(text)) is None:
            return None
        steps = self._steps_to(number)
        index = round(steps)
        # Another algorithm may have made the value in floating point.
        on_a_step = abs(steps - index) < Decimal("1e-6")
        return self.value(index) if on_a_step and 0 <= index < self.size else None

    def value(self, index: int) -> str:
        return f"{_EXACT.normalize(_EXACT.fma(index, self.step, self.low)):f}"

    def index(self, value: str) -> int:
        return round(self._steps_to(Decimal(value)))

    def at(self, position: float) -> str:
        if not self.log:
            return super().at(position)
        index = round(self._steps_to(Decimal(self._log_scale.number(position))))
        return self.value(min(max(index, 0), self.size - 1))

    def position(self, value: str) -> float:
        return self._log_scale.position(value) if self.log else super().position(value)

    @property
    def longest_value(self) -> int:
        return len(f"{self.low:f}{self.step:f}{self.size}")

    def _steps_to(self, number: Decimal) -> Decimal:
        return _EXACT.divide(_EXACT.subtract(number, self.low), self.step)

    @cached_property
    def _log_scale(self) -> "Interval":
        # Widened, or the ends would be drawn half as often as their neighbours.
        low, half = float(self.low), float(self.step) / 2
        high = float(self.value(self.size - 1)) + half
        return Interval(self.name, max(low - half, low / 2), high, log=True, bell=False)


class Interval(Parameter):
    size = 0

    def __init__(self, name: str, low: float, high: float, *, log: bool, bell: bool) -> None:
        self.name, self.low, self.high, self.log, self.bell = name, low, high, log, bell
        self._origin = self._scaled(low)
        self._span = (self._scaled(high) - self._origin) or 1.0

    def find(self, text: str) -> str | None:
        try:
            number = float(text)
        except ValueError:
            return None
        return repr(number + 0.0) if self.low <= number <= self.high else None

    def number(self, position: float) -> float:
        scaled = self._origin + min(max(position, 0), 1) * self._span
        return min(max(math.exp(scaled) if self.log else scaled, self.low), self.high)

    def at(self, position: float) -> str:
        return repr(self.number(position) + 0.0)

    def position(self, value: str) -> float:
        return min(max((self._scaled(float(value)) - self._origin) / self._span, 0), 1)

    @property
    def longest_value(self) -> int:
        return 24

    def _scaled(self, number: float) -> float:
        return math.log(number) if self.log else number


def as_number(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text.strip()) else None
