"""Takes one trial through its runs, and records each step."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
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
from trimtab_optimizer.engine.plan import Plan, Reader, TimedReader
from trimtab_optimizer.engine.records import Lease
from trimtab_optimizer.engine.runner import ContainerUse, LeaseLostError, TrialFailedError, Usage
from trimtab_optimizer.engine.usage import EVERY_SECONDS, FIRST_SECONDS, UsageLog
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Measurement, Trial, TrialUsage
from trimtab_runtime.events import Event

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
MAX_NOTES = 20
BROKEN = Ending(State.FAILED, Reason.INTERNAL_ERROR, "the service's log has the details")


@dataclass
class Execution:
    """Works on its own copy of the trial, and puts each version in `trials` once it is stored."""

    context: Context
    lease: Lease
    plan: Plan
    experiment: Experiment
    trial: Trial
    trials: list[Trial]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.trial = deepcopy(self.trial)
        self._spec = spec_of(self.experiment)
        self._time_limit = self._spec.trial_timeout_seconds
        self._log = LogWriter(self.context.logs, self.trial.name, self.lease.uid)
        self._usage = UsageLog()
        self._has_started = asyncio.Event()
        self._reader: Reader | None = None
        self._deadline: asyncio.Timeout | None = None
        self._cutoff: asyncio.TimerHandle | None = None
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
        await patiently(self.context.runner.release, self.lease.uid, self.trial.name)

    async def _conclude(self, ending: Ending) -> None:
        trial = self.trial
        ending, owed = await self.plan.conclude(self.experiment, trial, ending, self._reader)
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
        events = [event_of(self.experiment, announcement) for announcement in owed]
        await self._save(events=[*events, trial_event("trial.finished", self.experiment, trial)])

    def placed(self) -> None:
        seconds = self._time_limit
        if seconds and self._deadline is not None and self._cut_short is None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    async def running(self) -> None:
        trial, events = self.trial, []
        if trial.state == State.PENDING:
            trial.started_at = datetime.now(UTC)
            states.enter(trial, State.RUNNING, "The trial is running")
            events.append(trial_event("trial.started", self.experiment, trial))
        self._reader = self.plan.reader(self.experiment, trial, self.trials)
        await self._save(accepting=True, events=events)
        self._has_started.set()
        cutoff = self._reader.cutoff if isinstance(self._reader, TimedReader) else None
        if cutoff and not (self._is_warming_up or self._cutoff):
            loop = asyncio.get_running_loop()
            self._cutoff = loop.call_later(cutoff.seconds, self.interrupt, cutoff.ending)

    def read_from(self, pod: str) -> None:
        self._has_started.set()
        self._reader = self.plan.reader(self.experiment, self.trial, self.trials)
        if pod and self.trial.benchmark:
            self.trial.benchmark.pod = pod

    def read(self, lines: bytes) -> None:
        if self._is_warming_up:
            return
        if self.experiment.benchmark:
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
        if text not in self.trial.notes and len(self.trial.notes) < MAX_NOTES:
            self.trial.notes.append(text)

    def left_files(self, folder: str) -> None:
        self.trial.folder = folder

    async def _run_all(self, adopted_run: int | None) -> Ending:
        trial = self.trial
        try:
            secrets = await patiently(self.context.experiments.secrets_of, self.experiment)
            self._log.masker = secrets.masker()
            workload = self.plan.workload(
                secrets.revealed(self.experiment), secrets.revealed_trial(trial)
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
                    if number + 1 >= trial.planned_runs:
                        break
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
        tuned = self.context.tuner.applied(workload.profile) if workload.profile else nullcontext()
        try:
            async with asyncio.timeout(None) as self._deadline, tuned:
                return await self.context.runner.run(workload, self)
        finally:
            if self._cutoff:
                self._cutoff.cancel()
            self._deadline = self._cutoff = None
            self._usage.clear()

    async def _measure(self, usage: Usage) -> None:
        assert self._reader is not None
        saved = await patiently(self.context.trials.saved_result, self.trial.name)
        metrics = await asyncio.to_thread(self._reader.metrics, dict(saved), usage)
        self.trial.runs.append(
            Measurement(
                metrics,
                usage.seconds,
                usage.cpu_seconds,
                usage.memory_peak_bytes,
                cores=list(usage.cores),
                gpus=list(usage.gpus),
                port=usage.port,
                server_reused=usage.server_reused,
            )
        )
        self.plan.assess(self.experiment, self.trial)

    async def _save(self, *, accepting: bool = False, events: Sequence[Event] = ()) -> None:
        trial = deepcopy(self.trial)
        try:
            await patiently(
                self.context.trials.save, self.lease, trial, accepting=accepting, events=events
            )
        except LeaseLostError:
            self.leave()
            raise
        self.trials[trial.number - 1] = trial
        self.on_change()

    async def _announce_usage_forever(self) -> None:
        await self._has_started.wait()
        await asyncio.sleep(FIRST_SECONDS)
        while True:
            event = await self._usage_event(running=True)
            with suppress(UnavailableError):
                await self.context.trials.announce(self.lease, self.trial.name, event)
            await asyncio.sleep(EVERY_SECONDS)

    async def _usage_event(self, *, running: bool) -> Event:
        trial, experiment = self.trial, self.experiment.name
        containers = await self._usage.containers()
        data = TrialUsage(trial.name, experiment, trial.number, running, containers)
        return Event.new("trial.usage", experiment, data)

    async def _flush_forever(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await patiently(self._log.flush)
