"""Which trial is best, which deserve another measurement, and what was gained."""

import math
import operator
import statistics
from collections.abc import Mapping, Sequence

from trimtab._shared.terms import format_limit, watched_metrics
from trimtab_optimizer.engine.states import FAILED, SUCCEEDED
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Gain, Limit, Trial

_HOLDS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_LEADERS = 3
# When leaders keep falling back, no more than this many are measured again.
_MOST_CONFIRMED = 8
# Student's t at 95%, by degrees of freedom; the last stands for all further ones.
_T = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2)


def assess(spec: ExperimentSpec, trial: Trial) -> None:
    """Work out a trial's means, spreads and broken limits from its runs."""
    series = {
        name: [run.metrics[name] for run in trial.runs if name in run.metrics]
        for name in trial.runs[0].metrics
    }
    trial.metrics = {name: statistics.mean(values) for name, values in series.items()}
    trial.spread = {name: statistics.stdev(v) for name, v in series.items() if len(v) > 1}
    trial.broken_limits = [
        format_limit(limit) for limit in spec.limits if excess(limit, trial.metrics) > 0
    ]


def excess(limit: Limit, metrics: Mapping[str, float]) -> float:
    """How far a limit is broken. Above 0 exactly if it is."""
    value = metrics[limit.metric]
    distance = abs(value - limit.bound)
    return -distance if _HOLDS[limit.comparison](value, limit.bound) else max(distance, 1e-12)


def gains(spec: ExperimentSpec, trial: Trial) -> tuple[float, ...]:
    """The objectives, signed so that more is better."""
    return tuple(trial.metrics[o.metric] * (1 if o.maximize else -1) for o in spec.objectives)


def ranked(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The trials that could win, best first. Of equals, the earlier comes first."""
    usable = [trial for trial in trials if trial.state == SUCCEEDED and not trial.broken_limits]
    return sorted(usable, key=lambda trial: gains(spec, trial), reverse=True)


def best_of(spec: ExperimentSpec, trials: Sequence[Trial]) -> Trial | None:
    order = ranked(spec, trials)
    if sum(_was_measured_again(spec, trial) for trial in trials) >= _MOST_CONFIRMED:
        order = [trial for trial in order if _was_measured_again(spec, trial)] or order
    return order[0] if order else None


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


def next_to_confirm(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The leaders and the baseline that still need runs, those with the fewest first."""
    order = ranked(spec, trials)
    if sum(trial.state == SUCCEEDED for trial in trials) < 2 or not order:
        return []
    begun = [trial for trial in trials if _was_measured_again(spec, trial)]
    chosen = [trial for trial in order if _was_measured_again(spec, trial)]
    if len(begun) < _MOST_CONFIRMED:
        front = pareto_front(spec, trials) if len(spec.objectives) > 1 else []
        fresh = [t for t in front or order[:_LEADERS] if not _was_measured_again(spec, t)]
        # Past the first leaders, only one that would otherwise be called best is worth the time.
        chosen += fresh if front or len(begun) < _LEADERS else [t for t in fresh if t is order[0]]
    if spec.baseline and trials[0].state == SUCCEEDED:
        chosen.append(trials[0])
    return sorted((t for t in chosen if _needs_a_run(spec, t)), key=lambda t: t.planned_runs)


def gain_of(spec: ExperimentSpec, best: Trial, baseline: Trial) -> Gain | None:
    if baseline.state == FAILED:
        return Gain("baseline unusable", message=f"the baseline failed: {baseline.message}")
    if baseline.state != SUCCEEDED:
        return None
    metric = spec.objectives[0].metric
    before, after = baseline.metrics[metric], best.metrics[metric]
    difference = gains(spec, best)[0] - gains(spec, baseline)[0]
    share = difference / abs(before) if before else math.inf
    gain = Gain("no gain", before, share if math.isfinite(share) else None)
    figures = f"{metric} {_figure(before)} -> {_figure(after)}"
    if baseline.broken_limits:
        gain.verdict = "baseline unusable"
        gain.message = f"the baseline breaks {', '.join(baseline.broken_limits)} ({figures})"
    elif difference <= 0:
        gain.message = "no gain: nothing beat the baseline"
    elif not _is_beyond_noise(spec, best, baseline):
        gain.message = f"no gain: the difference from the baseline is within the noise ({figures})"
    else:
        size = "better" if gain.share is None else f"{100 * share:.1f}% better"
        once = ", each measured once" if len(best.runs) == len(baseline.runs) == 1 else ""
        gain.verdict, gain.message = "gain", f"{size} than the baseline ({figures}{once})"
    return gain


def _was_measured_again(spec: ExperimentSpec, trial: Trial) -> bool:
    return trial.planned_runs > spec.repeats


def _needs_a_run(spec: ExperimentSpec, trial: Trial) -> bool:
    if len(trial.runs) > 1 and not any(map(trial.spread.get, watched_metrics(spec))):
        return False  # It gives the same figures every time.
    return trial.planned_runs < spec.repeats + (spec.confirmations or 0)


def _is_beyond_noise(spec: ExperimentSpec, best: Trial, baseline: Trial) -> bool:
    """By Student's test. True if there is no spread to judge by."""
    objective = spec.objectives[0]
    freedom = len(best.runs) + len(baseline.runs) - 2
    if not freedom:
        return True
    squares = (t.spread.get(objective.metric, 0) ** 2 * (len(t.runs) - 1) for t in (best, baseline))
    # The runs that made it a leader are lucky ones, so only later ones count where it has any.
    runs = best.runs[spec.repeats :] or best.runs
    mean = statistics.mean(run.metrics[objective.metric] for run in runs)
    difference = (mean - baseline.metrics[objective.metric]) * (1 if objective.maximize else -1)
    error = math.sqrt(sum(squares) / freedom * (1 / len(runs) + 1 / len(baseline.runs)))
    return difference > _T[min(freedom, len(_T)) - 1] * error


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e15 else f"{value:.4g}"
