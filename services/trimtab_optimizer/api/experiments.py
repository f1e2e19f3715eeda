"""The Experiments API: start, read and control searches and benchmarks."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator

from trimtab_core.access.roles import Role
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_core.terms import TRIALS_PER_PAGE, TUNE
from trimtab_experiments.spec import completed, experiment_name
from trimtab_experiments.states import is_under_way, new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe import status as cpe
from trimtab_manifests.morphling import status
from trimtab_optimizer.api.access import check_bundle, require_pods
from trimtab_optimizer.secrets.marks import masked_plan, refuse_marks
from trimtab_optimizer.speedup import lifecycle as speedups
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.tuning import at_caller
from trimtab_optimizer.tuning.decisions import export
from trimtab_optimizer.tuning.decisions.commands import check_command
from trimtab_optimizer.tuning.decisions.serving import add_implied_limit
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.access.audit import record_subject

_EXPERIMENTS_PER_PAGE = 100
_WAIT_SECONDS = 1.0
_LOG_POLL_SECONDS = 0.3


class ExperimentsApi(api.ExperimentsBase):
    def __init__(self, submissions: Submissions) -> None:
        self._lifecycle = lifecycle = submissions.lifecycle
        self._experiments = lifecycle.context.experiments
        self._trials = lifecycle.context.trials
        self._logs = lifecycle.context.logs
        self._searches = submissions.searches
        self._benchmarks = submissions.benchmarks
        self._submissions = submissions

    @allow(Access.MEMBER, "name", "job", scoped=True)
    async def tune(self, message: api.TuneRequest) -> api.Experiment:
        spec = completed(message.spec or api.ExperimentSpec(), {})
        if spec.manifest or spec.images:
            raise InvalidInputError("spec.manifest: submit a manifest with Apply")
        name = experiment_name(message.name or f"tune-{secrets.token_hex(3)}", "name")
        experiment = new_experiment(name, TUNE, message.job and full_name(message.job), spec)
        experiment.notes = [*check_command(spec), *add_implied_limit(spec)]
        refuse_marks(experiment)
        record_subject(caller().require(name, "name"))
        origin = message.caller or api.Caller()
        if caller().role is not Role.ADMIN and message.can_attend:
            at_caller.move_to_caller(experiment)
            origin = api.Caller(origin.directory)
        else:
            # No cluster runs a plain command.
            require_pods(caller(), has_pods=False)
            self._searches.check(experiment, origin)
        return await self._searches.start(experiment, origin)

    @allow(Access.MEMBER, "job", scoped=True)
    async def apply(self, message: api.ApplyRequest) -> api.ApplyReply:
        require_pods(caller(), has_pods=self._submissions.has_pods)
        bundle = await asyncio.to_thread(Bundle.read, message.file)
        check_bundle(caller(), bundle)
        record_subject(", ".join([*bundle.names, *bundle.operators]))
        return await self._submissions.apply(bundle, message)

    @allow(Access.VIEWER, scoped=True)
    async def plan(self, message: api.PlanRequest) -> api.PlanReply:
        def expand() -> list[api.Expansion]:
            return list(map(masked_plan, Bundle.read(message.file).expand()))

        return api.PlanReply(await asyncio.to_thread(expand))

    @allow(Access.VIEWER, "name")
    async def get_experiment(self, message: api.GetExperimentRequest) -> api.Experiment:
        experiment = await self._experiments.get_changed(
            _name(message.name), message.known_revision, _WAIT_SECONDS
        )
        experiment.trials = await self._trials.of(
            experiment.uid, after=message.after_trial, limit=TRIALS_PER_PAGE
        )
        return experiment

    @allow(Access.VIEWER, scoped=True)
    async def list_experiments(
        self, message: api.ListExperimentsRequest
    ) -> api.ListExperimentsReply:
        page = await self._experiments.page(
            message.page_token, _EXPERIMENTS_PER_PAGE, caller().query("_id")
        )
        token = page[-1].name if len(page) == _EXPERIMENTS_PER_PAGE else ""
        return api.ListExperimentsReply(experiments=page, next_page_token=token)

    @allow(Access.VIEWER, "name")
    async def get_trial(self, message: api.NameRequest) -> api.Trial:
        return await self._trials.get(_name(message.name))

    @allow(Access.VIEWER, "name")
    async def get_resource(self, message: api.NameRequest) -> api.Resource:
        name = _name(message.name)
        if trial := await self._trials.find(name):
            experiment = await self._experiments.get(trial.experiment)
            of_trial = cpe.job_resource if experiment.benchmark else status.trial_resource
            return api.Resource(json.dumps(of_trial(experiment, trial)))
        experiment = await self._experiments.get(name)
        trials = await self._trials.of(experiment.uid)
        of_all = cpe.benchmark_resource if experiment.benchmark else status.experiment_resource
        return api.Resource(json.dumps(await asyncio.to_thread(of_all, experiment, trials)))

    @allow(Access.VIEWER, "name")
    async def export_experiment(self, message: api.ExportExperimentRequest) -> api.Export:
        write = {"csv": export.as_csv, "optuna": export.as_study}.get(message.format)
        if write is None:
            raise InvalidInputError(f"format: {message.format[:60]!r} must be csv or optuna")
        experiment = await self._experiments.get(_name(message.name))
        if experiment.benchmark and write is export.as_study:
            raise InvalidInputError("format: a benchmark is no search; export it as csv")
        trials = await self._trials.of(experiment.uid)
        return api.Export(await asyncio.to_thread(write, experiment, trials))

    @allow(Access.VIEWER, "trial")
    async def read_log(self, message: api.ReadLogRequest) -> AsyncIterator[api.LogChunk]:
        name, position = _name(message.trial), 0
        while True:
            # Read first: a trial's log is complete by the time its end is stored.
            trial = await self._trials.get(name)
            async for end, data in self._logs.read(name, position):
                position = end
                yield api.LogChunk(data)
            if not (message.follow and is_under_way(trial)):
                return
            await asyncio.sleep(_LOG_POLL_SECONDS)

    @allow(Access.MEMBER, "name")
    async def pause_experiment(self, message: api.NameRequest) -> api.Experiment:
        return await self._lifecycle.pause(_name(message.name))

    @allow(Access.MEMBER, "name")
    async def resume_experiment(self, message: api.ResumeExperimentRequest) -> api.Experiment:
        experiment = await self._experiments.get(name := _name(message.name))
        if experiment.speedup is not None:
            return await self._lifecycle.change(name, speedups.resume)
        if experiment.at_caller:
            at_caller.check_can_resume(experiment)
        else:
            require_pods(caller(), has_pods=self._submissions.has_pods)
        await self._lifecycle.restore_environment(experiment, message.caller)
        message.caller = None
        if experiment.benchmark:
            return await self._benchmarks.resume(message, name)
        return await self._searches.resume(name, message)

    @allow(Access.MEMBER, "name")
    async def stop_experiment(self, message: api.NameRequest) -> api.Experiment:
        return await self._lifecycle.stop(_name(message.name))

    @allow(Access.MEMBER, "name")
    async def delete_experiment(self, message: api.NameRequest) -> api.Experiment:
        return await self._submissions.delete(_name(message.name))


def _name(text: str) -> str:
    return full_name(text, "name")
