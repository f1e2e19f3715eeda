"""Works out a trial's metrics from its runs, and ranks trials by them."""

import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trimtab_core.terms import format_limit
from trimtab_experiments.states import Reason, Stage, State
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Limit, Measurement, Trial
from trimtab_search.problem import Observation, Outcome

_HOLDS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


def assess(spec: ExperimentSpec, trial: Trial, runs: Sequence[Measurement]) -> None:
    """Work out a trial's means, spreads and broken limits from these runs."""
    series = {
        name: [run.metrics[name] for run in runs if name in run.metrics] for name in runs[0].metrics
    }
    trial.metrics = {name: statistics.mean(values) for name, values in series.items()}
    trial.spread = {name: statistics.stdev(v) for name, v in series.items() if len(v) > 1}
    trial.broken_limits = [
        format_limit(limit) for limit in spec.limits if excess(limit, trial.metrics) > 0
    ]


def judged_by(spec: ExperimentSpec, trial: Trial, runs: Sequence[Measurement]) -> Trial:
    """A copy of the trial that has only these runs, with its metrics worked out from them."""
    copy = replace(trial, runs=list(runs))
    assess(spec, copy, runs)
    return copy


def as_searched(spec: ExperimentSpec, trial: Trial) -> Trial:
    """The trial as the search saw it, before any run-off."""
    if not trial.stage:
        return trial
    runs = [run for run in trial.runs if not run.stage]
    return judged_by(spec, replace(trial, state=State.SUCCEEDED), runs)


def searched(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The successful trials, as the search saw them."""
    return [as_searched(spec, trial) for trial in trials if trial.state == State.SUCCEEDED]


def observation_of(spec: ExperimentSpec, trial: Trial) -> Observation:
    """The trial in the search library's terms."""
    if trial.state == State.SUCCEEDED:
        results = tuple(trial.metrics[objective.metric] for objective in spec.objectives)
        excesses = {format_limit(limit): excess(limit, trial.metrics) for limit in spec.limits}
        return Observation(trial.values, Outcome.MEASURED, results, excesses)
    if trial.reason == Reason.EARLY_STOPPED:
        return Observation(trial.values, Outcome.PRUNED)
    # A trial that was killed for any other reason may run again.
    return Observation(
        trial.values, Outcome.FAILED if trial.state == State.FAILED else Outcome.PENDING
    )


def counted_runs(trial: Trial) -> Sequence[Measurement]:
    """The runs that a trial's figures are reported from."""
    rounds = [run.round for run in trial.runs if run.stage == Stage.FINAL]
    return final_runs(trial, rounds[-1]) if rounds else preferably_alone(trial.runs)


def final_runs(trial: Trial, in_round: int) -> list[Measurement]:
    return [run for run in trial.runs if run.stage == Stage.FINAL and run.round == in_round]


def preferably_alone(runs: Sequence[Measurement]) -> Sequence[Measurement]:
    return [run for run in runs if not run.in_parallel] or runs


def relative_excess(spec: ExperimentSpec, trial: Trial) -> float:
    return sum(max(0, excess(x, trial.metrics)) / (abs(x.bound) or 1) for x in spec.limits)


def excess(limit: Limit, metrics: Mapping[str, float]) -> float:
    """How far the metrics break a limit. The result is positive if and only if they do."""
    value = metrics[limit.metric]
    distance = abs(value - limit.bound)
    return -distance if _HOLDS[limit.comparison](value, limit.bound) else max(distance, 1e-12)


def gains(spec: ExperimentSpec, trial: Trial) -> tuple[float, ...]:
    """The objectives, signed so that more is better."""
    return tuple(trial.metrics[o.metric] * (1 if o.maximize else -1) for o in spec.objectives)


def ranked(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The trials that could win, best first. Of equals, the earlier comes first."""
    usable = [
        trial for trial in trials if trial.state == State.SUCCEEDED and not trial.broken_limits
    ]
    return sorted(usable, key=lambda trial: gains(spec, trial), reverse=True)


def pareto_front(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    front: list[tuple[tuple[float, ...], Trial]] = []
    # In this order a trial can only be beaten by one before it.
    for trial in ranked(spec, trials):
        own = gains(spec, trial)
        # With two objectives, the last of the front is its best in the second.
        rivals = front[-1:] if len(own) == 2 else reversed(front)
        if not any(other != own and all(map(operator.ge, other, own)) for other, _ in rivals):
            front.append((own, trial))
    return [trial for _, trial in front]
