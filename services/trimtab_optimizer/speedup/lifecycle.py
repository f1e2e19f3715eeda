"""Starts speedups, finds a job's earlier ones, and deletes those that are no longer wanted."""

import secrets
from collections.abc import Iterable
from contextlib import suppress

from trimtab_core.errors import InvalidInputError, NotFoundError, WrongStateError
from trimtab_core.masking import Masker
from trimtab_core.names import full_name
from trimtab_experiments import states
from trimtab_experiments.speedups import PARAMETER, SPEEDUP, UNCHANGED, Metric
from trimtab_experiments.states import State
from trimtab_optimizer.engine.lifecycle import Lifecycle
from trimtab_optimizer.secrets.marks import refuse_marks
from trimtab_optimizer.speedup.decisions.reuse import proved_for
from trimtab_protos.trimtab.collector.v1 import JobDeleted
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.events import Event

_KEPT_FOR_A_JOB = 20
_MOST_LESSONS = 30
_MAX_REQUEST_BYTES = 256 * 2**10
_MAX_SECONDS = 10**9
# Leaves room in an experiment's name for what follows the job's.
_MAX_STEM_BYTES = 200


class SpeedupLifecycle:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._records = lifecycle.records

    async def start(self, request: api.StartSpeedupRequest) -> api.Experiment:
        _check(request)
        job = full_name(request.job)
        namespace, _, stem = job.partition("/")
        stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        spec = api.ExperimentSpec(
            parameters=[api.Parameter(PARAMETER, [UNCHANGED])],
            objectives=[api.Objective(Metric.THROUGHPUT, maximize=True)],
            algorithm="speedup",
            baseline={PARAMETER: UNCHANGED},
            max_trials=1,
            parallel=1,
            repeats=1,
            confirmations=0,
            command=api.Command(Masker().command(request.command)),
        )
        experiment = states.new_experiment("", SPEEDUP, job, spec)
        refuse_marks(experiment)
        earlier = await self._records.speedups_in(namespace, _MOST_LESSONS)
        experiment.speedup = api.Speedup(
            request.site, request.memory_limit_bytes, request.timeout_seconds, _lessons(earlier)
        )
        oldest = (await self._records.speedups_of(job))[_KEPT_FOR_A_JOB - 1 :]
        await self._delete(each for each in oldest if each.ended_at)
        while True:
            experiment.name = f"{namespace}/{stem}-speedup-{secrets.token_hex(3)}"
            if await self._lifecycle.create(experiment, api.Caller()):
                return experiment

    async def find_settings(self, request: api.FindSettingsRequest) -> api.ProvedSettings:
        _check_command(request)
        job, command = full_name(request.job), Masker().command(request.command)
        earlier = await self._records.speedups_of(job)
        return proved_for(job, command, request.site or api.Site(), earlier)

    async def on_job_deleted(self, event: Event) -> None:
        job = full_name(event.data_as(JobDeleted).job, "data.job")
        found = await self._records.speedups_of(job)
        await self._delete(e for e in found if e.created_at and e.created_at <= event.time)

    async def _delete(self, experiments: Iterable[api.Experiment]) -> None:
        for experiment in experiments:
            with suppress(NotFoundError):
                await self._lifecycle.forget(await self._lifecycle.stop(experiment.name))


def resume(experiment: api.Experiment) -> None:
    """Only a paused speedup still has a caller to run its trials."""
    if experiment.state not in (State.RUNNING, State.PAUSED):
        raise WrongStateError(
            f"experiment {experiment.name} cannot go on, since its trials ran where it was "
            "started; run `trimtab speedup` again"
        )
    states.enter(experiment, State.RUNNING, "The experiment was resumed")


def _check_command(request: api.StartSpeedupRequest | api.FindSettingsRequest) -> None:
    if not request.command:
        raise InvalidInputError("command: give the words of the job's command")
    if len(bytes(request)) > _MAX_REQUEST_BYTES:
        raise InvalidInputError("command: it is too long; use at most 256 KiB")


def _check(request: api.StartSpeedupRequest) -> None:
    _check_command(request)
    if not 0 <= request.timeout_seconds <= _MAX_SECONDS:
        raise InvalidInputError(f"timeout_seconds: it must be from 0 to {_MAX_SECONDS}")
    if request.memory_limit_bytes < 0:
        raise InvalidInputError("memory_limit_bytes: give a size, or 0 for no limit")


def _lessons(earlier: Iterable[api.Experiment]) -> list[api.Lesson]:
    return [
        api.Lesson(each.name, each.job, result.causes, {c.setting: c.to for c in result.changes})
        for each in earlier
        if each.speedup and (result := each.speedup.result) and result.changes
    ]
