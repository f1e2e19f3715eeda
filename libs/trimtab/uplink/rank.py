"""One rank's dealings with the services. It reports only what its probe has sent, so a rank that
is frozen falls silent."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableSequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab.probe.capture import Captured
from trimtab.probe.channel import Message
from trimtab.probe.heartbeat import TracedSteps
from trimtab.probe.placement import Placement
from trimtab.probe.spans import Label
from trimtab.uplink.backlog import Backlog
from trimtab.uplink.deaths import own_post_mortem
from trimtab.uplink.follower import MOUNTED_FILE, SwitchFollower
from trimtab.uplink.gpus import GpuWatch
from trimtab.uplink.markers import MarkerFiles
from trimtab.uplink.memory import note_records
from trimtab.uplink.profile import RankProfile
from trimtab.uplink.stalls import Stalls
from trimtab.uplink.upload import upload
from trimtab_core import proc, setup
from trimtab_core.errors import InvalidInputError, TrimtabError
from trimtab_core.growth.watch import GrowthWatch
from trimtab_core.rpc import pacing
from trimtab_core.rpc.link import Link
from trimtab_core.rpc.reporter import Reporter
from trimtab_core.usage.meter import UsageMeter
from trimtab_core.usage.tree import ProcessTree
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member

_FIRST_JOIN_SECONDS = 2.0
# A probe sends each second. Every other time that makes a report, and ever fewer while nothing
# is happening, since the collector may share the job's cores.
_REPORT_SECONDS = 1.7
_METER_SECONDS = 4.0
_CANCEL_SECONDS = 1.0
_MAX_UNSENT_ROWS = 1000


@dataclass(frozen=True)
class Node:
    """What the ranks of one uplink share."""

    collector: Link
    switches: Link
    started_ns: int
    warn: Callable[[str], None]
    growth: GrowthWatch


class RankLink:
    def __init__(self, node: Node, join: Message, tell_rank: Callable[[Message], None]) -> None:
        self.placement = placement = Placement(**join["placement"])
        self.pid: int = join["pid"]
        self.profile = RankProfile(node.started_ns)
        self.has_stepped = False
        self.stalls = Stalls()
        self._node = node
        self._tell_rank = tell_rank
        self._auto_trace: bool = join["auto_trace"]
        self._backlog = Backlog()
        self._checkpoints: deque[list[int]] = deque(maxlen=_MAX_UNSENT_ROWS)
        self._scheduling: deque[list[int]] = deque(maxlen=_MAX_UNSENT_ROWS)
        self._traced: TracedSteps | None = None
        self._traced_sent: TracedSteps | None = None
        self._dropped_by_probe = 0
        self._told: Message = {}
        self._reported_at = self._profile_due = 0.0
        self._calm_since = time.monotonic()
        self._gpus = GpuWatch(self.pid, self.profile)
        self._has_news = asyncio.Event()
        self._has_tried_to_join = asyncio.Event()
        self._captures: asyncio.Queue[Captured] = asyncio.Queue()
        started_ns = time.perf_counter_ns()
        self._meter: UsageMeter | None = None
        if placement.is_owner and (process := proc.read_process(self.pid)):
            born_ns = started_ns - round(process.age_seconds * 1e9)
            self._meter = UsageMeter(ProcessTree(self.pid), born_ns)
        self.growth = self._meter.growth if self._meter else node.growth
        self._reporter = Reporter(_request(placement, join), self._fill, started_ns, node.collector)
        environment, folder = join["environment"], Path(join["folder"])
        self._markers = None
        try:
            self._markers = MarkerFiles.of_rank(placement.rank, self.pid, environment, folder)
        except InvalidInputError as error:
            node.warn(f"{error}. No spans are written to disk.")
        file = folder / (environment.get("TRIMTAB_SWITCH_FILE") or MOUNTED_FILE)
        follower = SwitchFollower(node.switches, self._reporter, placement, file, tell_rank)
        self._follower = follower
        jobs = (self._report, self._watch, follower.acknowledge, follower.poll_file, self._measure)
        self._tasks = [asyncio.create_task(self._keep_going(job)) for job in jobs]
        self._uploads = asyncio.create_task(self._keep_going(self._upload))

    def take(self, message: Message) -> None:
        if "records" in message:
            self._take_records(message["records"])
        elif "progress" in message:
            self._follower.note_progress(*message["progress"])
        elif "ending" in message:
            rank, offset = self.placement.rank, self._reporter.clock_offset_ns
            self._reporter.post_mortem = own_post_mortem(message["ending"], rank, offset)
        elif "captured" in message:
            self._captures.put_nowait(Captured(*message["captured"]))

    async def close(self, exit_code: int | None, seconds: float) -> None:
        """Sends what is left. With no `exit_code`, the rank died and ends with its launcher."""
        await _cancel(self._tasks)
        if self._meter is not None:
            self._meter.finish(has_failed=exit_code != 0)
        self._profile_due = 0.0
        # Wait less only after a failure: a short job may end before its first answer.
        has_failed_to_join = self._has_tried_to_join.is_set() and not self._reporter.joined
        if has_failed_to_join:
            seconds = min(seconds, _FIRST_JOIN_SECONDS)
        try:
            await asyncio.wait_for(self._leave(exit_code, seconds), seconds)
        except (TrimtabError, asyncio.TimeoutError) as error:
            if not has_failed_to_join:
                reason = str(error) or "no answer"
                self._node.warn(f"the last steps were not recorded: {reason}")
        finally:
            await _cancel([self._uploads])
        self._tell_totals()

    async def _leave(self, exit_code: int | None, seconds: float) -> None:
        if exit_code is None:
            await self._reporter.flush()
        else:
            await self._reporter.leave(exit_code, seconds=seconds)
        await self._captures.join()

    def _take_records(self, records: Message) -> None:
        labels = [Label(*label) for label in records["spans"]["labels"]]
        numbers, *columns = records["spans"]["columns"]
        spans = list(zip(map(labels.__getitem__, numbers), *columns, strict=True))
        if not self._reporter.dismissed:
            self._backlog.add(records["steps"], spans)
        self.has_stepped |= bool(records["steps"])
        self.profile.add(records)
        note_records(self.growth, self.pid, self.placement.rank, records)
        self._gpus.take(records)
        self._checkpoints += records["checkpoints"]
        self._scheduling += records["scheduling"]
        self._traced = TracedSteps(*records["traced"]) if records["traced"] else None
        self._dropped_by_probe = records["dropped"]
        self.stalls.take(records)
        if spans and self._markers is not None:
            try:
                self._markers.write(self._reporter.run_id, spans, self._reporter.clock_offset_ns)
            except OSError as error:
                self._node.warn(f"cannot write spans to disk ({error}); set TRIMTAB_TRACE_DIR")
        now = time.monotonic()
        # A few slow steps are only reported early. It takes a trace to end the calm.
        if records["is_hurried"] and self._traced != self._traced_sent:
            self._calm_since, self._profile_due = now, 0.0
        calm_for = 0.0 if spans or self.stalls.is_stalled else now - self._calm_since
        longest = min(pacing.USUAL_REPORT_SECONDS, self._reporter.report_seconds)
        seconds = min(max(_REPORT_SECONDS, calm_for / 6), longest)
        has_news = spans or self.stalls.inactive_seconds >= pacing.NEWS_AFTER_SECONDS
        is_due = now - self._reported_at > seconds and (has_news or not self._reporter.is_pausing)
        if records["is_hurried"] or is_due:
            self._reported_at = now
            self._has_news.set()

    async def _keep_going(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except Exception as error:
                self._node.warn(f"{error!r}; carrying on")
            await asyncio.sleep(_REPORT_SECONDS)

    async def _watch(self) -> None:
        # The service knows a run only once it has been joined.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_tried_to_join.wait(), _FIRST_JOIN_SECONDS)
        await self._follower.watch()

    async def _report(self) -> None:
        while not self._reporter.dismissed:
            try:
                await self._reporter.report(joined=self._has_tried_to_join.set)
            except TrimtabError as error:
                self._has_tried_to_join.set()
                self._node.warn(f"{error}. Training goes on, and reports wait in a buffer.")
            self._tell_totals()
            await self._has_news.wait()
            await self._reporter.back_off()
            self._has_news.clear()

    async def _measure(self) -> None:
        """Reads the rank's usage in a task of its own, since a slow collector holds `_report`."""
        while self._meter is not None:
            self._meter.read()
            await asyncio.sleep(_METER_SECONDS)

    async def _upload(self) -> None:
        while True:
            captured = await self._captures.get()
            try:
                await upload(self._reporter, captured)
            finally:
                self._captures.task_done()

    def _tell_totals(self) -> None:
        dropped = self._backlog.dropped + self._reporter.refused_rows
        totals = {"run_id": self._reporter.run_id, "dropped": dropped}
        if totals != self._told:
            self._told = totals
            self._tell_rank(totals)

    def _fill(self, report: native.ReportRequest) -> bool:
        self._has_news.clear()
        more = self._backlog.fill(report, self._dropped_by_probe + self._reporter.refused_rows)
        status, saves, scheduling = report.status, report.batch.checkpoints, report.batch.scheduling
        status.no_auto_trace = not self._auto_trace
        _move(self._checkpoints, saves.number, saves.start_ns, saves.duration_ns)
        _move(self._scheduling, scheduling.time_ns, scheduling.running_ns, scheduling.waiting_ns)
        traced = self._traced
        # It goes with the last of the spans that it names, or after them.
        if traced and not more and traced != self._traced_sent and traced.first <= traced.last:
            self._traced_sent = traced
            status.traced.CopyFrom(native.TracedSteps(**traced._asdict()))
        self.stalls.fill(status)
        self._gpus.read()
        longest = pacing.seconds_between_profiles(self._reporter.pause_seconds)
        if not more and self.has_stepped and (now := time.monotonic()) >= self._profile_due:
            # The next goes after a quarter of the time for which nothing has happened.
            seconds = max(_REPORT_SECONDS, (now - self._calm_since) / 4)
            self._profile_due = now + min(seconds, longest)
            self.profile.fill(report.profile, self._reporter.clock_offset_ns)
        more_samples = self._meter is not None and self._meter.fill(report)
        return more or more_samples


def _request(placement: Placement, join: Message) -> JoinRequest:
    return JoinRequest(
        job=placement.job,
        run_id=placement.run_id,
        member=Member(
            id=str(uuid.uuid4()),
            rank=placement.rank,
            owner=placement.is_owner,
            role=placement.role,
            pid=join["pid"],
        ),
        command=join["command"],
        restarts=placement.restarts,
        labels=list(placement.labels),
        rendezvous=placement.rendezvous,
        setup=setup.of_rank(placement.rank, *join["python"], has_launcher=not placement.is_owner),
    )


def _move(rows: deque[list[int]], *columns: MutableSequence[int]) -> None:
    while rows:
        for column, value in zip(columns, rows.popleft(), strict=True):
            column.append(value)


async def _cancel(tasks: Iterable["asyncio.Task[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=_CANCEL_SECONDS)
