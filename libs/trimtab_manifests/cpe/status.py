"""A benchmark and its jobs as Kubernetes resources, with CPE's status fields."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_manifests.cpe import jobs
from trimtab_manifests.cpe.manifest import manifest_of
from trimtab_manifests.cpe.names import FIRST_BUILD, job_hash
from trimtab_manifests.cpe.results import results_of
from trimtab_manifests.reading.conditions import plain_condition, plain_time
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkResult, Caller, Experiment, Trial

Object = dict[str, Any]


def benchmark_resource(experiment: Experiment, trials: Sequence[Trial]) -> Object:
    document = json.loads(spec_of(experiment).manifest)
    created = plain_time(experiment.created_at)
    document["metadata"].update(uid=experiment.uid, creationTimestamp=created)
    conditions = [plain_condition(condition) for condition in experiment.conditions]
    return {**document, "status": {**status_of(experiment, trials), "conditions": conditions}}


def job_resource(experiment: Experiment, trial: Trial) -> Object:
    """A job as a resource. An outdated job has no spec, as only the current one is known."""
    benchmark, (namespace, _, name) = jobs.benchmark_of(experiment), trial.name.partition("/")
    if trial.number in benchmark.outdated_jobs:
        head = {"apiVersion": benchmark.job_api_version, "kind": benchmark.job_kind}
        document: Mapping[str, Any] = {**head, "metadata": {"name": name, "namespace": namespace}}
    else:
        (document,) = jobs.workload_of(manifest_of(experiment), experiment, trial, Caller()).objects
    return {**document, "status": {"conditions": list(map(plain_condition, trial.conditions))}}


def status_of(experiment: Experiment, trials: Sequence[Trial]) -> Object:
    benchmark, matrix = jobs.benchmark_of(experiment), manifest_of(experiment).matrix
    wanted = [job for each in matrix.rounds(jobs.current_builds(benchmark)) for job in each]
    succeeded = [
        trial
        for trial in jobs.current_jobs(experiment, trials)
        if trial.state == State.SUCCEEDED and not jobs.is_searching(trial)
    ]
    every = {job.key: job for job in (*wanted, *map(jobs.job_of, succeeded))}.values()
    results, by_name = results_of(experiment, trials), {trial.name: trial for trial in trials}
    return {
        "hash": [
            {
                "hash": job_hash(*job),
                "build": job.build,
                "iterations": dict(job.values),
                "run": str(job.run),
            }
            for job in every
        ],
        "results": [
            {
                **_summary(result),
                "scenarios": result.scenarios,
                "configID": result.config_id,
                "repetitions": [_repetition(by_name[name]) for name in result.jobs],
            }
            for result in results
        ],
        "bestResults": [_summary(result) for result in results if result.best],
        "builds": [build.name for build in benchmark.builds if build.name != FIRST_BUILD],
        "jobCompleted": f"{len(succeeded)}/{len(every)}",
    }


def _summary(result: BenchmarkResult) -> Object:
    interval = [_decimals(end) for end in (result.low, result.high) if end is not None]
    return {
        "build": result.build,
        "scenarioID": result.scenario_id,
        "configurations": result.configurations,
        "performanceKey": result.key,
        "performanceValue": _decimals(result.mean),
        **({"confidenceInterval": interval} if interval else {}),
    }


def _repetition(trial: Trial) -> Object:
    job = jobs.record_of(trial)
    assert job.reading is not None
    return {
        "run": str(job.run),
        "job": trial.name.partition("/")[2],
        "pod": job.pod,
        "performanceKey": job.reading.key,
        "performanceValue": _decimals(job.reading.value),
        "parseResult": job.reading.parse_result,
        "pushedTime": plain_time(job.reading.parsed_at),
    }


def _decimals(value: float) -> str:
    return f"{value:.6f}"
