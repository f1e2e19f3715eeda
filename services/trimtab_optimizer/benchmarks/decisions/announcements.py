"""Turns a parser's result into a job's record, and builds a benchmark's events."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from trimtab_experiments.states import Ending, Reason, State
from trimtab_manifests.cpe.jobs import benchmark_of, current_jobs, record_of
from trimtab_manifests.cpe.names import pairs_id
from trimtab_manifests.cpe.results import in_brief, minimizes, results_of
from trimtab_optimizer.benchmarks.decisions import comparison
from trimtab_optimizer.engine.plan import Announcement
from trimtab_parsers import Result
from trimtab_protos.trimtab.optimizer import v1 as api

_MAX_METRICS = 64
# With values of the greatest length, these keep an event within what NATS takes.
_MOST_BEST = 20
_MOST_DIFFERENCES = 10


def reading_from(result: Result) -> api.Reading:
    return api.Reading(result.key, result.value, result.text(), datetime.now(UTC), result.invalid)


def invalid_run(result: Result) -> Ending:
    return Ending(
        State.FAILED,
        Reason.RUN_INVALID,
        f"{result.key}={result.value:g} does not count: {result.invalid}",
    )


def metrics_from(result: Result) -> dict[str, float]:
    """The performance value first, and then the log's other single numbers."""
    others = [(k, v) for k, v in result.values.items() if isinstance(v, float) and k != result.key]
    return dict([(result.key, result.value), *others][:_MAX_METRICS])


def measured(experiment: api.Experiment, trial: api.Trial) -> Announcement:
    job = record_of(trial)
    data = api.BenchmarkMeasured(
        name=experiment.name,
        uid=experiment.uid,
        build=job.build,
        scenario_id=pairs_id(job.scenarios),
        config_id=pairs_id(job.configurations),
        job=trial.name.partition("/")[2],
        pod=job.pod,
        reading=job.reading,
    )
    return Announcement("benchmark.measured", data)


def outdated(experiment: api.Experiment, trials: Sequence[api.Trial]) -> Announcement:
    numbers = set(benchmark_of(experiment).outdated_jobs)
    jobs = [trial.name.rpartition("-cpeh-")[2] for trial in trials if trial.number in numbers]
    data = api.BenchmarkOutdated(experiment.name, experiment.uid, experiment.revision, jobs)
    return Announcement("benchmark.outdated", data)


def finished(
    experiment: api.Experiment, trials: Sequence[api.Trial], threshold: float
) -> list[Announcement]:
    """The events at a benchmark's end. Marks regressed builds, so that each is announced once."""
    builds, results = benchmark_of(experiment).builds, results_of(experiment, trials)
    names, announcements = [build.name for build in builds], []
    # A job may have started while the last edit was being stored.
    if benchmark_of(experiment).edited:
        announcements.append(outdated(experiment, trials))
    for build in builds if experiment.state != State.STOPPED else ():
        if build.superseded or build.regressed:
            continue
        baseline = comparison.build_before(build.name, names, current_jobs(experiment, trials))
        pairs = comparison.by_build(results, baseline, build.name)
        found = comparison.judge(pairs, minimizes(experiment), threshold)
        if slower := [each for each in found if each.regression]:
            build.regressed = True
            slower.sort(key=lambda each: -abs(each.change or 0))
            worst = [_briefly(each) for each in slower[:_MOST_DIFFERENCES]]
            data = api.BenchmarkRegressed(
                experiment.name, experiment.uid, build.name, baseline, len(slower), worst
            )
            announcements.append(Announcement("benchmark.regressed", data))
    best = [in_brief(each) for each in results if each.best and each.build == names[-1]]
    summary = api.BenchmarkFinished(
        name=experiment.name,
        uid=experiment.uid,
        state=experiment.state,
        reason=experiment.reason,
        build=names[-1],
        best=best[:_MOST_BEST],
        revision=experiment.revision,
    )
    return [*announcements, Announcement("benchmark.finished", summary)]


def _briefly(difference: api.Difference) -> api.Difference:
    assert difference.baseline is not None
    assert difference.candidate is not None
    return replace(
        difference, baseline=in_brief(difference.baseline), candidate=in_brief(difference.candidate)
    )
