"""Changes to a stored benchmark: a new manifest, new builds, another try."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_manifests.cpe.jobs import benchmark_of, current_builds, current_jobs, record_of
from trimtab_manifests.cpe.manifest import manifest_of
from trimtab_manifests.cpe.matrix import MAX_JOBS
from trimtab_manifests.cpe.names import check_name
from trimtab_optimizer.benchmarks.decisions import definitions
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue
from trimtab_protos.trimtab.optimizer.v1 import Build, Experiment, Trial

_MAX_BUILD_CHARACTERS = 320
_MAX_BUILDS_AT_ONCE = 100
# Release 0.1.0 left this note where it mixed results, and did not record which they were.
STALE = (
    "benchmarkSpec was edited after some of this build's results were measured; "
    "`trimtab build` measures everything again"
)


def check_builds(names: Sequence[str]) -> list[str]:
    """A build's name reaches a job's command, and those who announce builds may run nothing."""
    if len(names) > _MAX_BUILDS_AT_ONCE:
        raise InvalidInputError(f"builds: announce at most {_MAX_BUILDS_AT_ONCE} at once")
    return [check_name(name, "builds", _MAX_BUILD_CHARACTERS) for name in dict.fromkeys(names)]


def edit(experiment: Experiment, wanted: Experiment, trials: Sequence[Trial]) -> bool:
    """Give the benchmark the manifest and flags of `wanted`. False if nothing differs."""
    if _definition(experiment) == _definition(wanted):
        return False
    old, new, benchmark = spec_of(experiment), spec_of(wanted), benchmark_of(experiment)
    before, after = (json.loads(spec.manifest)["spec"] for spec in (old, new))
    definitions.note_edit(experiment, () if STALE in experiment.notes else trials)
    experiment.notes = wanted.notes
    # A new generation runs failed jobs again. A mere change to the lists of values does not.
    if (old.images, old.oversubscribe) != (new.images, new.oversubscribe) or any(
        before.get(key) != after.get(key) for key in ("benchmarkSpec", "parserKey", "trimtab")
    ):
        benchmark.generation += 1
    new.seed, new.objectives[0].metric = old.seed, old.objectives[0].metric
    experiment.spec, experiment.job = new, wanted.job
    for field in ("job_api_version", "job_kind", "adaptor", "tracks", "search_space"):
        setattr(benchmark, field, getattr(benchmark_of(wanted), field))
    outdated = definitions.outdated_jobs(experiment, trials)
    # A job that the edit brings back may have failed only for being outdated.
    benchmark.generation += not set(benchmark.outdated_jobs) <= set(outdated)
    benchmark.outdated_jobs = outdated
    measured = {record_of(job).build for job in current_jobs(experiment, trials)}
    for build in benchmark.builds:
        build.regressed &= build.name in measured
    return True


def add_builds(experiment: Experiment, names: Sequence[str], trials: Sequence[Trial] = ()) -> bool:
    """Add the builds that are new to the benchmark. False if there are none."""
    builds = benchmark_of(experiment).builds
    known = {build.name for build in builds}
    if not (new := [name for name in names if name not in known]):
        return False
    if experiment.state in (State.SUCCEEDED, State.FAILED):
        # What is installed now is the new build, so an old one can no longer be measured.
        defined = definitions.definitions_of(experiment)
        current = current_builds(benchmark_of(experiment))
        found = (defined.find(job.values) for job in trials if record_of(job).build in current)
        programs = sorted({definition.program for definition in found if definition})
        for build in builds:
            if not build.superseded:
                build.superseded, build.programs = True, programs
        experiment.notes = [note for note in experiment.notes if note != STALE]
    builds += [Build(name, datetime.now(UTC)) for name in new]
    experiment.best = None
    return True


def count_jobs(experiment: Experiment, trials: Sequence[Trial]) -> None:
    """Set the benchmark's number of jobs over all its builds, and refuse too many."""
    manifest = manifest_of(experiment)
    builds, matrix = current_builds(benchmark_of(experiment)), manifest.matrix
    total = len(builds) * matrix.size * matrix.repetitions
    if total <= MAX_JOBS:
        total = JobQueue(manifest, experiment, trials).size
    if total > MAX_JOBS:
        raise InvalidInputError(
            f"builds: {experiment.name} would have {total:,} jobs over all its builds, and a "
            f"benchmark has at most {MAX_JOBS:,}; export it and delete it, or use a new name"
        )
    spec_of(experiment).max_trials = total


def go_on(experiment: Experiment, message: str) -> None:
    if experiment.state == State.STOPPING:
        raise WrongStateError(f"benchmark {experiment.name} is stopping; try again afterwards")
    states.enter(experiment, State.RUNNING, message)


def _definition(experiment: Experiment) -> object:
    spec, benchmark = spec_of(experiment), benchmark_of(experiment)
    return (
        (json.loads(spec.manifest), spec.images, spec.oversubscribe, experiment.job),
        (benchmark.job_api_version, benchmark.job_kind, benchmark.adaptor, benchmark.search_space),
    )
