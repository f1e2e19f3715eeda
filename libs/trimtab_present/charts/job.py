"""A run's step time, heat map, split of a step, and usage."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from trimtab_core.units import format_bytes, format_seconds
from trimtab_present import wording
from trimtab_present.charts import plot as marks
from trimtab_present.charts.plot import Axis, Band, Plot, Rule, Shape, Tick
from trimtab_present.states import Tone
from trimtab_present.verdicts import STEP_PARTS
from trimtab_protos.trimtab.collector.v1 import Curve, Diagnosis, RankCurve, TimeSplit

HEAT_LEVELS = 8
_MOST_SPLITS = 12


class Interval(NamedTuple):
    first: int
    last: int
    mean: float
    peak: float

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2


def intervals(curve: Curve) -> Iterator[Interval]:
    """Yields the curve's intervals, leaving out those that have no value."""
    for index, (mean, peak) in enumerate(zip(curve.mean, curve.peak or curve.mean, strict=True)):
        if not math.isnan(mean):
            first = curve.start + index * curve.width
            yield Interval(first, first + curve.width - 1, mean, peak)


def step_axis(curve: Curve) -> Axis:
    return marks.count_axis(curve.start - 0.5, curve.start + len(curve.mean) * curve.width - 0.5)


def step_time(curve: Curve, slowdowns: Sequence[Diagnosis]) -> Plot:
    points = list(intervals(curve))
    # A step, above all the first, can take a thousand times the usual, and must not flatten it.
    means = sorted(point.mean for point in points[1:] or points)
    usual_top = means[int(0.95 * (len(means) - 1))]
    top = max(min(means[-1], 4 * usual_top), min(max(p.peak for p in points), 1.25 * usual_top))
    plot = Plot(
        f"Step time by step: from {format_seconds(means[0])} to {format_seconds(means[-1])}",
        step_axis(curve),
        marks.axis_from_zero(top, marks.time_label),
        x_title="Step",
        legend=[("line", "Mean"), ("area", "Longest")],
    )
    plot.add_envelope([(point.middle, point.mean, point.peak) for point in points])
    for point in points:
        mean, peak = format_seconds(point.mean), format_seconds(point.peak)
        plot.add_reading(point.middle, f"{_steps(point)}: {mean}, longest {peak}")
    plot.bands = _slow_bands(slowdowns, plot.x)
    if plot.bands:
        plot.legend.append(("slow", "Slower than usual"))
    return plot


def _slow_bands(slowdowns: Sequence[Diagnosis], x: Axis) -> list[Band]:
    """Slowdowns that overlap are one band, labelled with the worst."""
    merged: list[tuple[float, float, float]] = []
    for each in sorted(slowdowns, key=lambda each: each.first_step):
        start = x.share(each.first_step - 0.5)
        end = 1 if each.last_step is None else x.share(each.last_step + 0.5)
        times = each.step_seconds / each.usual_step_seconds if each.usual_step_seconds else 0
        # What has been so from the start is in the findings; marking every step would mark none.
        if end <= start or (each.first_step <= 1 and end == 1):
            continue
        if merged and start <= merged[-1][1]:
            start, earlier_end, earlier_times = merged.pop()
            end, times = max(end, earlier_end), max(times, earlier_times)
        merged.append((start, end, times))
    return [
        Band(start, end, f"{times:.1f}\N{MULTIPLICATION SIGN}" * (times >= 1.05), "slow")
        for start, end, times in merged
    ]


@dataclass(frozen=True)
class HeatMap:
    plot: Plot
    rows: int
    # The ends of the colour scale, in seconds.
    low: float
    high: float


def heat_map(ranks: Sequence[RankCurve], x: Axis, at_fault: Collection[int]) -> HeatMap:
    rows = [list(intervals(each.seconds or Curve())) for each in ranks]
    values = sorted(cell.mean for row in rows for cell in row)
    low = values[len(values) // 50]
    # Noise must look even, so the scale spans half the usual time at least.
    slowest_row = max(statistics.median(cell.mean for cell in row) for row in rows)
    high = max(values[-1 - len(values) // 50], slowest_row, 1.5 * statistics.median(values))
    scale, height = Axis(low, high), 1000 / len(rows)

    def level_of(cell: Interval) -> int:
        return min(HEAT_LEVELS - 1, int(HEAT_LEVELS * scale.share(cell.mean))) if high > low else 0

    paths = [""] * HEAT_LEVELS
    slowest: dict[int, tuple[Interval, RankCurve]] = {}
    for index, (rank, row) in enumerate(zip(ranks, rows, strict=True)):
        for level, first, last in _stretches(row, level_of):
            start, end = 1000 * x.share(first - 0.5), 1000 * x.share(last + 0.5)
            paths[level] += (
                f"M{start:.1f} {index * height:.1f}H{end:.1f}v{0.92 * height:.1f}H{start:.1f}Z"
            )
        for cell in row:
            if cell.first not in slowest or cell.mean > slowest[cell.first][0].mean:
                slowest[cell.first] = cell, rank
    labels = [
        Tick(
            1 - (index + 0.46) / len(rows),
            _span(rank.first_rank, rank.last_rank).replace(",", ""),
            Tone.BAD * any(rank.first_rank <= each <= rank.last_rank for each in at_fault),
        )
        for index, rank in enumerate(ranks)
    ]
    plot = Plot("Time inside a step, by rank and step", x, Axis(0, 1, labels), "Step", "Rank")
    plot.shapes = [Shape(path, f"heat heat-{level}") for level, path in enumerate(paths) if path]
    for _, (cell, rank) in sorted(slowest.items()):
        who = _span(rank.first_rank, rank.last_rank)
        text = f"{_steps(cell)}: slowest is rank {who}, {format_seconds(cell.mean)}"
        plot.add_reading(cell.middle, text)
    return HeatMap(plot, len(rows), low, high)


class Part(NamedTuple):
    name: str
    seconds: float
    # As shares of the longest step.
    start: float
    width: float


class Split(NamedTuple):
    rank: int
    seconds: float
    parts: list[Part]
    at_fault: bool


def step_splits(splits: Sequence[TimeSplit], at_fault: Collection[int]) -> list[Split]:
    """Picks the ranks at fault, and of the rest an even sample by how long they wait."""
    blamed = [each for each in splits if each.rank in at_fault][: _MOST_SPLITS // 2]
    others = sorted((each for each in splits if each not in blamed), key=lambda each: each.waiting)
    others = others[:: math.ceil(len(others) / (_MOST_SPLITS - len(blamed))) or 1]
    shown = {each.rank: [getattr(each, name) for name in STEP_PARTS] for each in blamed + others}
    longest = max(map(sum, shown.values()), default=0) or 1
    return [
        Split(
            rank,
            sum(times),
            [
                Part(name, time, sum(times[:index]) / longest, time / longest)
                for index, (name, time) in enumerate(zip(STEP_PARTS, times, strict=True))
                if time > 0
            ],
            rank in at_fault,
        )
        for rank, times in sorted(shown.items())
    ]


def cpu(curve: Curve, requested: float, advised: float) -> Plot:
    top = max(requested, advised, *(point.peak for point in intervals(curve)))
    y = marks.axis_from_zero(top, wording.figure)
    return _usage("CPU", curve, y, wording.cores, {"Requested": requested, "Advised": advised})


def memory(curve: Curve, requested: float, advised: float) -> Plot:
    y = marks.bytes_axis(max(requested, advised, *(point.peak for point in intervals(curve))))
    return _usage("Memory", curve, y, format_bytes, {"Requested": requested, "Advised": advised})


def _usage(
    subject: str, curve: Curve, y: Axis, amount: Callable[[float], str], levels: dict[str, float]
) -> Plot:
    points = [(point.last + 1 - curve.start, point) for point in intervals(curve)]
    highest = amount(max(point.peak for _, point in points))
    plot = Plot(f"{subject} over time: at most {highest}", marks.clock_axis(points[-1][0]), y)
    # A sample covers the time before it.
    plot.add_envelope([(time, p.mean, p.peak) for time, p in [(0, points[0][1]), *points]])
    plot.legend = [("line", "Mean"), ("area", "Peak")]
    for time, point in points:
        text = f"After {format_seconds(time)}: {amount(point.mean)}, at most {amount(point.peak)}"
        plot.add_reading(time, text)
    plot.rules = [
        Rule(y.share(level), f"{name} {amount(level)}", name.lower(), label_at_start=not index)
        for index, (name, level) in enumerate(levels.items())
        if level
    ]
    return plot


def _stretches(
    row: Sequence[Interval], level_of: Callable[[Interval], int]
) -> Iterator[tuple[int, int, int]]:
    """Each stretch of neighbouring cells of one level, with its first and last step."""

    def place(entry: tuple[int, Interval]) -> tuple[int, int]:
        index, cell = entry
        return level_of(cell), cell.first - index * (cell.last - cell.first + 1)

    for (level, _), stretch in groupby(enumerate(row), place):
        cells = [cell for _, cell in stretch]
        yield level, cells[0].first, cells[-1].last


def _steps(interval: Interval) -> str:
    plural = "s" * (interval.last > interval.first)
    return f"Step{plural} {_span(interval.first, interval.last)}"


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}\N{EN DASH}{last:,}"
