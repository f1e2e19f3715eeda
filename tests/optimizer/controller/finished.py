"""A benchmark whose jobs have all succeeded, made without a service."""

import json

from tests.manifests.cpe.manifests import benchmark, items
from trimtab_experiments.states import new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.manifest import spec_for
from trimtab_optimizer.benchmarks.decisions import changes
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue
from trimtab_protos.trimtab.optimizer.v1 import Benchmark, Reading


def finished_benchmark(name, size):
    iteration = {"configurations": items(n=range(size))}
    (manifest,) = Bundle.read(benchmark(name, iteration=iteration)).benchmarks
    experiment = new_experiment(manifest.name, "Benchmark", "", spec_for(manifest))
    experiment.benchmark = Benchmark(job_api_version="batch/v1", job_kind="Job", adaptor="default")
    changes.add_builds(experiment, ["init"])
    agenda, trials = JobQueue(manifest, experiment, []), []
    while trial := agenda.take(trials):
        trial.state, value = "succeeded", -float(trial.values["n"])
        trial.benchmark.reading = Reading("score", value, json.dumps({"series": [value] * 1000}))
        trials.append(trial)
    return manifest, experiment, trials
