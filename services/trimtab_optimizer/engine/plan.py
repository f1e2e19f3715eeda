"""What the engine asks of each kind of experiment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import betterproto2

from trimtab_experiments.states import Ending
from trimtab_experiments.workload import Workload
from trimtab_optimizer.engine.runner import Usage
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial


class Announcement(NamedTuple):
    """An event about the experiment."""

    type: str
    data: betterproto2.Message


class Reader(Protocol):
    """Takes the metrics from one run."""

    def read(self, lines: bytes) -> Ending | None:
        """Take in output. An ending stops the trial there."""

    def metrics(self, saved: Mapping[str, str], usage: Usage) -> dict[str, float]:
        """The result, given what the run saved by RPC. Raises `TrialFailedError` if it has none."""


class Cutoff(NamedTuple):
    """A run that takes longer than this is hopeless, and ends so."""

    seconds: float
    ending: Ending


@runtime_checkable
class TimedReader(Reader, Protocol):
    """A reader that may also stop a run which prints nothing."""

    cutoff: Cutoff | None


class Plan(Protocol):
    """All that a plan knows comes from its arguments, so a new one carries on after a restart.

    `trials` are in order of their numbers, belong to the engine, and may change at any `await`.
    """

    def seconds_to_wait(self, experiment: Experiment, trials: Sequence[Trial]) -> float:
        """How long the next trial must still be held back. 0 if there is no next trial."""

    async def next_trial(self, experiment: Experiment, trials: Sequence[Trial]) -> Trial | None:
        """A new trial, a copy of a finished one with more `planned_runs`, or None for now.

        If this is None while no trial is under way, the experiment ends.
        """

    def workload(self, experiment: Experiment, trial: Trial) -> Workload: ...

    def reader(self, experiment: Experiment, trial: Trial, trials: Sequence[Trial]) -> Reader: ...

    def assess(self, experiment: Experiment, trial: Trial) -> None:
        """Fill in what follows from the runs of `trial`, which has just gained one.

        It may lower `planned_runs`, and the rest are then left out.
        """

    async def conclude(
        self, experiment: Experiment, trial: Trial, ending: Ending, reader: Reader | None
    ) -> tuple[Ending, Sequence[Announcement]]:
        """The trial's final ending and events, saved in one write. `reader` is its last run's."""

    def summarize(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        """Fill in the experiment's results so far."""

    def reason_to_abort(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending | None:
        """How the experiment ends, if it must end without waiting for its running trials."""

    def ending(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending:
        """How the experiment ends, now that it has nothing left to run."""

    def announce_end(
        self, experiment: Experiment, trials: Sequence[Trial]
    ) -> Sequence[Announcement] | None:
        """The events of an experiment that has just ended, or None for `experiment.finished`."""
