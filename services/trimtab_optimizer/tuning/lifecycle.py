"""What users do to searches: start them, apply them again with new budgets, and resume them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trimtab_core.errors import AlreadyExistsError, WrongStateError
from trimtab_experiments import states
from trimtab_experiments.spec import completed, most_trials, space_of, spec_of
from trimtab_experiments.states import Reason, State
from trimtab_manifests.morphling import manifest as morphling
from trimtab_optimizer.engine.lifecycle import Lifecycle
from trimtab_optimizer.tuning.decisions.commands import workload_for
from trimtab_protos.trimtab.optimizer import v1 as api

_BUDGETS = ("max_trials", "parallel", "max_failures", "timeout_seconds")
_OUT_OF_TRIALS = (Reason.BUDGET_SPENT, Reason.NOTHING_MEETS_LIMITS, Reason.NO_TRIAL_SUCCEEDED)


class SearchLifecycle:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._context = lifecycle.context
        self._records = lifecycle.context.experiments

    def check(self, experiment: api.Experiment, caller: api.Caller) -> None:
        """Refuse now what the runner would refuse of the largest trial."""
        spec = spec_of(experiment)
        trial, largest = states.trial_name(experiment, 1), space_of(spec).largest()
        for values in [largest, spec.baseline] if spec.baseline else [largest]:
            self._context.runner.check(workload_for(experiment, trial, values, caller))

    async def start(self, experiment: api.Experiment, caller: api.Caller) -> api.Experiment:
        """Start a search. Its name must be free, unless it repeats one whose secrets are lost."""
        existing = await self._records.find(experiment.name)
        if existing is None:
            return await self._lifecycle.submit(experiment, caller, partial(self._new, caller))
        is_lost = await self._records.find_secrets(existing) is None
        if is_lost and await self._is_same(existing, experiment, caller):
            return await self.apply(experiment, caller)
        raise _taken(experiment.name)

    async def _new(self, caller: api.Caller, experiment: api.Experiment) -> api.Experiment:
        if not await self._lifecycle.create(experiment, caller):
            raise _taken(experiment.name)
        return experiment

    async def _is_same(
        self, existing: api.Experiment, wanted: api.Experiment, caller: api.Caller
    ) -> bool:
        masked, _ = await self._lifecycle.split(wanted, caller, existing)
        return _essence(existing) == _essence(masked)

    async def admit(self, experiments: Sequence[api.Experiment], caller: api.Caller) -> None:
        """Check what `apply` would do. An existing experiment may change only its budgets."""
        for experiment in experiments:
            existing = await self._records.find(experiment.name)
            if existing is None:
                self.check(experiment, caller)
                is_trial = experiment.kind == morphling.TRIAL
                if is_trial and await self._context.trials.find(experiment.name):
                    raise AlreadyExistsError(
                        f"metadata.name: {experiment.name} is taken by an experiment's trial"
                    )
            elif not await self._is_same(existing, experiment, caller):
                raise AlreadyExistsError(
                    f"metadata.name: {experiment.name} exists, and only its budgets may change; "
                    f"choose another name, or run `trimtab delete experiment {experiment.name}`"
                )

    async def apply(self, experiment: api.Experiment, caller: api.Caller) -> api.Experiment:
        if existing := await self._records.find(experiment.name):
            return await self._lifecycle.submit(experiment, caller, partial(self._update, existing))
        return await self.start(experiment, caller)

    async def _update(self, existing: api.Experiment, wanted: api.Experiment) -> api.Experiment:
        budgets = {name: getattr(spec_of(wanted), name) for name in _BUDGETS}
        if replace(spec_of(existing), **budgets) == existing.spec:
            return existing
        if manifest := spec_of(existing).manifest:
            manifest = morphling.with_extensions_of(manifest, spec_of(wanted).manifest)
        try:
            return await self._go_on(existing.name, {**budgets, "manifest": manifest})
        except WrongStateError:
            # The new budgets leave nothing to run, so what the manifest describes is done.
            return existing

    async def resume(self, name: str, request: api.ResumeExperimentRequest) -> api.Experiment:
        changes = {b: value for b in _BUDGETS if (value := getattr(request, b)) is not None}
        return await self._go_on(name, changes)

    async def _go_on(self, name: str, changes: Mapping[str, Any]) -> api.Experiment:
        def resume(experiment: api.Experiment) -> None:
            if experiment.state == State.STOPPING:
                raise WrongStateError(f"experiment {name} is stopping; resume it afterwards")
            was_hopeless = (
                experiment.reason == Reason.TOO_MANY_FAILURES
                and spec_of(experiment).max_failures is None
            )
            experiment.spec = completed(replace(spec_of(experiment), **changes), {})
            _check_can_go_on(experiment, was_hopeless=was_hopeless)
            states.enter(experiment, State.RUNNING, "The experiment was resumed")

        return await self._lifecycle.change(name, resume)


def _taken(name: str) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"name: experiment {name} exists; choose another name, go on with "
        "`trimtab resume`, or remove it with `trimtab delete experiment`"
    )


def _essence(experiment: api.Experiment) -> object:
    """The parts that must be equal for two manifests to describe the same experiment."""
    spec = spec_of(experiment)
    templates = morphling.experiment_part(json.loads(spec.manifest)) if spec.manifest else {}
    blank = api.ExperimentSpec()
    fixed = replace(spec, **{key: getattr(blank, key) for key in (*_BUDGETS, "seed", "manifest")})
    return (
        experiment.kind,
        experiment.at_caller,
        fixed,
        [templates.get(key) for key in morphling.TRIAL_FIELDS],
    )


def _check_can_go_on(experiment: api.Experiment, *, was_hopeless: bool) -> None:
    spec, counts = spec_of(experiment), experiment.counts or api.TrialCounts()
    made = counts.pending + counts.running + counts.succeeded + counts.failed + counts.killed
    problem = ""
    if spec.timeout_seconds and experiment.seconds >= spec.timeout_seconds:
        problem = "its time limit is spent; give a longer --timeout"
    elif spec.max_failures is not None and counts.failed > spec.max_failures:
        problem = f"{counts.failed} trials have failed; give --max-failures {counts.failed} or more"
    elif was_hopeless and spec.max_failures is None:
        problem = "its first trials all failed; give --max-failures to try more"
    elif experiment.reason in (Reason.GOAL_REACHED, Reason.SPACE_SPENT):
        problem = experiment.message
    elif experiment.reason in _OUT_OF_TRIALS:
        if made >= most_trials(spec):
            problem = "every configuration has been tried"
        elif made >= spec.max_trials:
            problem = f"it has run {made} trials; give a higher --trials"
    if problem:
        raise WrongStateError(f"experiment {experiment.name} cannot go on: {problem}")
