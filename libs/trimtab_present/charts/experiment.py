"""A search's progress, its trade-off and its parallel coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab_core.terms import format_limit, watched_metrics
from trimtab_experiments.states import State
from trimtab_present import wording
from trimtab_present.addresses import url
from trimtab_present.charts import plot as marks
from trimtab_present.charts.plot import Axis, Band, Plot, Point, Rule, Shape, Tick
from trimtab_present.trials import measurements
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ExperimentSpec, Parameter, Trial
from trimtab_search.space import magnitude

_MOST_DOTS = 400
_MOST_LINES = 200
_MOST_AXES = 10
_MOST_LABELS = 8
_QUALITY_LEVELS = 4
_MEANINGS = {
    "best": "Best",
    "front": "Pareto front",
    "trial": "Trial",
    "outside": "Breaks a limit",
    "failed": "Failed",
}


class Column(NamedTuple):
    """One axis of the parallel coordinates."""

    at: float
    title: str
    ticks: Sequence[Tick]


@dataclass(frozen=True)
class Parallel:
    columns: list[Column]
    lines: list[Shape]
    has_outsiders: bool


class Search:
    """The charts of an experiment that has a result or more."""

    def __init__(self, experiment: Experiment, spec: ExperimentSpec) -> None:
        self._experiment = experiment
        self._spec = spec
        self._metric = spec.objectives[0].metric
        self._sign = 1 if spec.objectives[0].maximize else -1
        self._front = set(experiment.pareto_front)
        self._best = experiment.best.name if experiment.best else ""
        self._measured = [trial for trial in experiment.trials if trial.state == State.SUCCEEDED]

    def progress(self) -> Plot:
        trials, metric = self._experiment.trials, self._metric
        records: list[Trial] = []
        best = self._experiment.best
        # A figure above the best one's is a lucky run's, and sets no record.
        for trial in (t for t in self._measured if not best or self._gain(t) <= self._gain(best)):
            if not (
                trial.broken_limits or (records and self._gain(trial) <= self._gain(records[-1]))
            ):
                records.append(trial)
        plot = Plot(
            f"{metric} by trial, with the best so far",
            marks.count_axis(0.5, trials[-1].number + 0.5),
            marks.axis_around(trial.metrics[metric] for trial in self._measured),
            "Trial",
            metric,
        )
        ends = [*(trial.number for trial in records[1:]), trials[-1].number]
        stairs = [
            (number, trial.metrics[metric])
            for trial, end in zip(records, ends, strict=False)
            for number in (trial.number, end)
        ]
        plot.add_line(stairs, "line")
        for trial in _thinned([t for t in trials if t.state == State.FAILED], _MOST_DOTS // 4):
            self._add_dot(plot, (trial.number, plot.y.low), trial)
        for trial in self._shown(_MOST_DOTS, records):
            self._add_dot(plot, (trial.number, trial.metrics[metric]), trial)
        baseline = self._experiment.gain.baseline if self._experiment.gain else None
        if baseline is not None:
            plot.rules.append(Rule(plot.y.share(baseline), "Baseline", "requested"))
        plot.legend = [*[("line", "Best so far")] * bool(records), *_legend(plot)]
        return plot

    def trade_off(self) -> Plot | None:
        """The first objective against the second, or else against what a limit bounds."""
        y, *others = watched_metrics(self._spec)
        if not others:
            return None
        x = others[0]
        limits = [limit for limit in self._spec.limits if limit.metric == x]
        across = [trial.metrics[x] for trial in self._measured] + [each.bound for each in limits]
        up = marks.axis_around(trial.metrics[y] for trial in self._measured)
        plot = Plot(f"{y} against {x}", marks.axis_around(across), up, x, y)
        for limit in limits:
            at = plot.x.share(limit.bound)
            start, end = (at, 1.0) if limit.comparison.startswith("<") else (0.0, at)
            plot.bands.append(Band(start, end, "", "forbidden"))
            plot.rules.append(Rule(at, format_limit(limit), "limit", True, at < 0.5))
        front = [trial for trial in self._measured if trial.name in self._front]
        if len(self._spec.objectives) == 2:
            plot.add_line(sorted((t.metrics[x], t.metrics[y]) for t in front), "line")
        for trial in self._shown(_MOST_DOTS, front):
            self._add_dot(plot, (trial.metrics[x], trial.metrics[y]), trial)
        plot.legend = _legend(plot)
        return plot

    def parallel(self, importance: dict[str, float]) -> Parallel | None:
        parameters = sorted(self._spec.parameters, key=lambda each: -importance.get(each.name, 0))
        if not parameters:
            return None
        # The most important lies next to the objective, where its effect is easiest to see.
        parameters = parameters[:_MOST_AXES][::-1]
        trials = sorted(self._shown(_MOST_LINES, []), key=self._gain)
        axes = [(each.name, *_parameter_axis(each, trials)) for each in parameters]
        for metric in watched_metrics(self._spec)[:3]:
            axis = marks.axis_around(trial.metrics[metric] for trial in trials)
            axes.append((metric, axis.ticks, [axis.share(t.metrics[metric]) for t in trials]))
        columns = [Column(n / (len(axes) - 1), *axis[:2]) for n, axis in enumerate(axes)]
        lines = []
        for index, trial in enumerate(trials):
            points = [
                (column.at, axis[2][index]) for column, axis in zip(columns, axes, strict=True)
            ]
            style = self._style(trial)
            if style in ("trial", "front"):
                style = f"quality-{_QUALITY_LEVELS * index // len(trials)}"
            lines.append(Shape(marks.path_of(points), f"thread {style}", self._describe(trial)))
        lines.sort(key=lambda line: line.style.endswith("best"))
        return Parallel(columns, lines, any(trial.broken_limits for trial in trials))

    def _gain(self, trial: Trial) -> float:
        return self._sign * trial.metrics[self._metric]

    def _shown(self, most: int, notable: Sequence[Trial]) -> list[Trial]:
        """An even sample with the notable ones, and the best last so that it is drawn on top."""
        sample = [*_thinned(self._measured, most), *_thinned(notable, most)]
        kept = {trial.name for trial in sample} | {self._best}
        shown = [trial for trial in self._measured if trial.name in kept]
        return sorted(shown, key=lambda trial: trial.name == self._best)

    def _style(self, trial: Trial) -> str:
        if trial.state != State.SUCCEEDED:
            return "failed"
        if trial.name == self._best:
            return "best"
        return (
            "front" if trial.name in self._front else "outside" if trial.broken_limits else "trial"
        )

    def _describe(self, trial: Trial) -> str:
        outcome = trial.reason
        if trial.state == State.SUCCEEDED:
            outcome = measurements(self._experiment, trial)
        return f"Trial {trial.number}: {wording.pairs(trial.values)}\n{outcome}"

    def _add_dot(self, plot: Plot, point: Point, trial: Trial) -> None:
        link = url("/trial", name=trial.name)
        plot.add_dot(point, self._style(trial), self._describe(trial), link)


def _thinned(trials: Sequence[Trial], most: int) -> Sequence[Trial]:
    return trials[:: math.ceil(len(trials) / most) or 1]


def _legend(plot: Plot) -> list[tuple[str, str]]:
    used = {dot.style for dot in plot.dots}
    return [(f"dot {style}", meaning) for style, meaning in _MEANINGS.items() if style in used]


def _parameter_axis(
    parameter: Parameter, trials: Sequence[Trial]
) -> tuple[Sequence[Tick], list[float]]:
    """The ticks of a parameter's axis, and each trial's height on it."""
    texts = [trial.values[parameter.name] for trial in trials]
    amounts = {text: size for text in texts if (size := magnitude(text)) is not None}
    ordered = len(amounts) == len(set(texts))
    if ordered and not parameter.choices and len(amounts) > _MOST_LABELS:
        if not (parameter.log and min(amounts.values()) > 0):
            axis = marks.axis_around(amounts.values())
            return axis.ticks, [axis.share(amounts[text]) for text in texts]
        powers = [math.log10(amounts[text]) for text in texts]
        axis = Axis(math.floor(min(powers)), math.ceil(max(powers)))
        step = math.ceil((axis.high - axis.low) / _MOST_LABELS) or 1
        ticks = axis.ticked(step, lambda power: f"{10**power:g}").ticks
        ticks = [tick._replace(label="1") if tick.label == "0" else tick for tick in ticks]
        return ticks, [axis.share(power) for power in powers]
    values = sorted(set(texts), key=amounts.__getitem__) if ordered else sorted(set(texts))
    axis = Axis(0, len(values) - 1)
    places = {value: axis.share(index) for index, value in enumerate(values)}
    labelled = values[:: math.ceil(len(values) / _MOST_LABELS)]
    return [Tick(places[value], value) for value in labelled], [places[text] for text in texts]
