"""What a search may say of its winner: how sure its figure is, and what it gains."""

import math
from collections.abc import Iterable, Sequence

from trimtab_experiments import ranking
from trimtab_experiments.states import State
from trimtab_optimizer.tuning.decisions import confirmation, leaders
from trimtab_protos.trimtab.optimizer.v1 import Confirmation, ExperimentSpec, Gain, Trial
from trimtab_search import statistics


def confirmation_of(
    spec: ExperimentSpec, best: Trial, trials: Sequence[Trial]
) -> Confirmation | None:
    if not confirmation.is_called_for(spec, trials):
        return None
    if not confirmation.is_confirmed(spec, best, trials):
        return Confirmation(message=f"it is not confirmed: {_doubt(best, trials)}")
    metric, runs = spec.objectives[0].metric, ranking.final_runs(best, len(trials))
    low, high = statistics.mean_interval([run.metrics[metric] for run in runs])
    where = " alone" if leaders.ran_in_parallel(trials) else ""
    if where and (cores := len(runs[-1].cores)):
        where += f" on {cores} core{'s' * (cores > 1)}"
    message = f"measured again{where}, it gave the same {metric} each time"
    if low != high:
        message = (
            f"in {len(runs)} runs{where} that had no part in choosing it, {metric} lies between "
            f"{_figure(low)} and {_figure(high)} with 95% confidence"
        )
    if tied := _tied(spec, best, trials):
        numbers = ", ".join(str(trial.number) for trial in tied)
        message += f"; it cannot be told apart from trial{'s' * (len(tied) > 1)} {numbers}"
    return Confirmation(len(runs), _finite((low, high)), [trial.name for trial in tied], message)


def gain_of(spec: ExperimentSpec, best: Trial, trials: Sequence[Trial]) -> Gain | None:
    baseline = trials[0]
    if baseline.state == State.FAILED:
        return Gain("baseline unusable", message=f"the baseline failed: {baseline.message}")
    if baseline.state != State.SUCCEEDED:
        return None
    metric = spec.objectives[0].metric
    before, after = baseline.metrics[metric], best.metrics[metric]
    score = ranking.gains(spec, baseline)[0]
    difference = ranking.gains(spec, best)[0] - score
    share = difference / abs(before) if before else math.inf
    gain = Gain("no gain", before, share if math.isfinite(share) else None)
    figures = f"{metric} {_figure(before)} -> {_figure(after)}"
    if baseline.broken_limits:
        gain.verdict = "baseline unusable"
        gain.message = f"the baseline breaks {', '.join(baseline.broken_limits)} ({figures})"
    elif best.number == baseline.number:
        gain.message = "no gain: nothing beat the baseline"
    elif not confirmation.is_confirmed(spec, best, trials):
        gain.verdict = "unconfirmed"
        gain.message = f"the difference from the baseline has not been tested ({figures})"
    else:
        own, other = (confirmation.final_scores(spec, trial, trials) for trial in (best, baseline))
        ratios = statistics.ratio_interval(own, other) or ()
        gain.interval = _finite((ratio - 1) * math.copysign(1, score) for ratio in ratios)
        low, high = statistics.difference_interval(own, other)
        if low != high and gain.interval:
            figures += "; from {:+.1%} to {:+.1%} with 95% confidence".format(*gain.interval)
        if low > 0:
            size = "better" if gain.share is None else f"{share:.1%} better"
            gain.verdict, gain.message = "gain", f"{size} than the baseline ({figures})"
        else:
            gain.message = f"no gain: it cannot be told apart from the baseline ({figures})"
    return gain


def _doubt(best: Trial, trials: Sequence[Trial]) -> str:
    if ranking.final_runs(best, len(trials)):
        return "its final runs are not complete"
    crowded = leaders.ran_in_parallel([best]) and not best.stage
    beside = ", and it ran beside other trials" if crowded else ""
    return f"it was chosen for these figures, which may be lucky ones{beside}"


def _tied(spec: ExperimentSpec, best: Trial, trials: Sequence[Trial]) -> list[Trial]:
    """The other leaders that the winner's final runs do not show to be worse."""
    own, tied = confirmation.final_scores(spec, best, trials), []
    for other in confirmation.standing(spec, trials):
        if finals := confirmation.final_scores(spec, trials[other.number - 1], trials):
            low, _ = statistics.difference_interval(own, finals)
        else:
            # The run that made it a leader is a lucky one.
            later = confirmation.scores_of(spec, [run for run in other.runs if run.stage])
            low, _ = statistics.pooled_difference_interval(own, later)
        if other.number != best.number and not low > 0:
            tied.append(other)
    return sorted(tied, key=lambda trial: trial.number)


def _finite(ends: Iterable[float]) -> list[float]:
    ordered = sorted(ends)
    return ordered if all(map(math.isfinite, ordered)) else []


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e15 else f"{value:.4g}"
