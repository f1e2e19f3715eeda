"""A benchmark's record, made by the service's own decisions and with no job really run."""

from tests.manifests.cpe.manifests import benchmark, items
from trimtab_experiments import states
from trimtab_experiments.states import State, new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.manifest import spec_for, stored_manifest
from trimtab_manifests.cpe.results import results_of
from trimtab_optimizer.benchmarks.decisions import changes, comparison
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue
from trimtab_optimizer.benchmarks.lifecycle import edit
from trimtab_optimizer.benchmarks.plan import summarize
from trimtab_protos.trimtab.optimizer import v1 as api


class Simulated:
    def __init__(self, **defaults):
        self.defaults = {"iteration": {"configurations": items(c="ab")}, **defaults}
        self.experiment, self.trials = None, []

    def apply(self, score, *builds, images=None, **spec):
        """Runs what is due, and returns how many jobs that was. A score of None is a failure."""
        (manifest,) = Bundle.read(benchmark("b", **self.defaults | spec)).benchmarks
        wanted = new_experiment(manifest.name, "Benchmark", "", spec_for(manifest))
        wanted.benchmark, wanted.spec.images = api.Benchmark(), images or {}
        if self.experiment is None:
            changes.add_builds(wanted, builds or ["init"], ())
            self.experiment = wanted
        else:
            edit(self.experiment, wanted, builds, self.trials)
        experiment, ran = self.experiment, 0
        queue = JobQueue(stored_manifest(experiment.spec.manifest), experiment, self.trials)
        while trial := queue.take(self.trials):
            job, ran = trial.benchmark, ran + 1
            value = score(trial.values.get("c"), job.run) if callable(score) else score
            trial.state = State.FAILED if value is None else State.SUCCEEDED
            job.reading = None if value is None else api.Reading("score", value)
            self.trials[trial.number - 1 : trial.number] = [trial]
        summarize(experiment, self.trials, queue)
        states.end(experiment, queue.ending(self.trials))
        return ran

    def means(self):
        results = results_of(self.experiment, self.trials)
        return {f"{each.build} {each.config_id}": each.mean for each in results}

    def gate(self, threshold=0.05, **request):
        """Why it fails; empty if it passes."""
        request = api.CompareRequest(threshold=threshold, **request)
        found = comparison.compare(self.experiment, self.trials, request)
        return "; ".join(["regression" for d in found.differences if d.regression] + found.gaps)
