"""The engine's plan for a benchmark: run each job of the matrix, keep its log and parse it."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from trimtab_core.errors import TrimtabError
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Ending, Reason, State
from trimtab_experiments.workload import Workload
from trimtab_manifests.cpe import jobs
from trimtab_manifests.cpe.manifest import Manifest, manifest_of
from trimtab_manifests.cpe.profiles import SearchSpace
from trimtab_manifests.cpe.results import best_trial
from trimtab_optimizer.benchmarks.decisions import announcements, profile_search
from trimtab_optimizer.benchmarks.decisions.definitions import source_of
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue, started_again
from trimtab_optimizer.benchmarks.pushgateway import Pushgateway
from trimtab_optimizer.benchmarks.raw_logs import RawLogs, log_key
from trimtab_optimizer.engine.capture import Capture
from trimtab_optimizer.engine.plan import Announcement, Reader
from trimtab_optimizer.engine.runner import TrialFailedError, Usage
from trimtab_parsers import Result, find_parser
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment, Reading, Trial

_TIMEOUT_CURE = "; spec.trimtab.jobTimeout or the job's activeDeadlineSeconds allows more"


class BenchmarkPlan:
    def __init__(self, caller: Caller, logs: RawLogs, gateway: Pushgateway) -> None:
        self._caller = caller
        self._logs = logs
        self._gateway = gateway
        self._known_queue: tuple[object, JobQueue] | None = None

    def seconds_to_wait(self, experiment: Experiment, trials: Sequence[Trial]) -> float:
        return self._queue(experiment, trials).seconds_to_wait(trials, datetime.now(UTC))

    async def next_trial(self, experiment: Experiment, trials: Sequence[Trial]) -> Trial | None:
        queue, manifest = self._queue(experiment, trials), manifest_of(experiment)
        searching = queue.unfinished_search(trials)
        trial = started_again(searching) if searching else queue.take(trials)
        if trial and (search := jobs.record_of(trial).search) is not None:
            await asyncio.to_thread(
                profile_search.choose_next,
                search,
                SearchSpace(jobs.benchmark_of(experiment).search_space),
                minimize=manifest.minimize,
                most_rounds=manifest.tuning_rounds,
                seed=(spec_of(experiment).seed or 0) + trial.number,
            )
        return trial

    def workload(self, experiment: Experiment, trial: Trial) -> Workload:
        outdated = jobs.benchmark_of(experiment).outdated_jobs
        # A job that waited through an edit would run the new spec under the old definition.
        if trial.state == State.PENDING and trial.number in outdated:
            raise TrialFailedError(
                Reason.OUTDATED, "the benchmark was edited before this job could run"
            )
        return jobs.workload_of(manifest_of(experiment), experiment, trial, self._caller)

    def reader(self, experiment: Experiment, trial: Trial, trials: Sequence[Trial]) -> Reader:
        return _Capture()

    def assess(self, experiment: Experiment, trial: Trial) -> None:
        """A job's metrics come from its whole log, in `conclude`."""

    async def conclude(
        self, experiment: Experiment, trial: Trial, ending: Ending, reader: Reader | None
    ) -> tuple[Ending, list[Announcement]]:
        job, manifest, reading = jobs.record_of(trial), manifest_of(experiment), None
        if isinstance(reader, _Capture):
            log = reader.log()
            _note(trial, reader.note())
            await self._keep(experiment, trial, log)
            if ending.state == State.SUCCEEDED and manifest.parser:
                try:
                    parser = await asyncio.to_thread(find_parser, manifest.parser, "spec.parserKey")
                    result = await asyncio.to_thread(parser, log)
                except TrimtabError as error:
                    ending = Ending(State.FAILED, Reason.NO_RESULT, str(error))
                else:
                    if result.invalid:
                        ending = announcements.invalid_run(result)
                    else:
                        reading = await self._record(manifest, trial, parser.kind, result)
        if ending.reason == Reason.DEADLINE_EXCEEDED:
            ending = ending._replace(message=ending.message + _TIMEOUT_CURE)
        if job.search is None:
            job.reading = reading
        elif ending.state != State.KILLED:
            profile_search.record_run(job, reading)
            if job.reading:
                ending = Ending(
                    State.SUCCEEDED, Reason.COMPLETED, "its search for a profile is over"
                )
        is_measured = job.reading is not None and not jobs.is_searching(trial)
        return ending, [announcements.measured(experiment, trial)] if is_measured else []

    def summarize(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        summarize(experiment, trials, self._queue(experiment, trials))

    def reason_to_abort(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending | None:
        return None

    def ending(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending:
        return self._queue(experiment, trials).ending(trials)

    def announce_end(self, experiment: Experiment, trials: Sequence[Trial]) -> list[Announcement]:
        threshold = manifest_of(experiment).regression_threshold
        return announcements.finished(experiment, trials, threshold)

    async def _keep(self, experiment: Experiment, trial: Trial, log: bytes) -> None:
        job = jobs.record_of(trial)
        benchmark, name = (each.partition("/")[2] for each in (experiment.name, trial.name))
        key = log_key(benchmark, self._logs.cluster, name, job.pod)
        try:
            note, job.log_key = await self._logs.put(key, log), key
        except OSError as error:
            note = f"raw logs were not kept: {error.strerror}"
        _note(trial, note)

    async def _record(
        self, manifest: Manifest, trial: Trial, parser: str, result: Result
    ) -> Reading:
        for note in result.notes:
            _note(trial, note)
        trial.metrics = announcements.metrics_from(result)
        trial.runs[-1].metrics = dict(trial.metrics)
        # The gateway's grouping already has labels of these names.
        labels = {n: v for n, v in trial.values.items() if n not in ("job", "benchmark", "cluster")}
        try:
            await self._gateway.push(
                parser,
                result,
                job=trial.name.partition("/")[2],
                benchmark=manifest.name.partition("/")[2],
                cluster=self._logs.cluster,
                labels=labels,
            )
        except TrimtabError as error:
            _note(trial, f"results were not pushed: {error}")
        return await asyncio.to_thread(announcements.reading_from, result)

    def _queue(self, experiment: Experiment, trials: Sequence[Trial]) -> JobQueue:
        benchmark = jobs.benchmark_of(experiment)
        basis = source_of(experiment), jobs.current_builds(benchmark), benchmark.generation
        if self._known_queue is None or self._known_queue[0] != basis:
            self._known_queue = basis, JobQueue(manifest_of(experiment), experiment, trials)
        return self._known_queue[1]


def summarize(experiment: Experiment, trials: Sequence[Trial], queue: JobQueue) -> None:
    spec = spec_of(experiment)
    jobs.benchmark_of(experiment).outdated_jobs = sorted(queue.outdated)
    spec.max_trials, experiment.best = queue.size, best_trial(experiment, trials)
    if experiment.best:
        spec.objectives[0].metric = next(iter(experiment.best.metrics))


class _Capture(Capture):
    def metrics(self, saved: Mapping[str, str], usage: Usage) -> dict[str, float]:
        return {}


def _note(trial: Trial, text: str | None) -> None:
    if text and text not in trial.notes:
        trial.notes.append(text)
