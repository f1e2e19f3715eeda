"""What users do to experiments: start, pause, resume, stop and delete them."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime

from trimtab.errors import AlreadyExistsError, WrongStateError
from trimtab_optimizer.engine import states
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.engine.scheduler import Scheduler
from trimtab_optimizer.experiments.space import Space
from trimtab_optimizer.experiments.spec import completed, spec_of, with_seed
from trimtab_optimizer.workloads import workload_for
from trimtab_protos.trimtab.optimizer.v1 import (
    Caller,
    Experiment,
    ExperimentSpec,
    ResumeExperimentRequest,
    TrialCounts,
)

_BUDGETS = ("max_trials", "parallel", "max_failures", "timeout_seconds")
_POLL_SECONDS = 0.2


def new_experiment(name: str, kind: str, job: str, spec: ExperimentSpec) -> Experiment:
    experiment = Experiment(
        name=name,
        uid=str(uuid.uuid4()),
        kind=kind,
        job=job,
        spec=with_seed(spec),
        created_at=datetime.now(UTC),
        counts=TrialCounts(),
    )
    states.set_condition(experiment, "Created", "The experiment is created")
    states.enter(experiment, states.RUNNING, "The experiment is running")
    return experiment


class Lifecycle:
    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self._context = context
        self._records = context.experiments
        self._scheduler = scheduler

    def check(self, experiment: Experiment, caller: Caller) -> None:
        """Refuse now what the runner would refuse of the largest trial."""
        spec = spec_of(experiment)
        for values in filter(None, (Space(spec.parameters).largest(), spec.baseline)):
            trial = states.trial_name(experiment, 1)
            self._context.runner.check(workload_for(experiment, trial, values, caller))

    async def start(self, experiment: Experiment, caller: Caller) -> Experiment:
        if not await self._records.create(experiment, caller):
            raise AlreadyExistsError(
                f"name: experiment {experiment.name} exists; choose another name, go on with "
                "`trimtab resume`, or remove it with `trimtab delete experiment`"
            )
        self._scheduler.notice(experiment.name)
        return experiment

    async def pause(self, name: str) -> Experiment:
        def pause(experiment: Experiment) -> None:
            if experiment.state not in (states.RUNNING, states.PAUSED):
                raise WrongStateError(f"experiment {name} is {experiment.state}, not running")
            states.enter(experiment, states.PAUSED, "Running trials finish, and no more start")

        await self._records.get(name)
        paused = await self._records.change(name, pause)
        self._scheduler.notice(name)
        return paused

    async def resume(self, name: str, request: ResumeExperimentRequest) -> Experiment:
        def resume(experiment: Experiment) -> None:
            if experiment.state == states.STOPPING:
                raise WrongStateError(f"experiment {name} is stopping; resume it afterwards")
            changes = {b: value for b in _BUDGETS if (value := getattr(request, b)) is not None}
            experiment.spec = completed(replace(spec_of(experiment), **changes), {})
            _check_can_go_on(experiment)
            states.enter(experiment, states.RUNNING, "The experiment was resumed")

        await self._records.get(name)
        resumed = await self._records.change(name, resume)
        self._scheduler.notice(name)
        return resumed

    async def stop(self, name: str) -> Experiment:
        def stop(experiment: Experiment) -> None:
            if experiment.state in (states.RUNNING, states.PAUSED):
                experiment.state = states.STOPPING

        await self._records.get(name)
        experiment = await self._records.change(name, stop)
        self._scheduler.notice(name)
        while experiment.state == states.STOPPING:
            experiment = await self._records.get_changed(name, experiment.revision, _POLL_SECONDS)
        return experiment

    async def delete(self, name: str) -> Experiment:
        """Its own document goes last, so that a delete that was cut short can be repeated."""
        experiment = await self.stop(name)
        await self._context.logs.delete(experiment.uid)
        await self._context.trials.delete(experiment.uid)
        await self._context.runner.forget(experiment.uid)
        await self._records.delete(experiment)
        return experiment


def _check_can_go_on(experiment: Experiment) -> None:
    spec, counts = spec_of(experiment), experiment.counts or TrialCounts()
    made = counts.pending + counts.running + counts.succeeded + counts.failed + counts.killed
    problem = ""
    if spec.timeout_seconds and experiment.seconds >= spec.timeout_seconds:
        problem = "its time limit is spent; give a longer --timeout"
    elif spec.max_failures is not None and counts.failed > spec.max_failures:
        problem = f"{counts.failed} trials have failed; give --max-failures {counts.failed} or more"
    elif experiment.reason == "TooManyFailures" and spec.max_failures is None:
        problem = "its first trials all failed; give --max-failures to try more"
    elif experiment.reason in ("GoalReached", "SpaceSpent"):
        problem = experiment.message
    elif experiment.reason in ("BudgetSpent", "NothingMeetsLimits", "NoTrialSucceeded"):
        if made >= Space(spec.parameters).size + bool(spec.baseline):
            problem = "every configuration has been tried"
        elif made >= spec.max_trials:
            problem = f"it has run {made} trials; give a higher --trials"
    if problem:
        raise WrongStateError(f"experiment {experiment.name} cannot go on: {problem}")
