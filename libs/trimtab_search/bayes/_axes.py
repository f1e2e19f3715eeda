"""One parameter, as the models see it.

An axis holds each value as a *code*: the number itself if the values are ordered, else the index
of the choice. Equal values have identical codes, so configurations can be compared as bytes.
"""

import math
from abc import ABC, abstractmethod
from decimal import Decimal
from enum import IntEnum, auto
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Indices: TypeAlias = NDArray[np.intp]

# How far a power of two lies from the other sizes, in a coordinate of its own.
POWER_OF_TWO_STEP = 0.4
# A list of whole numbers that reaches this holds sizes, as of a batch or a block.
_LEAST_SIZE = 32
# Whole numbers that span this ratio, as 1 to 64 threads do, act by their ratios.
_WIDE_RATIO = 16


class Column(IntEnum):
    """What a coordinate stands for."""

    RANGE = auto()
    PAIR = auto()
    """Two numbers."""
    FLAG = auto()
    """Two choices without an order."""
    CHOICE = auto()
    POWER_OF_TWO = auto()


class Axis(ABC):
    size: float
    """How many values there are; infinite for a continuous range."""

    @property
    @abstractmethod
    def columns(self) -> list[Column]:
        """The coordinates that `embed` gives."""

    @abstractmethod
    def encode(self, value: object) -> float:
        """The code of a value, which may lie outside the axis; NaN if it has no place at all."""

    @abstractmethod
    def decode(self, code: float) -> Any:
        """The value to hand to Optuna."""

    @abstractmethod
    def levels(self, indices: Indices) -> Floats:
        """The codes of the values with these indices. Only for a finite axis."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """Random codes, evenly spread on the scale of the axis."""

    @abstractmethod
    def move(self, codes: Floats, reach: Floats, rng: np.random.Generator) -> Floats:
        """Random codes near the given ones; `reach` is a share of the whole axis."""

    @abstractmethod
    def nearest(self, codes: Floats) -> Floats:
        """The closest codes that belong to the axis."""

    @abstractmethod
    def embed(self, codes: Floats) -> Floats:
        """Coordinates centred on zero, in which the ends of the axis are one apart."""


class _OrderedAxis(Axis):
    def __init__(self, low: float, high: float, *, log: bool) -> None:
        self._low, self._high, self._log = low, high, log
        self._origin = math.log(low) if log else low
        self._span = ((math.log(high) if log else high) - self._origin) or 1.0

    @property
    def columns(self) -> list[Column]:
        if self.size > 2:
            return [Column.RANGE]
        return [Column.FLAG if (self._low, self._high) == (0, 1) else Column.PAIR]

    @abstractmethod
    def _at(self, positions: Floats) -> Floats:
        """The codes closest to these positions, where 0 and 1 are the ends of the axis."""

    def _positions(self, codes: Floats) -> Floats:
        return ((np.log(codes) if self._log else codes) - self._origin) / self._span

    def encode(self, value: object) -> float:
        number = _as_number(value)
        # Adding zero turns -0.0, which has other bytes, into 0.0.
        return math.nan if self._log and number <= 0 else number + 0.0

    def move(self, codes: Floats, reach: Floats, rng: np.random.Generator) -> Floats:
        steps = np.maximum(reach, 1 / self.size) * rng.standard_normal(len(codes))
        return self._at(self._positions(codes) + steps)

    def nearest(self, codes: Floats) -> Floats:
        return self._at(self._positions(codes))

    def embed(self, codes: Floats) -> Floats:
        centred = self._positions(codes) - 0.5
        # A value from a far wider range must not dominate the trend terms.
        return np.where(np.isnan(centred), 0.0, centred).clip(-1.5, 1.5)[:, None]


class _Range(_OrderedAxis):
    def __init__(self, distribution: IntDistribution | FloatDistribution) -> None:
        low, high = distribution.low, distribution.high
        self._integral = isinstance(distribution, IntDistribution)
        is_wide_count = self._integral and 0 < low * _WIDE_RATIO <= high
        super().__init__(low, high, log=distribution.log or is_wide_count)
        self._step = distribution.step or (1.0 if distribution.single() else 0.0)
        self.size = round((self._high - self._low) / self._step) + 1 if self._step else math.inf

    def encode(self, value: object) -> float:
        code = super().encode(value)
        if self._step and not math.isnan(code):
            steps = (code - self._low) / self._step
            if abs(steps - round(steps)) < 1e-6:
                return float(self._low) + round(steps) * float(self._step)
        return code

    def decode(self, code: float) -> Any:
        if self._step and not self._integral:
            # 0.1 + 2 * 0.1 should reach a command line as 0.3.
            steps = round((code - self._low) / self._step)
            code = float(Decimal(str(self._low)) + steps * Decimal(str(self._step)))
        return min(max(round(code) if self._integral else code, self._low), self._high)

    def levels(self, indices: Indices) -> Floats:
        return float(self._low) + indices * float(self._step)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        margin = 0.5 / max(self.size - 1, 1)
        return self._at(rng.uniform(-margin, 1 + margin, count))

    def _at(self, positions: Floats) -> Floats:
        scaled = self._origin + positions * self._span
        with np.errstate(over="ignore"):
            return self.nearest(np.exp(scaled) if self._log else scaled)

    def nearest(self, codes: Floats) -> Floats:
        values: Floats = codes.clip(self._low, self._high)
        if not self._step:
            return values
        return float(self._low) + np.rint((values - self._low) / self._step) * float(self._step)


class _NumericChoices(_OrderedAxis):
    def __init__(self, choices: tuple[Any, ...]) -> None:
        self._choice_of = {float(choice) + 0.0: choice for choice in reversed(choices)}
        self._codes = np.array(sorted(self._choice_of))
        # Sizes, counts and rates act by their ratios.
        super().__init__(self._codes[0], self._codes[-1], log=bool(self._codes[0] > 0))
        positions = self._positions(self._codes)
        self._borders = (positions[1:] + positions[:-1]) / 2
        self.size = len(self._codes)
        powers = _is_power_of_two(self._codes)
        holds_sizes = self._codes[-1] >= _LEAST_SIZE and not (self._codes % 1).any()
        self._marks_powers = bool(holds_sizes and self.size > 2 and 1 < powers.sum() < self.size)

    @property
    def columns(self) -> list[Column]:
        return super().columns + [Column.POWER_OF_TWO] * self._marks_powers

    def embed(self, codes: Floats) -> Floats:
        position = super().embed(codes)
        if not self._marks_powers:
            return position
        return np.column_stack([position, POWER_OF_TWO_STEP * (_is_power_of_two(codes) - 0.5)])

    def decode(self, code: float) -> Any:
        return self._choice_of[code]

    def levels(self, indices: Indices) -> Floats:
        return self._codes[indices]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self._codes[rng.integers(len(self._codes), size=count)]

    def _at(self, positions: Floats) -> Floats:
        return self._codes[np.searchsorted(self._borders, positions)]


class _UnorderedChoices(Axis):
    def __init__(self, choices: tuple[Any, ...]) -> None:
        self._choices: list[Any] = []
        for choice in choices:
            if math.isnan(self.encode(choice)):
                self._choices.append(choice)
        self.size = len(self._choices)

    @property
    def columns(self) -> list[Column]:
        return [Column.FLAG if self.size == 2 else Column.CHOICE] * len(self._choices)

    def encode(self, value: object) -> float:
        for index, choice in enumerate(self._choices):
            if choice == value or (choice != choice and value != value):
                return float(index)
        return math.nan

    def decode(self, code: float) -> Any:
        return self._choices[int(code)]

    def levels(self, indices: Indices) -> Floats:
        return indices.astype(np.float64)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return rng.integers(len(self._choices), size=count).astype(np.float64)

    def move(self, codes: Floats, reach: Floats, rng: np.random.Generator) -> Floats:
        return self.draw(len(codes), rng)

    def nearest(self, codes: Floats) -> Floats:
        return codes

    def embed(self, codes: Floats) -> Floats:
        one_hot = codes[:, None] == np.arange(len(self._choices))
        coordinates: Floats = (one_hot - 1 / self.size) * math.sqrt(0.5)
        return coordinates


def axis_for(name: str, distribution: BaseDistribution) -> Axis:
    if isinstance(distribution, CategoricalDistribution):
        choices = tuple(distribution.choices)
        ordered = all(not isinstance(c, bool) and _as_number(c) == c for c in choices)
        return _NumericChoices(choices) if ordered else _UnorderedChoices(choices)
    if not isinstance(distribution, IntDistribution | FloatDistribution):
        raise TypeError(
            f"search_space[{name!r}]: {distribution!r} is not a distribution; use Optuna's "
            "IntDistribution, FloatDistribution or CategoricalDistribution"
        )
    if not math.isfinite(distribution.high - distribution.low):
        raise ValueError(f"search_space[{name!r}]: the range is unbounded; give finite ends")
    return _Range(distribution)


def _is_power_of_two(numbers: Floats) -> Flags:
    return np.asarray(np.frexp(numbers)[0] == 0.5)


def _as_number(value: object) -> float:
    if isinstance(value, int | float | Real) and math.isfinite(value):
        return float(value)
    return math.nan
