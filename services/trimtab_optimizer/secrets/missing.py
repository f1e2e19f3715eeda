"""An experiment whose secrets are lost, as after a restore, pauses until it gets them again."""

from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Reason, State
from trimtab_optimizer.secrets.marks import marks_in
from trimtab_protos.trimtab.optimizer.v1 import Experiment


def cure(experiment: Experiment) -> str:
    spec = spec_of(experiment)
    if not marks_in(spec):
        what, how = "environment variables", f"run `trimtab resume {experiment.name}`"
    elif spec.command:
        what, how = "secrets", f"repeat its `trimtab tune` with --name {experiment.name}"
    else:
        what, how = "secrets", "run `trimtab apply` with its manifest"
    return (
        f"its {what} are not here, since no backup holds them; to go on, {how} "
        "in a shell that has the variables that its trials need"
    )


def pause(experiment: Experiment) -> None:
    if experiment.state == State.RUNNING:
        states.enter(experiment, State.PAUSED, cure(experiment))
        experiment.reason, experiment.message = Reason.SECRETS_MISSING, cure(experiment)


def is_waiting(experiment: Experiment) -> bool:
    return experiment.reason == Reason.SECRETS_MISSING


def resume(experiment: Experiment) -> None:
    if is_waiting(experiment):
        states.enter(experiment, State.RUNNING, "It was given its secrets again")
