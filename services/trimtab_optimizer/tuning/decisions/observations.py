"""An experiment's trials as the search library sees them."""

from trimtab_core.terms import format_limit
from trimtab_experiments.ranking import excess
from trimtab_experiments.states import Reason, State
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.problem import Observation, Outcome


def observation_of(spec: ExperimentSpec, trial: Trial) -> Observation:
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
