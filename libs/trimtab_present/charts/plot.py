"""Axes with round ticks, and the marks of a plot."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab_core.units import format_bytes, format_seconds
from trimtab_present import wording

Point = tuple[float, float]

_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_SHORT_UNITS = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_DAY = 86400
# Past this, differences overflow. Only a broken program prints such a figure.
_LARGEST = 1e300


class Tick(NamedTuple):
    at: float
    label: str
    tone: str = ""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[Tick] = ()

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end; what lies beyond is drawn at the end."""
        if self.high <= self.low:
            return 0.5
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def ticked(self, step: float, label: Callable[[float], str]) -> "Axis":
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        values = (number * step for number in range(first, min(last, first + 20) + 1))
        ticks = [Tick(self.share(value), label(value) if value else "0") for value in values]
        return Axis(self.low, self.high, ticks)


def round_step(span: float, count: int = 4) -> float:
    rough = max(span, 1e-300) / count
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.7)


def figures_up_to(largest: float) -> Callable[[float], str]:
    """Labels in one unit for a whole axis, where 1.5M reads better than 1,500,000."""
    fitting = (unit for unit in _SHORT_UNITS if max(unit[0], 1e5) <= largest < 1e15)
    size, suffix = next(fitting, (1, ""))
    return lambda value: f"{wording.figure(value / size, 6)}{suffix}"


def time_label(seconds: float) -> str:
    """A tick is at a round time, so "10 min 0 s" is shortened to "10 min"."""
    return format_seconds(seconds).partition(" 0 ")[0]


def axis_around(values: Iterable[float]) -> Axis:
    given = [min(_LARGEST, max(-_LARGEST, value)) for value in values]
    low, high = min(given), max(given)
    margin = max(0.06 * (high - low), 1e-9 * abs(high)) if high > low else abs(high) / 10 or 1
    axis = Axis(max(0, low - margin) if low >= 0 else low - margin, high + margin)
    return axis.ticked(round_step(axis.high - axis.low, 4), figures_up_to(max(-low, high)))


def axis_from_zero(high: float, label: Callable[[float], str], unit: float = 1) -> Axis:
    high = 1.05 * high or unit
    step = unit * round_step(high / unit, 3)
    return Axis(0, step * math.ceil(high / step)).ticked(step, label)


def bytes_axis(high: float) -> Axis:
    return axis_from_zero(high, format_bytes, 1024 ** int(math.log(max(1, high), 1024)))


def count_axis(low: float, high: float) -> Axis:
    return Axis(low, high).ticked(max(1, round_step(high - low, 4)), figures_up_to(high))


def clock_axis(seconds: float) -> Axis:
    days = _DAY * max(1, round_step(seconds / _DAY))
    step = next((step for step in _CLOCK_STEPS if seconds / step <= 4.5), days)
    return Axis(0, seconds).ticked(step, time_label)


class Shape(NamedTuple):
    """An SVG path in a box of 1000 by 1000."""

    path: str
    style: str
    title: str = ""


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str
    link: str = ""


class Rule(NamedTuple):
    """A labelled level across the plot, or upright."""

    at: float
    label: str
    style: str
    upright: bool = False
    # Of two that are close, one is labelled at the start and the other at the end.
    label_at_start: bool = False


class Band(NamedTuple):
    start: float
    end: float
    label: str
    style: str


@dataclass
class Plot:
    # What a screen reader says in place of the plot.
    description: str
    x: Axis
    y: Axis
    x_title: str = ""
    y_title: str = ""
    bands: list[Band] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    # A style and what it stands for.
    legend: list[tuple[str, str]] = field(default_factory=list)
    # What pointing at each place along x reads out.
    readings: list[tuple[float, str]] = field(default_factory=list)

    def add_line(self, points: Iterable[Point], style: str) -> None:
        if shares := [(self.x.share(x), self.y.share(y)) for x, y in points]:
            self.shapes.append(Shape(path_of(shares), style))

    def add_envelope(self, points: Sequence[tuple[float, float, float]]) -> None:
        """A line through each x and mean, and the area from it up to each peak."""
        means = [(x, mean) for x, mean, _ in points]
        self.add_line([*means, *((x, peak) for x, _, peak in reversed(points))], "area")
        self.add_line(means, "line")

    def add_dot(self, point: Point, style: str, title: str, link: str = "") -> None:
        self.dots.append(Dot(self.x.share(point[0]), self.y.share(point[1]), style, title, link))

    def add_reading(self, x: float, text: str) -> None:
        self.readings.append((round(self.x.share(x), 4), text))


def path_of(shares: Sequence[Point]) -> str:
    """An SVG path through the points. The first comes twice, so that a lone one shows as a dot."""
    points = [f"{1000 * x:.1f} {1000 * (1 - y):.0f}" for x, y in shares]
    return f"M{points[0]}L{' '.join(points)}"
