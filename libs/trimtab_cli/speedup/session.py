"""One `trimtab speedup`: starts the experiment, runs its trials here, and fetches its result."""

import asyncio
import math
import signal
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from trimtab.settings import check_settings
from trimtab_cli.attending import attend
from trimtab_cli.output import note
from trimtab_cli.speedup import site
from trimtab_cli.speedup.outcomes import Outcomes
from trimtab_cli.speedup.turns import turn
from trimtab_cli.trial.guard import scratch_folder
from trimtab_cli.trial.measure import STEPS_PER_PREFETCHED
from trimtab_cli.trial.plan import StoppingRule, TrialPlan, TrialResult
from trimtab_cli.trial.start import run_trial
from trimtab_core.errors import InvalidInputError, TrimtabError, WrongStateError
from trimtab_core.growth.limits import host_limit
from trimtab_core.rpc.discovery import OPTIMIZER, find_token
from trimtab_core.rpc.link import Link
from trimtab_core.units import format_seconds
from trimtab_experiments.speedups import Metric, describe
from trimtab_experiments.states import Reason
from trimtab_present.wording import figure
from trimtab_protos.trimtab.optimizer import v1 as api

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 5.0
# Past the time limit, the optimizer has this long to give its conclusion.
_GRACE_SECONDS = 5.0
# The first run goes on for up to this many times its order's seconds, if its steps are uneven.
_LONGEST_MEASUREMENT, _PRECISION = 2.5, 0.15
# A changed job is killed at this share of the machine's memory, before the kernel picks a victim.
_MACHINE_SHARE = 0.95


@dataclass(frozen=True)
class Request:
    """What the user has asked for. Nothing else is run, whatever the optimizer orders."""

    job: str
    command: Sequence[str]
    # The names of the settings that may be changed.
    allowed: Collection[str]
    # On the monotonic clock.
    deadline: float = math.inf
    memory_bytes: int = 0
    guard_files: bool = True


class Session:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._optimizer = Link(OPTIMIZER, lambda: find_token("admin"))
        self._outcomes = Outcomes(request.allowed, site.masker_for(request.command))
        self._room_bytes = host_limit(request.memory_bytes, 0).bytes
        self._said: set[str] = set()
        self._cache_folder = ""
        # Of the latest run of the unchanged job that failed, with its secrets masked.
        self.last_words = ""

    async def run(self) -> api.Experiment:
        """The ended experiment, without its trials."""
        with closing(self._optimizer), scratch_folder() as folder:
            self._cache_folder = str(folder)
            name = (await self._start()).name
            note(f"started experiment {name}")
            attending = asyncio.create_task(attend(self._optimizer, name, self._perform))
            for number in _INTERRUPTS:
                # `nohup` and a shell's `&` ask for theirs to be ignored.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, attending.cancel)
            try:
                limit = self._seconds_left + _GRACE_SECONDS
                await asyncio.wait_for(attending, limit if math.isfinite(limit) else None)
            except BaseException as error:
                await self._stop(name)
                if isinstance(error, asyncio.CancelledError):
                    raise WrongStateError(f"interrupted; {name} is stopped") from None
                if isinstance(error, TimeoutError):
                    raise WrongStateError(
                        f"the time is spent, and {name} has come to no conclusion; see "
                        "`trimtab status`"
                    ) from None
                raise
            with self._optimizer.call(api.ExperimentsStub) as experiments:
                return await experiments.get_experiment(api.GetExperimentRequest(name, 2**30))

    @property
    def _seconds_left(self) -> float:
        return max(self._request.deadline - time.monotonic(), 0.01)

    async def _start(self) -> api.Experiment:
        request = self._request
        message = api.StartSpeedupRequest(
            request.job,
            site.for_the_record(request.command),
            site.this_site(request.command),
            self._room_bytes,
            self._seconds_left if math.isfinite(request.deadline) else 0,
        )
        with self._optimizer.call(api.SpeedupsStub) as speedups:
            return await speedups.start_speedup(message)

    async def _stop(self, name: str) -> None:
        """If this fails, the optimizer ends the experiment when it misses our calls."""
        with (
            suppress(TrimtabError),
            self._optimizer.call(api.ExperimentsStub, timeout=_STOP_SECONDS) as experiments,
        ):
            await experiments.stop_experiment(api.NameRequest(name))

    async def _perform(self, order: api.RunOrder) -> api.RunOutcome:
        try:
            check_order(order, self._request.allowed)
        except InvalidInputError as error:
            note(f"refused the optimizer's order: {error}")
            return api.RunOutcome(Reason.START_ERROR, str(error))
        if order.stage:
            self._say_once("proving the gain on fresh runs")
        began = time.monotonic()
        async with turn(
            min(order.timeout_seconds or math.inf, self._seconds_left),
            lambda: self._say_once("another speedup runs on this machine, so the two take turns"),
        ):
            result = await run_trial(self._plan(order))
        outcome = self._outcomes.of(result, order.values)
        outcome.seconds = time.monotonic() - began
        self._tell_progress(order, outcome, result)
        if outcome.reason and not order.values:
            self.last_words = outcome.output.decode(errors="replace")
        return outcome

    def _plan(self, order: api.RunOrder) -> TrialPlan:
        request, limit = self._request, self._request.memory_bytes
        if order.values and limit != self._room_bytes:
            limit = round(_MACHINE_SHARE * self._room_bytes)
        timeout = min(order.timeout_seconds or math.inf, self._seconds_left)
        seconds = order.measure_seconds or StoppingRule.min_seconds
        # Over a few steps, workers would seem as fast as the batches that they had ready.
        to_use_up = STEPS_PER_PREFETCHED * self._outcomes.batches_ahead(order.values)
        rule = StoppingRule(
            steps=order.measure_steps and max(order.measure_steps, to_use_up),
            compared_steps=order.measure_steps,
            precision=_PRECISION,
            min_seconds=seconds,
            max_seconds=_LONGEST_MEASUREMENT * seconds,
            give_up_below=0 if self._outcomes.counts_work else order.give_up_below,
            timeout_seconds=timeout if math.isfinite(timeout) else 0,
        )
        return TrialPlan(
            request.command,
            order.values,
            rule,
            diagnose=order.diagnose,
            memory_limit_bytes=limit,
            cache_folder=self._cache_folder,
            guard_files=request.guard_files,
            steps_in_all=self._outcomes.steps_in_all,
        )

    def _tell_progress(
        self, order: api.RunOrder, outcome: api.RunOutcome, result: TrialResult
    ) -> None:
        found = outcome.message
        if seen := outcome.observations:
            found = f"{figure(outcome.metrics[Metric.THROUGHPUT])} {seen.unit}"
        took = format_seconds(outcome.seconds)
        note(f"run {order.trial}, {describe(order.values)}: {found} ({took})")
        if order.trial == 1:
            for finding in result.findings[:3]:
                note(f"found: {finding.summary}")
            if held := [*result.held_back_trackers, *result.held_back_files]:
                more = f", and {len(held) - 5} more" if len(held) > 5 else ""
                note(f"held back: {', '.join(held[:5])}{more}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            note(text)


def check_order(order: api.RunOrder, allowed: Collection[str]) -> None:
    check_settings(order.values, "order")
    if others := sorted(order.values.keys() - {*allowed}):
        raise InvalidInputError(f"order: {others[0]} is tried only with `--try {others[0]}`")
    figures = (order.timeout_seconds, order.measure_seconds, order.give_up_below)
    if not all(0 <= each < math.inf for each in (*figures, order.measure_steps)):
        raise InvalidInputError("order: its times and counts must be finite, and not negative")
