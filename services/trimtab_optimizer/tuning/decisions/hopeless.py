"""Spares the time of trials that cannot win. The baseline and the leaders always run in full."""

import math
import statistics
from collections.abc import Sequence

from trimtab_core.terms import format_limit
from trimtab_core.units import format_seconds
from trimtab_experiments import ranking
from trimtab_experiments.spec import most_at_once
from trimtab_experiments.states import Ending, Reason, State
from trimtab_optimizer.engine.plan import Cutoff
from trimtab_optimizer.tuning.decisions.leaders import LEADERS
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.statistics import margin_of

FEWER_REPEATS = "trials that clearly could not win were not repeated in full"

_WALL = "wall_seconds"
# A near miss runs to its end, since the search learns the most from it.
_MARGIN = 2
# What a run's start may add to its time on a busy machine.
_START_SECONDS = 2.0
_CONFIDENCE = 0.999
# The noise is not taken as known until so many repeats have shown it.
_LEAST_FREEDOM = 6


def beyond_saving(spec: ExperimentSpec, bound: float) -> float:
    """After a run with this figure, the mean breaks the bound by far even if the rest give 0."""
    return _MARGIN * spec.repeats * bound


def cutoff(spec: ExperimentSpec, trial: Trial, trials: Sequence[Trial]) -> Cutoff | None:
    """When a run has gone on for so long that the trial could not even enter the run-off."""
    minimizes_time = [(each.metric, each.maximize) for each in spec.objectives] == [(_WALL, False)]
    limits = [x for x in spec.limits if x.metric == _WALL and x.comparison.startswith("<")]
    if not (may_be_cut(spec, trial) and (minimizes_time or limits)):
        return None
    # Until something meets the limits, the trial that comes closest is worth knowing.
    leaders = ranking.ranked(spec, trials)
    bounds = {f"break {format_limit(limit)}": limit.bound for limit in limits if leaders}
    if minimizes_time and len(leaders) >= LEADERS:
        bounds["lose to the leaders"] = leaders[LEADERS - 1].metrics[_WALL]
    if not bounds:
        return None
    fate = min(bounds, key=bounds.__getitem__)
    seconds = beyond_saving(spec, bounds[fate]) + _START_SECONDS
    message = f"after {format_seconds(seconds)} it was sure to {fate}"
    return Cutoff(seconds, Ending(State.KILLED, Reason.EARLY_STOPPED, message))


def needs_no_more_repeats(spec: ExperimentSpec, trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether a limit is beyond saving, or every run so far is clearly too poor to win.

    The second goes by the trial's best run, so that no freak run counts against it.
    """
    if not (may_be_cut(spec, trial) and len(trial.runs) < trial.planned_runs):
        return False
    others = [each for each in trials if each.state == State.SUCCEEDED and not each.stage]
    leaders = ranking.ranked(spec, others)
    ceilings = [x for x in spec.limits if x.comparison.startswith("<") and x.bound > 0]
    for limit in ceilings if leaders else ():
        if sum(run.metrics[limit.metric] for run in trial.runs) >= beyond_saving(spec, limit.bound):
            return True
    if len(trial.runs) == 1:
        return False

    def is_beyond_doubt(metric: str, shortfall: float, compared_runs: float) -> bool:
        count = 1 / (1 / len(trial.runs) + 1 / compared_runs)
        return shortfall > _doubt(metric, trial, others, count)

    for limit in spec.limits if leaders else ():
        least = min(ranking.excess(limit, run.metrics) for run in trial.runs)
        if is_beyond_doubt(limit.metric, least, math.inf):
            return True
    if len(spec.objectives) > 1 or len(leaders) < LEADERS:
        return False
    objective, rival = spec.objectives[0], leaders[LEADERS - 1]
    sign = 1 if objective.maximize else -1
    best = max(sign * run.metrics[objective.metric] for run in trial.runs)
    return is_beyond_doubt(objective.metric, ranking.gains(spec, rival)[0] - best, len(rival.runs))


def may_be_cut(spec: ExperimentSpec, trial: Trial) -> bool:
    """What does poorly beside other trials may still win with the machine to itself."""
    is_baseline = bool(spec.baseline) and trial.number == 1
    is_spared = spec.finish_hopeless or spec.command is None or is_baseline or bool(trial.stage)
    return not is_spared and most_at_once(spec) == 1


def _doubt(metric: str, trial: Trial, others: Sequence[Trial], count: float) -> float:
    """How much of a difference noise could explain. Infinite if the noise is not known."""
    repeated = [each for each in others if metric in each.spread]
    freedom = sum(len(each.runs) - 1 for each in repeated)
    if freedom < _LEAST_FREEDOM:
        return math.inf
    weights = [len(each.runs) - 1 for each in repeated]
    pooled = math.sqrt(
        statistics.fmean([each.spread[metric] * each.spread[metric] for each in repeated], weights)
    )
    # A coarse metric repeats itself by chance, so the absence of noise so far proves nothing.
    if not pooled:
        return math.inf
    return margin_of(max(pooled, trial.spread.get(metric, 0)), count, freedom, _CONFIDENCE)
