"""A search whose trials run at its caller, as a member's do."""

from collections.abc import Sequence
from dataclasses import replace

from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Ending, Reason, State
from trimtab_experiments.workload import Workload
from trimtab_optimizer.tuning.decisions.search_plan import SearchPlan
from trimtab_protos.trimtab.optimizer import v1 as api


class AtCallerPlan(SearchPlan):
    def workload(self, experiment: api.Experiment, trial: api.Trial) -> Workload:
        order = api.RunOrder(trial=trial.number, stage=trial.stage, values=trial.values)
        return replace(super().workload(experiment, trial), order=order)

    def reason_to_abort(
        self, experiment: api.Experiment, trials: Sequence[api.Trial]
    ) -> Ending | None:
        if lost := next((each for each in trials if each.reason == Reason.CALLER_LOST), None):
            return Ending(State.STOPPED, Reason.CALLER_LOST, lost.message)
        return super().reason_to_abort(experiment, trials)


def move_to_caller(experiment: api.Experiment) -> None:
    """Refuses what only the service's own runner can do."""
    spec = spec_of(experiment)
    assert spec.command is not None
    asked = {
        "parallel": spec.parallel > 1,
        "early_stopping": spec.early_stopping,
        "cpu": spec.command.cpu,
        "memory": spec.command.memory,
        "gpus": spec.command.gpus,
        "serve": spec.command.server,
    }
    if field := next((name for name, value in asked.items() if value), None):
        raise InvalidInputError(
            f"{field}: a member's trials run at the caller, one at a time and each as a plain "
            "command; leave this out, or have an admin start the search"
        )
    experiment.at_caller = True
    experiment.notes.append("its trials run at the caller, and only while `trimtab tune` runs")


def check_can_resume(experiment: api.Experiment) -> None:
    if experiment.state not in (State.RUNNING, State.PAUSED):
        raise WrongStateError(
            f"experiment {experiment.name} cannot go on, since its trials ran where it was "
            "started; run `trimtab tune` again, which starts from its results"
        )
