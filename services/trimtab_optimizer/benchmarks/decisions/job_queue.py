"""Which of a benchmark's jobs are wanted, which runs next, and how it all ends."""

from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime

from trimtab_experiments import states
from trimtab_experiments.states import Ending, Reason, State
from trimtab_manifests.cpe import names
from trimtab_manifests.cpe.jobs import benchmark_of, current_builds, is_searching, job_of, record_of
from trimtab_manifests.cpe.manifest import Manifest
from trimtab_manifests.cpe.matrix import Job
from trimtab_manifests.cpe.profiles import AUTO_TUNED
from trimtab_optimizer.benchmarks.decisions.definitions import definitions_of, outdated_jobs
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkJob, Experiment, ProfileSearch, Trial


class JobQueue:
    """The jobs that are due. Valid until the manifest, the builds or the generation change."""

    def __init__(self, manifest: Manifest, experiment: Experiment, trials: Sequence[Trial]) -> None:
        self._manifest = manifest
        self._generation = benchmark_of(experiment).generation
        self._name, self._uid = experiment.name, experiment.uid
        wanted = list(manifest.matrix.interleaved(current_builds(benchmark_of(experiment))))
        self._wanted = {job.key for job in wanted}
        self._definitions = definitions_of(experiment)
        self.outdated = frozenset(outdated_jobs(experiment, trials))
        self._known = {job_of(t).key: t for t in trials if t.number not in self.outdated}
        self._taken = {trial.name for trial in trials}
        self._queue = deque(job for job in wanted if self._is_due(self._known.get(job.key)))
        self._last_started: Job | None = None
        # The wanted jobs, and the others that are on record.
        self.size = len(trials) + len(self._wanted - self._known.keys())

    def take(self, trials: Sequence[Trial]) -> Trial | None:
        if not self._queue:
            return None
        job = self._last_started = self._queue.popleft()
        if failed := self._known.get(job.key):
            trial = started_again(failed)
        else:
            name = names.job_name(self._name, names.job_hash(*job), self._taken)
            self._taken.add(name)
            trial = states.new_trial(Experiment(self._name), len(trials) + 1, dict(job.values), 1)
            trial.name = name
        matrix = self._manifest.matrix
        scenarios, configurations = matrix.split(job.values)
        trial.benchmark = BenchmarkJob(
            build=job.build,
            run=job.run,
            pod=names.pod_name(trial.name.partition("/")[2], self._uid),
            scenarios=scenarios,
            configurations=configurations,
            generation=self._generation,
            definition=self._definitions.find(job.values),
            search=ProfileSearch() if matrix.profile(job.values) == AUTO_TUNED else None,
        )
        return trial

    def unfinished_search(self, trials: Sequence[Trial]) -> Trial | None:
        """A job that is between two rounds of its search for a profile."""
        between = (t for t in trials if is_searching(t) and not states.is_under_way(t))
        return next(filter(self._is_wanted, between), None)

    def seconds_to_wait(self, trials: Sequence[Trial], now: datetime) -> float:
        """`interval` follows a job's end, but holds back no job of a round that has begun."""
        interval, last = self._manifest.interval_seconds, self._last_started
        if not (interval and (self._queue or self.unfinished_search(trials))):
            return 0
        following = self._queue[0] if self._queue and self._manifest.parallel > 1 else None
        if last and following and (last.build, last.run) == (following.build, following.run):
            return 0
        ended = max((trial.ended_at for trial in trials if trial.ended_at), default=None)
        return max(0, interval - (now - ended).total_seconds()) if ended else 0

    def ending(self, trials: Sequence[Trial]) -> Ending:
        current = list(filter(self._is_wanted, trials))
        if missing := len(self._wanted) - len(current):
            message = f"{missing} of {len(self._wanted)} jobs have no result by this parser"
            return Ending(
                State.FAILED, Reason.JOBS_FAILED, f"{message}; `trimtab resume` runs them"
            )
        if not (failed := [trial for trial in current if trial.state != State.SUCCEEDED]):
            return Ending(State.SUCCEEDED, Reason.ALL_JOBS_SUCCEEDED, "every job succeeded")
        example = states.typical_failure(failed)
        return Ending(
            State.FAILED,
            Reason.JOBS_FAILED,
            f"{len(failed)} of {len(current)} jobs failed; in {example.name}, {example.message}",
        )

    def _is_wanted(self, trial: Trial) -> bool:
        return trial.number not in self.outdated and job_of(trial).key in self._wanted

    def _is_due(self, trial: Trial | None) -> bool:
        return trial is None or (
            trial.state == State.FAILED
            and record_of(trial).generation < self._generation
            and not is_searching(trial)
        )


def started_again(trial: Trial) -> Trial:
    trial = deepcopy(trial)
    trial.runs, trial.metrics, trial.planned_runs = [], {}, 1
    states.enter(trial, State.PENDING, "Waiting to run again")
    return trial
