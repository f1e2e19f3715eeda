"""When a search is over, and what to call that."""

from collections.abc import Sequence

from trimtab_core.terms import format_limit
from trimtab_core.units import format_seconds
from trimtab_experiments import ranking
from trimtab_experiments.states import Ending, Reason, State, typical_failure
from trimtab_optimizer.tuning.decisions import confirmation
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.space import Space

# Failures that rarely depend on the configuration. So many at the start mean a broken command.
_SETUP_FAULTS = (Reason.START_ERROR, Reason.METRIC_MISSING)
_HOPELESS_TRIALS = 5
# The largest share of a time limit that the search leaves for confirming its winner.
_MOST_TO_CONFIRM = 0.5


def reason_to_abort(spec: ExperimentSpec, trials: Sequence[Trial]) -> Ending | None:
    failed = [trial for trial in trials if trial.state == State.FAILED]
    if odd := next((trial for trial in failed if trial.reason == Reason.UNITS_DIFFER), None):
        return Ending(State.FAILED, odd.reason, f"in trial {odd.number}, {odd.message}")
    if spec.max_failures is not None:
        if len(failed) <= spec.max_failures:
            return None
        return Ending(
            State.FAILED,
            Reason.TOO_MANY_FAILURES,
            f"{len(failed)} of its trials failed, and it allows {spec.max_failures}; "
            f"{_commonest(failed)}",
        )
    if (
        len(failed) >= _HOPELESS_TRIALS
        and len(trials) < spec.max_trials
        and _are_setup_faults(spec, failed)
        and not any(trial.state == State.SUCCEEDED for trial in trials)
    ):
        message = f"the first {len(failed)} trials failed alike; {_commonest(failed)}"
        return Ending(State.FAILED, Reason.TOO_MANY_FAILURES, message)
    return None


def reason_to_stop_searching(
    spec: ExperimentSpec, space: Space, trials: Sequence[Trial], seconds: float
) -> Ending | None:
    if spec.goal is not None and (best := confirmation.best_of(spec, trials)):
        objective = spec.objectives[0]
        if ranking.gains(spec, best)[0] >= spec.goal * (1 if objective.maximize else -1):
            message = f"{objective.metric} reached the goal of {spec.goal:g}"
            return Ending(State.SUCCEEDED, Reason.GOAL_REACHED, message)
    outside = bool(trials and spec.baseline) and not space.holds(spec.baseline)
    if len(trials) - outside >= space.size:
        return Ending(State.SUCCEEDED, Reason.SPACE_SPENT, "every configuration has been tried")
    if len(trials) >= spec.max_trials:
        message = f"its budget of {spec.max_trials} is spent"
        return Ending(State.SUCCEEDED, Reason.BUDGET_SPENT, message)
    if limit := spec.timeout_seconds:
        reserve = min(confirmation.seconds_needed(spec, trials), _MOST_TO_CONFIRM * limit)
        if reserve and seconds >= limit - reserve:
            message = f"its time limit of {format_seconds(limit)} left room for no more trials"
            return Ending(State.SUCCEEDED, Reason.TIME_LIMIT, message)
    return None


def ending_of(
    spec: ExperimentSpec, space: Space, trials: Sequence[Trial], seconds: float
) -> Ending:
    if confirmation.best_of(spec, trials):
        message = "no untried configuration could be found"
        spent = Ending(State.SUCCEEDED, Reason.SPACE_SPENT, message)
        return reason_to_stop_searching(spec, space, trials, seconds) or spent
    if measured := [trial for trial in trials if trial.state == State.SUCCEEDED]:
        closest = min(measured, key=lambda trial: ranking.relative_excess(spec, trial))
        figures = ", ".join(f"{x.metric}={closest.metrics[x.metric]:.4g}" for x in spec.limits)
        return Ending(
            State.FAILED,
            Reason.NOTHING_MEETS_LIMITS,
            f"nothing meets the limit {' and '.join(map(format_limit, spec.limits))}; "
            f"trial {closest.number} came closest, with {figures}",
        )
    failed = [trial for trial in trials if trial.state == State.FAILED]
    cause = f"; {_commonest(failed)}" if failed else ""
    return Ending(State.FAILED, Reason.NO_TRIAL_SUCCEEDED, f"no trial succeeded{cause}")


def _are_setup_faults(spec: ExperimentSpec, failed: Sequence[Trial]) -> bool:
    """A client that fails in the same words against every server is broken too."""
    if all(trial.reason in _SETUP_FAULTS for trial in failed):
        return True
    is_one_error = {(t.reason, t.message) for t in failed} == {(Reason.ERROR, failed[0].message)}
    return is_one_error and bool(spec.command and spec.command.server)


def _commonest(failed: Sequence[Trial]) -> str:
    example = typical_failure(failed)
    return f"in trial {example.number}, {example.message}"
