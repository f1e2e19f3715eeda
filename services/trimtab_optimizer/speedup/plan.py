"""The engine's plan for a speedup. Each run of the job is a trial, and one runs at a time."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trimtab_experiments import ranking, states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.speedups import PARAMETER, Metric, changes_in, describe
from trimtab_experiments.states import Ending, Reason, Stage, State
from trimtab_experiments.workload import Pod, Workload
from trimtab_optimizer.engine.plan import Announcement, Reader
from trimtab_optimizer.engine.runner import TrialFailedError, Usage
from trimtab_optimizer.speedup.decisions.runs import Conclusion, Run
from trimtab_optimizer.speedup.decisions.search import decide
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial


class SpeedupPlan:
    def seconds_to_wait(self, experiment: Experiment, trials: Sequence[Trial]) -> float:
        return 0

    async def next_trial(self, experiment: Experiment, trials: Sequence[Trial]) -> Trial | None:
        if any(map(states.is_under_way, trials)):
            return None
        # In a thread, because the first proof imports SciPy.
        order = await asyncio.to_thread(_decide, experiment, list(trials))
        if isinstance(order, Conclusion):
            return None
        values = {PARAMETER: describe(order.values)}
        trial = states.new_trial(experiment, len(trials) + 1, values, runs=1)
        trial.stage, trial.order = order.stage, replace(order, trial=trial.number)
        return trial

    def workload(self, experiment: Experiment, trial: Trial) -> Workload:
        return Workload(trial.name, experiment.uid, Pod(()), order=trial.order)

    def reader(self, experiment: Experiment, trial: Trial, trials: Sequence[Trial]) -> Reader:
        return _ProbeReader(trial)

    def assess(self, experiment: Experiment, trial: Trial) -> None:
        trial.runs[-1].stage = trial.stage
        ranking.assess(spec_of(experiment), trial, trial.runs)

    async def conclude(
        self, experiment: Experiment, trial: Trial, ending: Ending, reader: Reader | None
    ) -> tuple[Ending, Sequence[Announcement]]:
        return ending, ()

    def summarize(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        spec = spec_of(experiment)
        if not trials:
            return
        spec.parameters[0].choices = list(dict.fromkeys(t.values[PARAMETER] for t in trials))
        spec.max_trials = len(trials)
        # A run that was cut off says nothing of its settings.
        if trials[-1].reason in ("", Reason.INTERRUPTED, Reason.CALLER_LOST):
            return
        conclusion = _decide(experiment, trials)
        if isinstance(conclusion, Conclusion) and conclusion.result:
            assert experiment.speedup is not None
            result = experiment.speedup.result = conclusion.result
            experiment.best = _best(spec, result, trials)
            experiment.gain = _gain(result, conclusion.ending.message)

    def reason_to_abort(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending | None:
        if trials and trials[-1].reason == Reason.CALLER_LOST:
            return Ending(State.STOPPED, Reason.CALLER_LOST, trials[-1].message)
        return None

    def ending(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending:
        conclusion = _decide(experiment, trials)
        assert isinstance(conclusion, Conclusion)
        return conclusion.ending

    def announce_end(
        self, experiment: Experiment, trials: Sequence[Trial]
    ) -> Sequence[Announcement]:
        """The event names no best trial, which would replace that of `tune` in the job's advice."""
        data = api.ExperimentFinished(
            name=experiment.name,
            uid=experiment.uid,
            kind=experiment.kind,
            state=experiment.state,
            reason=experiment.reason,
            job=experiment.job,
            revision=experiment.revision,
        )
        return [Announcement("experiment.finished", data)]


@dataclass(frozen=True)
class _ProbeReader:
    """Takes a run's result from what the probe measured, and none of it from the output."""

    trial: Trial

    def read(self, lines: bytes) -> None:
        return None

    def metrics(self, saved: Mapping[str, str], usage: Usage) -> dict[str, float]:
        if not all(0 < usage.metrics.get(m, 0) < 1e15 for m in (Metric.THROUGHPUT, Metric.STEPS)):
            raise TrialFailedError(Reason.METRIC_MISSING, "its throughput was not measured")
        seen = self.trial.observations = usage.observations or api.Observations()
        self.trial.units = {Metric.THROUGHPUT: seen.unit}
        return dict(usage.metrics)


def _decide(experiment: Experiment, trials: Sequence[Trial]) -> api.RunOrder | Conclusion:
    assert experiment.speedup is not None
    return decide(experiment.job, experiment.speedup, [_run(experiment, each) for each in trials])


def _run(experiment: Experiment, trial: Trial) -> Run:
    assert experiment.created_at and trial.ended_at  # noqa: PT018
    changes = changes_in(trial.values[PARAMETER])
    ended = (trial.ended_at - experiment.created_at).total_seconds()
    if trial.state != State.SUCCEEDED:
        return Run(changes, ended, failure=Ending(State.FAILED, trial.reason, trial.message))
    measured = trial.runs[0]
    return Run(
        changes,
        ended,
        seconds=measured.seconds,
        throughput=measured.metrics[Metric.THROUGHPUT],
        margin=measured.metrics.get(Metric.MARGIN, 0),
        steps=round(measured.metrics[Metric.STEPS]),
        loss=measured.metrics.get(Metric.LOSS),
        memory_bytes=measured.memory_peak_bytes,
        seen=trial.observations or api.Observations(),
    )


def _best(spec: api.ExperimentSpec, result: api.SpeedupResult, trials: Sequence[Trial]) -> Trial:
    """The winner's last trial with the figures of all its final runs, or else the baseline."""
    if not result.changes:
        return replace(trials[0], observations=None)
    winner = {PARAMETER: describe({each.setting: each.to for each in result.changes})}
    finals = [each for each in trials if each.stage == Stage.FINAL and each.values == winner]
    runs = [run for each in finals for run in each.runs]
    return ranking.judged_by(spec, replace(finals[-1], observations=None), runs)


def _gain(result: api.SpeedupResult, message: str) -> api.Gain:
    return api.Gain(
        verdict="gain" if result.changes else "no gain",
        baseline=result.baseline.throughput if result.baseline else None,
        share=result.speedup - 1,
        message=message,
        interval=[end - 1 for end in result.interval] if result.changes else [],
    )
