"""What `trimtab run` sends for a job of one rank, at its pace, with no job behind it.

A launcher and a rank share one connection. Each works out when it would next report and sleeps
until then, so that ten thousand of them fit on a part of a core.
"""

import asyncio
import functools
import math
import random
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from grpclib import GRPCError
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import StreamTerminatedError

from tests.analysis.sampled import Doing, passes, profile
from trimtab_core import switches
from trimtab_core.rpc import pacing, wire
from trimtab_core.rpc.link import jittered
from trimtab_core.states import Trigger
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import ThreadState
from trimtab_runtime.tasks import wait_for_signal

_STEP_SECONDS = (0.1, 2.0)
# Every job stops its steps so often and for so long, in turn to evaluate and to save.
_BREAK_EVERY_SECONDS, _BREAK_SECONDS = 600, 15
# These are the uplink's and the launcher's own paces, given a probe that sends each second.
_QUICK_SECONDS, _CALM_SECONDS, _LAUNCHER_SECONDS = 2.0, 8.0, 6.0
# From a rank's last step to its launcher's first sight of the standstill.
_NOTICING_SECONDS = 7.0
_CALL_SECONDS = 10
_CLOCK_PROBES = 5
_OPENING = range(10, 22)
# Each span of a traced step: its switch, its name, and its start and length as shares of the step.
_SPANS = (
    (switches.STEP, "step", 0, 0.98),
    (switches.FORWARD, "forward", 0, 0.3),
    (switches.FORWARD, "backward", 0.3, 0.6),
    (switches.DATA_LOADER, "dataloader", -0.02, 0.02),
)
_SETUP = {f"package library{number}": "1.2.3" for number in range(20)}


@dataclass
class Tally:
    """What all the runs have seen."""

    calls: Counter[str] = field(default_factory=Counter)
    report_seconds: list[float] = field(default_factory=list)
    steps: int = 0
    pause_seconds: float = 0.0
    # When a call last failed or was shed.
    failed_at: float = 0.0


@functools.cache
def sample_profile(steps: int) -> native.Profile:
    """Of a healthy job with about eighty different stacks, each twenty frames deep."""
    layers = " ".join(f"torch.nn.Layer{depth}.forward" for depth in range(16))

    def step(number: int) -> list[Doing]:
        return [
            Doing(each.seconds, each.path, f"{each.stack} {layers} torch.op{number % 12}()")
            for each in passes()
        ]

    made: native.Profile = profile(step, steps)
    return made


class SimulatedRun:
    """With `age_seconds` it joins as a run that has long been going, whose opening is over."""

    def __init__(
        self,
        number: int,
        address: tuple[str, int],
        tokens: list[str],
        tally: Tally,
        age_seconds: float,
    ) -> None:
        team = number % len(tokens)
        self.job, self.run_id = f"team-{team}/job-{number:06}", str(uuid.uuid4())
        self.hangs_at = math.inf
        self.told_of_hang_at: float | None = None
        self._host, self._tally = f"node-{number // 8:06}", tally
        self._channel = Channel(*address, codec=wire.Codec(), config=wire.keepalive(30, 20))
        self._metadata = {"authorization": f"Bearer {tokens[team]}"}
        self._random = random.Random(number)
        self._step_seconds = math.exp(self._random.uniform(*map(math.log, _STEP_SECONDS)))
        self._is_new, self._is_frozen, self._is_leaving = not age_seconds, False, False
        now = time.time()
        self._began = now - age_seconds
        self._break_at = now + self._random.uniform(30, 30 + _BREAK_EVERY_SECONDS)
        self._is_saving = bool(number % 2)
        # An old run's first report has enough steps for the collector to learn its pace.
        self._stepped_at = self._first_step_at = max(self._began, now - 210 * self._step_seconds)
        self._steps, self._sampled_at, self._sequence = 0, now, 0
        self._profile_at = now + self._random.uniform(0, 300) * (not self._is_new)
        self._launcher, self._rank = str(uuid.uuid4()), str(uuid.uuid4())
        self._wake = {self._launcher: asyncio.Event(), self._rank: asyncio.Event()}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        for member_id, rank in ((self._launcher, None), (self._rank, 0)):
            member = native.Member(id=member_id, rank=rank, owner=rank is None, host=self._host)
            member.site.capacity.cpu_cores, member.site.capacity.gpus = 64, 8
            request = native.JoinRequest(
                job=self.job,
                run_id=self.run_id,
                member=member,
                command=["python", "train.py"],
                age_seconds=time.time() - self._began,
                setup=_SETUP if self._is_new else {},
            )
            await self._call("Join", request, native.JoinReply)
        self.go_on(tasks, after_seconds=0 if self._is_new else 1)

    def go_on(
        self, tasks: asyncio.TaskGroup, *, after_seconds: float, launcher_lag: float = 0
    ) -> None:
        waits = {self._rank: after_seconds, self._launcher: after_seconds + launcher_lag}
        self._tasks = [tasks.create_task(self._report(*each)) for each in waits.items()]

    def take_after(self, model: "SimulatedRun") -> dict[str, str]:
        """Carries on from where `model` is. Returns its own names by the model's."""
        self._step_seconds, self._steps = model._step_seconds, model._steps
        self._stepped_at, self._first_step_at = model._stepped_at, model._first_step_at
        self._sequence = model._sequence
        return dict(zip(model._names(), self._names(), strict=True))

    def _names(self) -> list[str]:
        return [self.job.partition("/")[2], self.run_id, self._launcher, self._rank, self._host]

    def hang(self, *, frozen: bool) -> None:
        """A frozen rank's probe falls silent. Any other describes its stall."""
        self.hangs_at, self._is_frozen = time.time(), frozen
        self._wake_both()

    async def stop(self, *, leave: bool) -> None:
        """Returns once no report is under way."""
        self._is_leaving = True
        self._wake_both()
        await asyncio.wait(self._tasks)
        for member in (self._rank, self._launcher) if leave else ():
            request = native.LeaveRequest(member_id=member, wants_verdict=member == self._launcher)
            await self._call("Leave", request, native.LeaveReply)
        self._channel.close()

    def _wake_both(self) -> None:
        for each in self._wake.values():
            each.set()

    async def _call(self, method: str, request: Any, reply_type: Any) -> Any:
        """Sends the request until it is acknowledged."""
        route = f"/trimtab.collector.v1.Reports/{method}"
        call = UnaryUnaryMethod(self._channel, route, type(request), reply_type)
        backoff = 0.0
        while True:
            try:
                reply = await call(request, timeout=_CALL_SECONDS, metadata=self._metadata)
            except (GRPCError, StreamTerminatedError, OSError) as error:
                was_shed = isinstance(error, GRPCError) and wire.was_shed(error)
                self._tally.calls["shed" if was_shed else f"failed: {error!r}"[:120]] += 1
                self._tally.failed_at = time.time()
                pause = self._tally.pause_seconds
                backoff = pacing.backoff_after(backoff, pause, was_refused=was_shed)
                # A real client's link repeats any other call soon if it is shed.
                await asyncio.sleep(jittered(1 if was_shed and method != "Report" else backoff))
            else:
                self._tally.calls[method] += 1
                return reply

    async def _report(self, member: str, after_seconds: float) -> None:
        is_rank, pause, sequence = member == self._rank, 0.0, self._sequence
        clock_age = math.inf if self._is_new else self._random.random()
        await wait_for_signal(self._wake[member], after_seconds)
        while not (self._is_leaving or (is_rank and self._is_frozen)):
            if clock_age >= 1:
                clock_age = 0
                for _ in range(_CLOCK_PROBES):
                    await self._call("GetTime", native.GetTimeRequest(), native.GetTimeReply)
            sequence, sent_at = sequence + 1, time.time()
            self._sequence = max(self._sequence, sequence)
            report = native.ReportRequest(member_id=member, sequence=sequence)
            (self._fill_rank if is_rank else self._fill_launcher)(report, sent_at)
            reply = await self._call("Report", report, native.ReportReply)
            now, pause = time.time(), reply.pause_seconds
            self._tally.report_seconds.append(now - sent_at)
            self._tally.steps += len(report.batch.steps.number)
            if is_rank and pause:
                self._tally.pause_seconds = pause
            if reply.alarm.trigger == Trigger.HANG:
                self.told_of_hang_at = self.told_of_hang_at or now
            usual = self._usual_seconds(report, now)
            while not self._is_leaving:
                news_at = self._news_at(is_rank=is_rank)
                wait = max(now + usual, min(now + pause, news_at)) - time.time()
                if wait <= 0.01:
                    break
                await wait_for_signal(self._wake[member], wait)
            clock_age += (time.time() - now) / pacing.seconds_between_clock_settings(pause)

    def _usual_seconds(self, report: native.ReportRequest, now: float) -> float:
        age = now - self._began
        if report.member_id == self._launcher:
            return min(1 + 0.15 * age, _LAUNCHER_SECONDS)
        if report.status.HasField("stall") or report.batch.spans.label:
            return _QUICK_SECONDS
        return min(max(_QUICK_SECONDS, age / 6), _CALM_SECONDS)

    def _news_at(self, *, is_rank: bool) -> float:
        """From when the member would not keep a pause."""
        if is_rank and self._is_new and self._steps < _OPENING.stop:
            return self._began + _OPENING.start * self._step_seconds
        if not is_rank:
            return self.hangs_at + _NOTICING_SECONDS + pacing.NEWS_AFTER_SECONDS
        saves_at = self._break_at if self._is_saving else math.inf
        return min(self.hangs_at, saves_at) + pacing.NEWS_AFTER_SECONDS

    def _fill_rank(self, report: native.ReportRequest, now: float) -> None:
        starts, durations, first = list[int](), list[int](), self._steps + 1
        while True:
            start, took = self._stepped_at, self._step_seconds * self._random.uniform(0.98, 1.02)
            start += _BREAK_SECONDS * (is_after_break := start >= self._break_at)
            if start + took > min(now, self.hangs_at):
                break
            if is_after_break:
                self._note_break(report, first + len(starts))
            self._stepped_at = start + took
            starts.append(round(start * 1e9))
            durations.append(round(0.98e9 * took))
        self._steps += len(starts)
        steps, counters = report.batch.steps, report.counters
        steps.number.extend(range(first, self._steps + 1))
        steps.start_ns.extend(starts)
        steps.duration_ns.extend(durations)
        steps.work.extend([64] * len(starts))
        counters.steps = counters.last_step = self._steps
        counters.stepping_seconds = self._stepped_at - self._first_step_at
        report.status.no_auto_trace = not self._is_new
        if self._is_new and first < _OPENING.stop and self._steps >= _OPENING.start:
            self._trace(report, now)
        if (still := now - self._stepped_at) > max(1, 3 * self._step_seconds):
            self._stall(report.status.stall, still, now)
        if self._steps and now >= self._profile_at:
            age, longest = now - self._began, pacing.seconds_between_profiles
            self._profile_at = now + min(age / 4, longest(self._tally.pause_seconds))
            report.profile.CopyFrom(sample_profile(100 if age < 30 else 3000))

    def _note_break(self, report: native.ReportRequest, step: int) -> None:
        if self._is_saving:
            saves = report.batch.checkpoints
            saves.number.append(step)
            saves.start_ns.append(round(self._stepped_at * 1e9))
            saves.duration_ns.append(_BREAK_SECONDS * 10**9)
        self._break_at += _BREAK_EVERY_SECONDS
        self._is_saving = not self._is_saving

    def _trace(self, report: native.ReportRequest, now: float) -> None:
        steps, spans, traced = report.batch.steps, report.batch.spans, report.status.traced
        for index, (switch, name, begins, lasts) in enumerate(_SPANS):
            spans.labels.add(switch=switch, name=name)
            for number, start in zip(steps.number, steps.start_ns, strict=True):
                if number in _OPENING:
                    spans.label.append(index)
                    spans.step.append(number)
                    spans.start_ns.append(start + round(begins * self._step_seconds * 1e9))
                    spans.duration_ns.append(round(lasts * self._step_seconds * 1e9))
                    spans.thread.append(1)
        traced.first, traced.last = _OPENING.start, min(self._steps, _OPENING[-1])
        traced.start_ns = round(
            (self._began + 0.98 * (traced.first - 1) * self._step_seconds) * 1e9
        )
        traced.end_ns, traced.finished = round(now * 1e9), traced.last == _OPENING[-1]

    def _stall(self, stall: native.Stall, seconds: float, now: float) -> None:
        is_hung = now > self.hangs_at
        stall.seconds, stall.step = seconds, self._steps + 1
        stall.stack.extend(["/job/train.py:90 in <module>", "/job/train.py:52 in main"])
        if is_hung or self._is_saving:
            stall.inactive_seconds = seconds
        if is_hung:
            stall.still_seconds = seconds
        else:
            stall.worked_seconds, stall.in_checkpoint = seconds, self._is_saving

    def _fill_launcher(self, report: native.ReportRequest, now: float) -> None:
        count, samples, usage = int(now - self._sampled_at), report.batch.samples, report.usage
        samples.time_ns.extend(round((self._sampled_at + n) * 1e9) for n in range(count))
        samples.cpu_cores.extend([3.5] * count)
        samples.memory_bytes.extend([2**33] * count)
        self._sampled_at += count
        usage.seconds = now - self._began
        usage.cpu_seconds, usage.memory_peak_bytes = 3.5 * usage.seconds, 2**33
        usage.cpu_p95_cores = usage.cpu_peak_cores = 3.5
        report.gpus.add(uuid=f"GPU-{self.run_id}", memory_bytes=2**35, busy=0.9)
        report.wants_alarm = True
        if (still := now - self.hangs_at - _NOTICING_SECONDS) > 0:
            report.standstill.seconds = report.standstill.line_seconds = still
            state = ThreadState.STOPPED if self._is_frozen else ThreadState.BLOCKED
            stack = [native.Frame(function="main", file="/job/train.py", line=52)]
            report.standstill.ranks.add(rank=0, world_size=1, pid=100, state=state, stack=stack)
        elif report.sequence == 1:
            report.standstill.SetInParent()
