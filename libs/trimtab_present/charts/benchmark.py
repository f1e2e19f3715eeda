"""A benchmark's matrix for one build, and its trend across builds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trimtab_present.charts import plot as marks
from trimtab_present.charts.plot import Axis, Band, Plot, Tick
from trimtab_present.trials import mean_of
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkResult, Difference

_SERIES_COLOURS = 6
_MOST_BUILDS = 30
_MOST_BUILD_LABELS = 4


class Row(NamedTuple):
    result: BenchmarkResult
    difference: Difference | None
    # Whether the row is its scenario's first, and whether the scenario has other configurations.
    is_first: bool
    has_rivals: bool
    # As shares of the scenario's own scale, which includes 0.
    bar: tuple[float, float]
    whisker: tuple[float, float]


def matrix(results: Sequence[BenchmarkResult], differences: Sequence[Difference]) -> list[Row]:
    judged = {_cell(each.candidate): each for each in differences if each.candidate}
    rows = []
    for rivals in by_scenario(results).values():
        ends = [0, *(end for result in rivals for end in _interval(result))]
        scale = Axis(0 if all(result.mean >= 0 for result in rivals) else min(ends), max(ends))
        for result in rivals:
            start, end = sorted(map(scale.share, (0, result.mean)))
            low, high = map(scale.share, _interval(result))
            difference, is_first = judged.get(_cell(result)), result is rivals[0]
            rows.append(
                Row(result, difference, is_first, len(rivals) > 1, (start, end), (low, high))
            )
    return rows


def by_scenario(
    results: Sequence[BenchmarkResult],
) -> dict[tuple[str, str], list[BenchmarkResult]]:
    """Groups results by their scenario's id and their key."""
    groups: dict[tuple[str, str], list[BenchmarkResult]] = {}
    for result in results:
        groups.setdefault((result.scenario_id, result.key), []).append(result)
    return groups


def trend(results: Sequence[BenchmarkResult], builds: Sequence[str], regressed: str) -> Plot:
    """Plots one scenario across builds: a line for each configuration, with its intervals.

    `regressed` is a build to mark, or empty.
    """
    measured = {result.build for result in results}
    builds = [build for build in builds if build in measured][-_MOST_BUILDS:]
    places = {build: index for index, build in enumerate(builds)}
    lines: dict[str, list[BenchmarkResult]] = {}
    for result in results:
        if result.build in places:
            lines.setdefault(result.config_id, []).append(result)
    x = Axis(-0.5, len(builds) - 0.5)
    labelled = builds[:: -math.ceil(len(builds) / _MOST_BUILD_LABELS)]
    plot = Plot(
        f"{results[0].key} by build",
        Axis(x.low, x.high, [Tick(x.share(places[each]), each) for each in labelled]),
        marks.axis_around(end for line in lines.values() for r in line for end in _interval(r)),
        y_title=results[0].key,
    )
    for number, (configuration, line) in enumerate(lines.items()):
        colour = f"series-{number % _SERIES_COLOURS}"
        plot.add_line(((places[each.build], each.mean) for each in line), f"line {colour}")
        for each in line:
            at = places[each.build]
            plot.add_line(((at, end) for end in _interval(each)), f"line interval {colour}")
            title = f"{each.build} {configuration}: {mean_of(each)}"
            plot.add_dot((at, each.mean), colour, title)
        if configuration:
            plot.legend.append((f"dot {colour}", configuration.replace(";", " ")))
    if (index := places.get(regressed)) is not None:
        plot.bands.append(Band(x.share(index - 0.5), x.share(index + 0.5), "", "slow"))
        plot.legend.append(("slow", "Regression"))
    return plot


def _interval(result: BenchmarkResult) -> tuple[float, float]:
    if result.low is None or result.high is None:
        return result.mean, result.mean
    return result.low, result.high


def _cell(result: BenchmarkResult) -> tuple[str, str, str]:
    return result.scenario_id, result.config_id, result.key
