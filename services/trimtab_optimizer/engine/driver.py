"""Drives one experiment for as long as it holds the lease and has trials to run."""

import asyncio
import math
import time
from copy import deepcopy

from trimtab_core.units import format_seconds
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import ConditionType, Ending, Reason, State
from trimtab_optimizer.engine.context import Context, patiently
from trimtab_optimizer.engine.events import event_of, finished_event, trial_event
from trimtab_optimizer.engine.execution import MAX_NOTES, Execution
from trimtab_optimizer.engine.plan import Plan
from trimtab_optimizer.engine.records import Lease
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial
from trimtab_runtime.events import Event
from trimtab_runtime.tasks import wait_for_signal

# How soon a command that another replica took is noticed.
_POLL_SECONDS = 1.0
# How much of its running time an experiment may forget in a crash.
_CLOCK_SECONDS = 30.0
# Trials are stored as they change. Summing them up after each would slow short ones down.
_SUMMARY_SECONDS = 0.25
_STOPPED = Ending(State.STOPPED, Reason.STOPPED, "it was stopped on request")


class Driver:
    def __init__(self, context: Context, lease: Lease, plan: Plan) -> None:
        self.lease = lease
        self.wake = asyncio.Event()
        self._context = context
        self._records = context.experiments
        self._plan = plan
        self._trials: list[Trial] = []
        # Trials that an earlier driver left unfinished.
        self._left_over: list[Trial] = []
        # The left-over trials that are still running, each with the number of its run.
        self._adopted: dict[str, int] = {}
        self._running: dict[asyncio.Task[None], Execution] = {}
        self._started = self._saved_at = time.monotonic()
        self._changed = True

    async def run(self) -> None:
        """Returns when the lease is given up. Raises `LeaseLostError` if it is taken away."""
        await self._take_over()
        try:
            while await self._step():
                pass
        finally:
            for task, execution in self._running.items():
                execution.leave()
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def abandon(self, ending: Ending) -> None:
        """End an experiment that `run` cannot drive."""
        experiment = await self._read()
        self._running.clear()
        self._left_over = [trial for trial in self._trials if states.is_under_way(trial)]
        await self._abort(experiment, ending)
        await self._save(experiment, ending, summarize=False)

    async def _take_over(self) -> None:
        experiment = await self._read()
        self._started -= experiment.seconds
        self._trials = await patiently(self._context.trials.take_over, self.lease)
        self._left_over = [
            trial
            for trial in self._trials
            if states.is_under_way(trial) or trial.reason == Reason.INTERRUPTED
        ]
        if self.lease.recovered:
            await patiently(self._records.change, self.lease.name, _mark_restarting, self.lease)
        await self._keep_only([trial.name for trial in filter(states.is_under_way, self._trials)])
        for index, trial in enumerate(self._left_over):
            if trial.state == State.RUNNING and trial.name not in self._adopted:
                self._left_over[index] = await self._store(_restarted(trial))

    async def _keep_only(self, trials: list[str]) -> None:
        runner, uid, epoch = self._context.runner, self.lease.uid, self.lease.epoch
        # Raises if the lease has gone, and with it the right to end anything.
        await self._read()
        self._adopted = dict(await patiently(runner.keep_only, uid, trials, epoch))

    async def _step(self) -> bool:
        experiment = await self._read()
        spec, experiment.seconds = spec_of(experiment), self._seconds
        for task in [task for task in self._running if task.done()]:
            del self._running[task]
            task.result()
        is_running = experiment.state == State.RUNNING
        wait = self._plan.seconds_to_wait(experiment, self._trials) if is_running else 0
        if ending := self._reason_to_abort(experiment):
            await self._abort(experiment, ending)
        elif self._adopted:
            # Adopted trials go on even while new ones are held back, as by a pause.
            for adopted in [each for each in self._left_over if each.name in self._adopted]:
                self._left_over.remove(adopted)
                self._start(experiment, adopted)
            return True
        elif is_running and not wait and len(self._running) < spec.parallel:
            busy = bool(self._running)
            if trial := await self._next_trial(experiment):
                self._start(experiment, await self._store(trial))
                if len(self._running) < spec.parallel:
                    return True
            elif not busy:
                ending = self._plan.ending(experiment, self._trials)
        if not self._running and (ending or not wait):
            # An earlier driver that was frozen may have started a trial as it woke.
            await self._keep_only([])
            saved = await self._save(experiment, ending)
            return saved.state in (State.RUNNING, State.STOPPING)
        if self._seconds_to_summary <= 0:
            await self._save(experiment, None)
        time_left = (spec.timeout_seconds or math.inf) - self._seconds
        pause = min(_POLL_SECONDS, self._seconds_to_summary, time_left, wait or math.inf)
        await wait_for_signal(self.wake, pause)
        return True

    @property
    def _seconds_to_summary(self) -> float:
        interval = _SUMMARY_SECONDS if self._changed else _CLOCK_SECONDS
        return self._saved_at + interval - time.monotonic()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _reason_to_abort(self, experiment: Experiment) -> Ending | None:
        if experiment.state == State.STOPPING:
            return _STOPPED
        limit = spec_of(experiment).timeout_seconds
        if limit and self._seconds >= limit:
            found = self._plan.ending(experiment, self._trials).state
            return Ending(
                found, Reason.TIME_LIMIT, f"its time limit of {format_seconds(limit)} is spent"
            )
        return self._plan.reason_to_abort(experiment, self._trials)

    async def _next_trial(self, experiment: Experiment) -> Trial | None:
        if not self._left_over:
            return await self._plan.next_trial(experiment, self._trials)
        trial = self._left_over.pop(0)
        return _restarted(trial) if trial.state == State.KILLED else trial

    def _start(self, experiment: Experiment, trial: Trial) -> None:
        execution = Execution(
            self._context, self.lease, self._plan, experiment, trial, self._trials, self._on_change
        )
        adopted_run = self._adopted.pop(trial.name, None)
        task = asyncio.create_task(execution.run(adopted_run), name=f"trial {trial.name}")
        task.add_done_callback(lambda _: self.wake.set())
        self._running[task] = execution

    def _on_change(self) -> None:
        """Wake the driver to schedule a summary, unless one is scheduled already."""
        if not self._changed:
            self._changed = True
            self.wake.set()

    async def _abort(self, experiment: Experiment, ending: Ending) -> None:
        killed = Ending(State.KILLED, Reason.INTERRUPTED, f"the experiment ended: {ending.message}")
        for execution in self._running.values():
            execution.interrupt(killed)
        await asyncio.gather(*self._running)
        self._running.clear()
        for trial in map(deepcopy, self._left_over):
            if trial.state == State.SUCCEEDED:
                trial.planned_runs = len(trial.runs)
                await self._store(trial)
            elif trial.state != State.KILLED:
                states.end(trial, killed)
                await self._store(trial, trial_event("trial.finished", experiment, trial))
        await self._keep_only([])
        self._left_over = [trial for trial in self._trials if trial.reason == Reason.INTERRUPTED]

    async def _read(self) -> Experiment:
        return await patiently(self._records.read_under, self.lease)

    async def _store(self, trial: Trial, *events: Event) -> Trial:
        await patiently(self._context.trials.save, self.lease, trial, events=events)
        self._trials[trial.number - 1 : trial.number] = [trial]
        self._changed = True
        return trial

    async def _save(
        self, seen: Experiment, ending: Ending | None, *, summarize: bool = True
    ) -> Experiment:
        def update(experiment: Experiment) -> list[Event]:
            experiment.seconds = self._seconds
            experiment.counts = states.counts_of(self._trials)
            notes = [*experiment.notes, *(note for trial in self._trials for note in trial.notes)]
            experiment.notes = list(dict.fromkeys(notes))[:MAX_NOTES]
            if summarize:
                self._plan.summarize(experiment, self._trials)
            # A command that came meanwhile, such as a higher budget, may call the ending off.
            if ending and experiment.revision == seen.revision + 1:
                states.end(experiment, ending)
                owed = self._plan.announce_end(experiment, self._trials) if summarize else None
                if owed is None:
                    return [finished_event(experiment)]
                return [event_of(experiment, announcement) for announcement in owed]
            if experiment.state == State.RUNNING and states.holds(
                experiment, ConditionType.RESTARTING
            ):
                states.enter(experiment, State.RUNNING, "The experiment is running again")
            return []

        self._changed, self._saved_at = False, time.monotonic()
        return await patiently(
            self._records.change, self.lease.name, update, self.lease, idle=not self._running
        )


def _mark_restarting(experiment: Experiment) -> None:
    message = "The service was restarted, and is taking the experiment up again"
    states.set_condition(experiment, ConditionType.RESTARTING, message)


def _restarted(trial: Trial) -> Trial:
    trial = deepcopy(trial)
    trial.restarts += 1
    states.enter(trial, State.PENDING, "Waiting to start again after an interruption")
    return trial
