"""Experiments whose resource has been deleted from the cluster. Their results are retained."""

from contextlib import suppress

from trimtab_core.errors import NotFoundError
from trimtab_core.terms import BENCHMARK
from trimtab_experiments import states
from trimtab_experiments.states import ConditionType, State
from trimtab_optimizer.engine.context import Context
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial

_NOTE = "its resource has been deleted from the cluster; the results stay until `trimtab delete`"


async def retain(context: Context, orphan: Experiment) -> None:
    """Stop the experiment for good, and mark it as retained."""

    def mark(experiment: Experiment) -> None:
        if experiment.uid != orphan.uid or states.is_retained(experiment):
            return
        states.set_condition(experiment, ConditionType.RESOURCE_DELETED, "The resource is deleted")
        # The last condition is read as the state.
        experiment.conditions.insert(0, experiment.conditions.pop())
        experiment.notes.append(_NOTE)
        if experiment.state in (State.RUNNING, State.PAUSED):
            experiment.state = State.STOPPING

    with suppress(NotFoundError):
        await context.experiments.change(orphan.name, mark)


async def make_room(context: Context, name: str) -> None:
    """If a retained experiment has this name, rename it, so that a new one can start afresh.

    Its own document moves last, so that this can be repeated after a crash.
    """
    old = await context.experiments.find(name)
    with suppress(NotFoundError):
        while old and states.is_retained(old) and old.state == State.STOPPING:
            old = await context.experiments.get_changed(name, old.revision)
    if old is None or not states.is_retained(old):
        return
    new_name = f"{name}.{old.uid[:8]}"
    # The names of other trials come from the uid, so the new experiment's cannot be the same.
    has_same_trial_names = old.kind in (BENCHMARK, "Trial")

    def move(trial: Trial) -> None:
        trial.experiment = new_name
        if has_same_trial_names:
            trial.name = new_name + trial.name.removeprefix(name)

    for trial in await context.trials.of(old.uid):
        if trial.experiment == name:
            former = trial.name
            move(trial)
            await context.logs.rename(old.uid, former, trial.name)
            await context.trials.replace(old.uid, former, trial)
    old.name = new_name
    if old.best:
        move(old.best)
    await context.experiments.rename(name, old)
