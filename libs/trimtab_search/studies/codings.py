"""Two ways to show a dimension to Optuna, whose values are numbers where ours are text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from trimtab_search.space import Choices, Dimension, Range, magnitude

_LARGEST_EXACT_INTEGER = 2**53
# Optuna checks steps in floating point, and refuses values that have more digits than this.
_STEPPED_DIGITS = 7


@dataclass(frozen=True)
class Coding:
    distribution: BaseDistribution
    encode: Callable[[str], Any]
    decode: Callable[[Any], str]


def by_value(dimension: Dimension) -> Coding:
    """Each amount as the number that it stands for, so `2Gi` is 2147483648."""
    if isinstance(dimension, Range):
        distribution = _distribution_of(dimension)
        is_whole = isinstance(distribution, IntDistribution)
        encode = (lambda text: int(float(text))) if is_whole else float
        return Coding(distribution, encode, dimension.nearest)
    if not dimension.is_ordered:
        return Coding(CategoricalDistribution(dimension.values), str, str)
    numbers = CategoricalDistribution([_tidy(number) for number in dimension.by_magnitude])
    return Coding(
        numbers, lambda text: _tidy(magnitude(text) or 0), dimension.by_magnitude.__getitem__
    )


def by_order(dimension: Dimension) -> Coding:
    """Each amount as its place among the others, as Optuna's samplers see no order in choices."""
    if isinstance(dimension, Choices):
        if not dimension.is_ordered:
            return by_value(dimension)
        indices = IntDistribution(0, dimension.size - 1)
        return Coding(indices, dimension.index_of, dimension.in_order.__getitem__)
    if dimension.is_evenly_stepped:
        return Coding(IntDistribution(0, int(dimension.size) - 1), dimension.index_of, dimension.at)
    return Coding(FloatDistribution(0, 1), dimension.position, dimension.at_position)


def _distribution_of(dimension: Range) -> BaseDistribution:
    """A range whose steps Optuna cannot take is continuous to it."""
    low, high, step, log = dimension.low, dimension.high, dimension.step, dimension.log
    if step is not None:
        last, largest = dimension.at(int(dimension.size) - 1), max(abs(low), abs(high))
        if low == int(low) and step == int(step):
            if largest < _LARGEST_EXACT_INTEGER and (step == 1 or not log):
                return IntDistribution(int(low), int(last), log=log, step=int(step))
        elif not log:
            decimals = max(len(dimension.at(index).partition(".")[2]) for index in (0, 1))
            if largest < 10 ** (_STEPPED_DIGITS - decimals):
                return FloatDistribution(float(low), float(last), step=float(step))
    return FloatDistribution(float(low), float(high), log=log)


def _tidy(number: float) -> int | float:
    is_whole = abs(number) < _LARGEST_EXACT_INTEGER and number == int(number)
    return int(number) if is_whole else number
