"""What trials measured, and how they stand, in words."""

import math

from trimtab_core.terms import watched_metrics
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_present.states import Tone
from trimtab_present.wording import figure, pairs
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkResult, Experiment, Trial


def measurement(trial: Trial, metric: str) -> str:
    """Such as "41.2 ±0.35 ms": the mean, the standard deviation between runs, and the unit."""
    if metric not in trial.metrics or trial.state != State.SUCCEEDED:
        return "-"
    spread = trial.spread.get(metric)
    text = figure(trial.metrics[metric]) + (f" ±{figure(spread, 2)}" if spread else "")
    return f"{text} {unit}" if (unit := trial.units.get(metric)) else text


def measurements(experiment: Experiment, trial: Trial) -> str:
    return pairs({name: measurement(trial, name) for name in watched_metrics(spec_of(experiment))})


def remarks(experiment: Experiment, trial: Trial) -> list[tuple[str, Tone]]:
    """How a trial stands among those of its search."""
    tied = experiment.confirmation.tied if experiment.confirmation else []
    applies = {
        ("best", Tone.GOOD): experiment.best is not None and trial.name == experiment.best.name,
        ("tied", Tone.LIVE): trial.name in tied,
        ("Pareto front", Tone.LIVE): trial.name in experiment.pareto_front,
        ("baseline", Tone.QUIET): bool(spec_of(experiment).baseline) and trial.number == 1,
        (f"breaks {', '.join(trial.broken_limits)}", Tone.QUIET): bool(trial.broken_limits),
    }
    return [remark for remark in applies if applies[remark]]


def mean_of(result: BenchmarkResult) -> str:
    return _like_the_mean(result, result.mean)


def interval_of(result: BenchmarkResult) -> str:
    if result.low is None or result.high is None:
        return "-"
    return f"{_like_the_mean(result, result.low)} to {_like_the_mean(result, result.high)}"


def _like_the_mean(result: BenchmarkResult, value: float) -> str:
    """Writes `value` with as many decimals as give the mean four digits."""
    if not 1e-4 <= abs(result.mean) < 1e15:
        return figure(value)
    return f"{value:,.{max(0, 3 - math.floor(math.log10(abs(result.mean))))}f}"
