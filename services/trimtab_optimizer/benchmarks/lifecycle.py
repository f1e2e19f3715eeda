"""What users do to benchmarks: apply and edit them, announce builds, resume and delete."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict
from datetime import datetime
from typing import TypeVar

from trimtab_core import errors
from trimtab_core.names import full_name
from trimtab_core.terms import BENCHMARK
from trimtab_experiments.states import State
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.jobs import benchmark_of, record_of
from trimtab_manifests.cpe.manifest import BUILD_CONFIG
from trimtab_manifests.cpe.names import FIRST_BUILD
from trimtab_manifests.cpe.results import best_trial
from trimtab_optimizer.benchmarks.admission import Admission
from trimtab_optimizer.benchmarks.decisions import announcements, changes
from trimtab_optimizer.benchmarks.raw_logs import RawLogs
from trimtab_optimizer.engine.events import event_of
from trimtab_optimizer.engine.lifecycle import Lifecycle
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.events import Event

_T = TypeVar("_T")


class BenchmarkLifecycle:
    def __init__(self, lifecycle: Lifecycle, admission: Admission, logs: RawLogs) -> None:
        self._lifecycle = lifecycle
        self._records = lifecycle.context.experiments
        self._trials = lifecycle.context.trials
        self._admission = admission
        self._logs = logs

    async def get(self, name: str) -> api.Experiment:
        experiment = await self._records.get(name, "benchmark")
        if experiment.kind != BENCHMARK:
            raise errors.NotFoundError(
                f"no such benchmark: {name}; there is an experiment of that name"
            )
        return experiment

    async def admit(self, bundle: Bundle, request: api.ApplyRequest) -> list[api.Experiment]:
        """Check all that `apply` would do with the file's benchmarks, and change nothing."""
        if bundle.search_space and not bundle.benchmarks:
            raise errors.InvalidInputError(
                "kind: a ConfigMap is the search space of the Benchmarks in its file; put it there"
            )
        if request.builds and not bundle.benchmarks:
            raise errors.InvalidInputError(
                "builds: only a Benchmark has builds, and the file has none"
            )
        builds, admitted = changes.check_builds(request.builds), []
        for manifest in bundle.benchmarks:
            wanted = await self._admission.admit(manifest, bundle, request)
            changes.add_builds(wanted, builds or [FIRST_BUILD])
            changes.count_jobs(wanted, ())
            if existing := await self._records.find(wanted.name):
                trials = await self._trials.of(existing.uid)
                await asyncio.to_thread(edit, existing, wanted, builds, trials)
            admitted.append(wanted)
        return admitted

    async def apply(self, wanted: api.Experiment, request: api.ApplyRequest) -> api.Experiment:
        """Start a benchmark that `admit` gave, or edit the one of its name."""
        caller, builds = request.caller or api.Caller(), changes.check_builds(request.builds)

        async def record(masked: api.Experiment) -> api.Experiment:
            if await self._lifecycle.create(masked, caller):
                return masked
            if request.create_only:
                raise name_taken(masked.name)
            trials = await self._trials.of((await self.get(masked.name)).uid)
            return await self._lifecycle.change(
                masked.name, lambda stored: edit(stored, masked, builds, trials), caller
            )

        return await self._lifecycle.submit(wanted, caller, record)

    async def announce(self, name: str, kind: str, builds: Sequence[str]) -> list[api.Experiment]:
        """Announce builds to a benchmark, or to those that track the build configuration `name`."""
        if not (builds := changes.check_builds(builds)):
            raise errors.InvalidInputError("builds: name at least one")
        namespace, kind = name.partition("/")[0], kind or BUILD_CONFIG
        # CPE knows the build of a tracked configuration as NAMESPACE-NAME.
        tracked = changes.check_builds([f"{namespace}-{build}" for build in builds])
        targets = dict.fromkeys(await self._records.tracking(f"{kind}/{name}"), tracked)
        if not targets or ((own := await self._records.find(name)) and own.kind == BENCHMARK):
            targets.setdefault((await self.get(name)).name, builds)
        return await _despite_refusals(self._add_builds(*target) for target in targets.items())

    async def announce_completed(self, config: str, build: str, at: datetime) -> None:
        """Announce a build of KIND/NAMESPACE/NAME to the benchmarks that tracked it by then."""

        async def announce(name: str) -> None:
            benchmark = await self.get(name)
            assert benchmark.created_at is not None
            is_known = any(each.name == build for each in benchmark_of(benchmark).builds)
            # Kubernetes gives times in whole seconds.
            if not is_known and at >= benchmark.created_at.replace(microsecond=0):
                await self._add_builds(name, changes.check_builds([build]))

        await _despite_refusals(map(announce, await self._records.tracking(config)))

    async def on_build_completed(self, event: Event) -> None:
        data = event.data_as(api.BuildCompleted)
        try:
            await self.announce(full_name(event.subject, "subject"), data.kind, [data.build])
        except errors.NotFoundError as error:
            raise errors.InvalidInputError(f"subject: {error}") from None

    async def resume(self, request: api.ResumeExperimentRequest, name: str) -> api.Experiment:
        """A benchmark that has failed runs its failed jobs again."""

        def resume(experiment: api.Experiment) -> None:
            if experiment.state == State.SUCCEEDED:
                raise errors.WrongStateError(
                    f"benchmark {name} has run every job; edit it, or announce a build"
                )
            benchmark_of(experiment).generation += experiment.state == State.FAILED
            changes.go_on(experiment, "The benchmark was resumed")

        if any(value is not None for key, value in asdict(request).items() if key != "name"):
            raise errors.InvalidInputError(
                "budgets: a benchmark has none; edit it, and apply it again"
            )
        return await self._lifecycle.change(name, resume)

    async def delete_logs(self, stopped: api.Experiment) -> None:
        jobs = map(record_of, await self._trials.of(stopped.uid))
        await self._logs.delete([job.log_key for job in jobs if job.log_key])

    async def _add_builds(self, name: str, builds: Sequence[str]) -> api.Experiment:
        def add(experiment: api.Experiment) -> None:
            if changes.add_builds(experiment, builds, trials):
                changes.count_jobs(experiment, trials)
                # A benchmark that a user paused or stopped runs the build once it is resumed.
                if experiment.state in (State.SUCCEEDED, State.FAILED):
                    changes.go_on(experiment, "A build was announced")

        trials = await self._trials.of((benchmark := await self.get(name)).uid)
        # Trying it off the event loop first renders the jobs' specs, which are then remembered.
        await asyncio.to_thread(add, benchmark)
        return await self._lifecycle.change(name, add)


async def _despite_refusals(steps: Iterable[Awaitable[_T]]) -> list[_T]:
    """Take every step, and only then raise the first refusal."""
    results, refusals = [], []
    for step in steps:
        try:
            results.append(await step)
        except (errors.InvalidInputError, errors.NotFoundError) as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    return results


def name_taken(name: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError(
        f"metadata.name: {name} exists; choose another name, or edit it with `trimtab apply`"
    )


def edit(
    stored: api.Experiment,
    wanted: api.Experiment,
    builds: Sequence[str],
    trials: Sequence[api.Trial],
) -> list[Event]:
    """Apply a manifest and its builds to a stored benchmark. Returns the events owed."""
    if stored.kind != BENCHMARK:
        raise errors.AlreadyExistsError(
            f"metadata.name: {stored.name} is an experiment's; choose another name, or run "
            f"`trimtab delete experiment {stored.name}`"
        )
    outdated = benchmark_of(stored).outdated_jobs
    # The builds come first, so that those that they supersede keep the images from before the edit.
    has_new_build = changes.add_builds(stored, builds, trials)
    if changes.edit(stored, deepcopy(wanted), trials) or has_new_build:
        stored.best = best_trial(stored, trials)
        changes.count_jobs(stored, trials)
        if stored.state != State.PAUSED:
            changes.go_on(stored, "The benchmark was applied again")
    if benchmark_of(stored).outdated_jobs == outdated:
        return []
    return [event_of(stored, announcements.outdated(stored, trials))]
