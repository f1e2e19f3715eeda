"""Takes one trial through its runs, and records each step."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime

from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.units import format_seconds
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Ending, Reason, State
from trimtab_experiments.workload import Workload
from trimtab_optimizer.engine.context import Context, patiently
from trimtab_optimizer.engine.events import event_of, trial_event
from trimtab_optimizer.engine.logs import LogWriter
from trimtab_optimizer.engine.plan import Plan, Reader
from trimtab_optimizer.engine.records import Lease
from trimtab_optimizer.engine.runner import (
    ContainerUse,
    LeaseLostError,
    TrialFailedError,
    Usage,
)
from trimtab_optimizer.engine.usage import EVERY_SECONDS, FIRST_SECONDS, UsageLog
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Measurement, Trial, TrialUsage
from trimtab_runtime.events import Event

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
MAX_NOTES = 20
BROKEN = Ending(State.FAILED, Reason.INTERNAL_ERROR, "the service's log has the details")


class Execution:
    """Works on its own copy of the trial, and puts each version in `trials` once it is stored."""

    def __init__(
        self,
        context: Context,
        lease: Lease,
        plan: Plan,
        experiment: Experiment,
        trial: Trial,
        trials: list[Trial],
        on_change: Callable[[], None],
    ) -> None:
        self._context = context
        self._lease = lease
        self._plan = plan
        self._experiment = experiment
        self._spec = spec_of(experiment)
        self._time_limit = self._spec.trial_timeout_seconds
        self._trial = deepcopy(trial)
        self._trials = trials
        self._on_change = on_change
        self._log = LogWriter(context.logs, trial.name, lease.uid)
        self._usage = UsageLog()
        self._has_started = asyncio.Event()
        self._reader: Reader | None = None
        self._deadline: asyncio.Timeout | None = None
        self._cut_short: Ending | None = None
        self._is_leaving = False
        # The output of a warm-up is logged, and not read for metrics.
        self._is_warming_up = False

    def leave(self) -> None:
        """Mark the coming cancellation as a handover to another replica, not the trial's end."""
        self._is_leaving = True

    def is_leaving(self) -> bool:
        return self._is_leaving

    def interrupt(self, ending: Ending) -> None:
        if self._cut_short is None:
            self._cut_short = ending
            if self._deadline is not None and not self._deadline.expired():
                self._deadline.reschedule(0)

    async def run(self, adopted_run: int | None) -> None:
        """`adopted_run` is the number of a run that the runner still holds."""
        if adopted_run is not None:
            await patiently(self._log.expect_repeats)
        flushing = asyncio.create_task(self._flush_forever())
        announcing = asyncio.create_task(self._announce_usage_forever())
        try:
            ending = await self._run_all(adopted_run)
        finally:
            flushing.cancel()
            announcing.cancel()
        await asyncio.wait([flushing, announcing])
        await self._conclude(ending)
        await patiently(self._context.runner.release, self._lease.uid, self._trial.name)

    async def _conclude(self, ending: Ending) -> None:
        trial = self._trial
        ending, owed = await self._plan.conclude(self._experiment, trial, ending, self._reader)
        ending = ending._replace(message=self._log.masker.text(ending.message))
        if ending.state != State.SUCCEEDED:
            self._log.heading(f"{ending.reason}: {ending.message}")
        await patiently(self._log.flush)
        if trial.state == State.SUCCEEDED and ending.state != State.FAILED:
            trial.planned_runs = len(trial.runs)
            await self._save(events=[await self._usage_event(running=False)])
            return
        if trial.state == State.SUCCEEDED:
            ending = ending._replace(message=f"when measured again, {ending.message}")
        states.end(trial, ending)
        events = [event_of(self._experiment, announcement) for announcement in owed]
        await self._save(events=[*events, trial_event("trial.finished", self._experiment, trial)])

    def placed(self) -> None:
        seconds = self._time_limit
        if seconds and self._deadline is not None and self._cut_short is None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    async def running(self) -> None:
        trial, events = self._trial, []
        if trial.state == State.PENDING:
            trial.started_at = datetime.now(UTC)
            states.enter(trial, State.RUNNING, "The trial is running")
            events.append(trial_event("trial.started", self._experiment, trial))
        self._reader = self._plan.reader(self._experiment, trial, self._trials)
        await self._save(accepting=True, events=events)
        self._has_started.set()

    def read_from(self, pod: str) -> None:
        self._has_started.set()
        self._reader = self._plan.reader(self._experiment, self._trial, self._trials)
        if pod and self._trial.benchmark:
            self._trial.benchmark.pod = pod

    def read(self, lines: bytes) -> None:
        if self._is_warming_up:
            return
        if self._experiment.benchmark:
            # A benchmark's reader stores the whole log, so it must see no secrets.
            lines = self._log.masker.output(lines)
        if self._reader and (ending := self._reader.read(lines)):
            self.interrupt(ending)

    def output(self, source: str, lines: bytes, *, from_main: bool) -> None:
        if from_main:
            self.read(lines)
        if source:
            prefix = f"[{source}] ".encode()
            lines = b"".join(prefix + line for line in lines.splitlines(keepends=True))
        self._log.write(lines)

    def using(self, use: ContainerUse) -> None:
        self._usage.add(use)

    def note(self, text: str) -> None:
        text = self._log.masker.text(text)
        if text not in self._trial.notes and len(self._trial.notes) < MAX_NOTES:
            self._trial.notes.append(text)

    def left_files(self, folder: str) -> None:
        self._trial.folder = folder

    async def _run_all(self, adopted_run: int | None) -> Ending:
        trial = self._trial
        try:
            secrets = await patiently(self._context.experiments.secrets_of, self._experiment)
            self._log.masker = secrets.masker()
            workload = self._plan.workload(
                secrets.revealed(self._experiment), secrets.revealed_trial(trial)
            )
            workload = replace(workload, caller=secrets.caller)
            self._time_limit = workload.timeout_seconds or self._time_limit
            warmups = self._spec.warmups
            first = -warmups if adopted_run is None else adopted_run
            # Other configurations have run since a leader did, so it is warmed up again.
            warming = range(first, 0) if trial.stage or not trial.runs else ()
            for number in (*warming, *range(len(trial.runs), trial.planned_runs)):
                if number != adopted_run and (trial.planned_runs > 1 or warmups):
                    self._log.heading(
                        f"warm-up {warmups + number + 1}" if number < 0 else f"run {number + 1}"
                    )
                usage = await self._run_once(replace(workload, run_number=number))
                if number >= 0:
                    await self._measure(usage)
                    if number + 1 < trial.planned_runs:
                        await self._save()
        except TrialFailedError as error:
            return Ending(State.FAILED, error.reason, str(error))
        except InvalidInputError as error:
            return Ending(State.FAILED, Reason.START_ERROR, str(error))
        except TimeoutError:
            limit = format_seconds(self._time_limit)
            return self._cut_short or Ending(
                State.FAILED, Reason.DEADLINE_EXCEEDED, f"it was still running after {limit}"
            )
        except LeaseLostError:
            raise
        except Exception:
            log.exception("trial %s could not be run", trial.name)
            return BROKEN
        return Ending(State.SUCCEEDED, Reason.COMPLETED, "the trial gave its metrics")

    async def _run_once(self, workload: Workload) -> Usage:
        if self._cut_short:
            raise TimeoutError
        self._is_warming_up = workload.run_number < 0
        tuned = self._context.tuner.applied(workload.profile) if workload.profile else nullcontext()
        try:
            async with asyncio.timeout(None) as self._deadline, tuned:
                return await self._context.runner.run(workload, self)
        finally:
            self._deadline = None
            self._usage.clear()

    async def _measure(self, usage: Usage) -> None:
        assert self._reader is not None
        saved = await patiently(self._context.trials.saved_result, self._trial.name)
        metrics = await asyncio.to_thread(self._reader.metrics, dict(saved), usage)
        self._trial.runs.append(
            Measurement(
                metrics,
                usage.seconds,
                usage.cpu_seconds,
                usage.memory_peak_bytes,
                cores=list(usage.cores),
                gpus=list(usage.gpus),
                port=usage.port,
            )
        )
        self._plan.assess(self._experiment, self._trial)

    async def _save(self, *, accepting: bool = False, events: Sequence[Event] = ()) -> None:
        trial = deepcopy(self._trial)
        try:
            await patiently(
                self._context.trials.save, self._lease, trial, accepting=accepting, events=events
            )
        except LeaseLostError:
            self.leave()
            raise
        self._trials[trial.number - 1] = trial
        self._on_change()

    async def _announce_usage_forever(self) -> None:
        await self._has_started.wait()
        await asyncio.sleep(FIRST_SECONDS)
        while True:
            event = await self._usage_event(running=True)
            with suppress(UnavailableError):
                await self._context.trials.announce(self._lease, self._trial.name, event)
            await asyncio.sleep(EVERY_SECONDS)

    async def _usage_event(self, *, running: bool) -> Event:
        trial, experiment = self._trial, self._experiment.name
        containers = await self._usage.containers()
        data = TrialUsage(trial.name, experiment, trial.number, running, containers)
        return Event.new("trial.usage", experiment, data)

    async def _flush_forever(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await patiently(self._log.flush)
