"""What users do to an experiment of any kind: submit, pause, stop and delete it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from trimtab_core.errors import AlreadyExistsError, NotFoundError, OverloadedError, WrongStateError
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_optimizer.engine.context import Context
from trimtab_optimizer.engine.records import Mutation
from trimtab_optimizer.engine.scheduler import Scheduler
from trimtab_optimizer.secrets import missing
from trimtab_optimizer.secrets.marks import Secrets, marks_in, withhold
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime import access
from trimtab_runtime.events import Event
from trimtab_runtime.fairness import team_of

_MOST_OF_A_NAMESPACE = 100


class Lifecycle:
    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self.context = context
        self._scheduler = scheduler
        self.records = context.experiments
        self._secrets = context.experiments.secret_store

    async def submit(
        self,
        wanted: api.Experiment,
        caller: api.Caller,
        record: Callable[[api.Experiment], Awaitable[api.Experiment]],
    ) -> api.Experiment:
        """Store the experiment's secrets, and then let `record` store the masked rest.

        `record` either creates the experiment or changes the one that has its name.
        """
        stored = await self.records.find(wanted.name)
        if stored is None:
            await self._require_room(wanted.name)
        masked, secrets = await self.split(wanted, caller, stored)
        uid = (stored or wanted).uid
        if not secrets.is_empty:
            await self._secrets.put(uid, secrets)
        try:
            recorded = await record(masked)
        except (AlreadyExistsError, OverloadedError):
            if stored is None:
                await self._secrets.delete(uid)
            raise
        if recorded.uid != uid:
            # Meanwhile another call created or deleted an experiment of this name.
            await self._secrets.delete(uid)
            await self._secrets.put(recorded.uid, secrets)
        if missing.is_waiting(recorded):
            return await self.records.change(recorded.name, missing.resume)
        return recorded

    async def split(
        self, wanted: api.Experiment, caller: api.Caller, stored: api.Experiment | None
    ) -> tuple[api.Experiment, Secrets]:
        """The masked experiment and its secrets, as `submit` would store them over `stored`."""
        given = await self.records.find_secrets(stored) if stored else None
        if given is None:
            given = Secrets(caller)
        elif wanted.benchmark and stored and stored.benchmark:
            # A benchmark runs as whoever applied it last, and a search as whoever began it.
            given = replace(given, caller=caller)
        return await asyncio.to_thread(withhold, wanted, given, stored)

    async def restore_environment(
        self, experiment: api.Experiment, caller: api.Caller | None
    ) -> None:
        """Before a resume: if the experiment's own environment is lost, take that of `caller`."""
        if await self.records.find_secrets(experiment):
            return
        if marks_in(spec_of(experiment)) or not (caller and caller.environment):
            raise WrongStateError(f"{experiment.name} cannot go on: {missing.cure(experiment)}")
        directory = await self.records.directory_of(experiment)
        await self._secrets.put(experiment.uid, Secrets(replace(caller, directory=directory)))

    async def create(self, experiment: api.Experiment, caller: api.Caller) -> bool:
        """Store a new experiment and have it driven. False if its name is taken."""
        await self._require_room(experiment.name)
        if is_created := await self.records.create(experiment, caller):
            self._scheduler.notice(experiment.name)
        return is_created

    async def _require_room(self, name: str) -> None:
        """Each experiment under way has a driver and a lease, which cost every team a little."""
        if team_of(access.caller()) is None:
            return
        namespace, active = name.partition("/")[0], await self.records.active()
        if sum(each.name.startswith(f"{namespace}/") for each in active) >= _MOST_OF_A_NAMESPACE:
            raise OverloadedError(
                f"{namespace} has {_MOST_OF_A_NAMESPACE} experiments under way; wait for some to "
                "end, or stop them"
            )

    async def change(
        self, name: str, mutate: Mutation, caller: api.Caller | None = None
    ) -> api.Experiment:
        """Change the experiment, and wake its driver."""
        # Only `get` refuses an unknown name with a suggestion.
        await self.records.get(name)
        changed = await self.records.change(name, mutate, caller=caller)
        self._scheduler.notice(name)
        return changed

    async def pause(self, name: str) -> api.Experiment:
        def pause(experiment: api.Experiment) -> None:
            if experiment.state not in (State.RUNNING, State.PAUSED):
                raise WrongStateError(f"experiment {name} is {experiment.state}, not running")
            states.enter(experiment, State.PAUSED, "Running trials finish, and no more start")

        return await self.change(name, pause)

    async def stop(self, name: str) -> api.Experiment:
        """Returns once nothing runs."""

        def stop(experiment: api.Experiment) -> None:
            if experiment.state in (State.RUNNING, State.PAUSED):
                experiment.state = State.STOPPING

        experiment = await self.change(name, stop)
        while experiment.state == State.STOPPING:
            experiment = await self.records.get_changed(name, experiment.revision)
        return experiment

    async def forget(self, experiment: api.Experiment) -> None:
        """Delete a stopped experiment. Its own document goes last, so this can be repeated."""
        name, uid = experiment.name, experiment.uid

        def announce(stored: api.Experiment) -> list[Event]:
            if stored.uid != uid:
                return []
            if stored.benchmark:
                return [Event.new("benchmark.deleted", name, api.BenchmarkDeleted(name, uid))]
            return [Event.new("experiment.deleted", name, api.ExperimentDeleted(name, uid))]

        # The deletion of its resource may have had the same effect already.
        with suppress(NotFoundError):
            await self.records.change(name, announce)
        await self.context.logs.delete(uid)
        await self.context.trials.delete(uid)
        await self.context.runner.forget(uid)
        await self.records.delete(experiment)
