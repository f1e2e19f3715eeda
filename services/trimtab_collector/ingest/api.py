"""The API that launchers and ranks call."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from trimtab_analysis.ending import has_reason
from trimtab_collector.diagnosis.detector import SlowdownDetector
from trimtab_collector.ingest.access import check_joiner, own
from trimtab_collector.ingest.backlog import Backlog
from trimtab_collector.ingest.progress import fill_in
from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.validation import COLUMNS, check_chunk, check_join, check_report
from trimtab_collector.views.rollups import Rollups
from trimtab_core.errors import InvalidInputError, OverloadedError
from trimtab_core.rpc.pacing import has_news
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.fairness import Fairness, team_of

# A report that is given up after this long was too slow, whatever its deadline was.
_TOO_SLOW_SECONDS = 5.0

_JoinHook = Callable[[api.JoinRequest, api.Member], Awaitable[None]]


@dataclass
class ReportsApi(api.ReportsBase):
    registry: Registry
    members: Members
    series: Series
    rollups: Rollups
    detector: SlowdownDetector
    load: Load
    fairness: Fairness
    lost_after_seconds: float
    # Hooks that may redirect a join to another run, as that of the pod's Kubernetes job.
    before_join: list[_JoinHook] = field(default_factory=list)

    def __post_init__(self) -> None:
        # News has places of its own, so that the word of a hang does not wait behind routine.
        # Together they leave room for other calls within the default TRIMTAB_MAX_CALLS.
        self._routine = Backlog(at_once=400, max_waiting=2400)
        self._news = Backlog(at_once=100, max_waiting=600)

    def takes_own_turn(self, route: str) -> bool:
        """A busy loop shrinks every team's window, and reports that we ask for must not wait."""
        return self.load.is_busy and route.endswith("/Report")

    @allow(Access.TRAINER, "job", keeps_runs=True)
    async def join(self, message: api.JoinRequest) -> api.JoinReply:
        member = check_join(message)
        await check_joiner(caller(), message, member, self.registry)
        for revise in self.before_join:
            await revise(message, member)
        caller().require(message.job, "job")
        attempt = await self.registry.join(message, member)
        self.load.expect(member.id, 0)
        return api.JoinReply(attempt, message.job, message.run_id, self.lost_after_seconds / 4)

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def report(self, message: native.ReportRequest) -> api.ReportReply:  # type: ignore[override]
        is_due = self.load.is_busy and self.load.is_due(message.member_id)
        if is_due:
            await self.load.next_wave()
        waits = self.load.is_busy and not is_due
        try:
            async with self.fairness.turn(team_of(caller()) if waits else None):
                reply = await self._take_in_turn(message)
        except OverloadedError:
            self.load.note_refusal(message.member_id, caller().reaches)
            raise
        self.load.expect(message.member_id, reply.pause_seconds)
        return reply

    async def _take_in_turn(self, message: native.ReportRequest) -> api.ReportReply:
        began = time.monotonic()
        try:
            async with (self._news if has_news(message) else self._routine).turn():
                return await self.take_report(message)
        except OverloadedError:
            self.load.note_overload()
            raise
        except asyncio.CancelledError:
            if self.load.is_busy and time.monotonic() - began > _TOO_SLOW_SECONDS:
                self.load.note_overload()
            raise
        finally:
            self.load.note_report(time.monotonic() - began)

    async def take_report(self, message: native.ReportRequest) -> api.ReportReply:
        check_report(message)
        member = own(await self.members.get(message.member_id))
        progress = fill_in(message, member.stored, self.detector.hang_after, datetime.now(UTC))
        if "rank" in progress:
            member = dataclasses.replace(member, rank=progress["rank"])
        calm = self.load.launcher_pause_seconds if member.rank is None else self.load.pause_seconds
        pause = 0.0 if has_news(message) else calm
        # The batch goes first, so that whatever the totals count can be read.
        batch = message.batch
        if any(getattr(getattr(batch, table), columns[0]) for table, columns in COLUMNS.items()):
            await self.series.add_batch(member, message.sequence, batch)
        await self.detector.on_report(member, message)
        await self.members.record(member, message, pause, progress)
        self.rollups.note_report(member.job, member.run_id, member.attempt)
        if member.state == RunState.LOST:
            await self.registry.revive(member)
        alarm = await self.detector.alarm(member) if message.wants_alarm else None
        reply = api.ReportReply(alarm, pause_seconds=pause)
        if message.HasField("stop"):
            so_far = api.PostMortem(stop=api.Stop.parse(message.stop.SerializeToString()))
            await self.detector.failures.post_mortems.record(member, so_far, is_final=False)
        if message.HasField("memory"):
            reply.growth = await self.detector.growths.record(member, message)
        return reply

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def leave(self, message: api.LeaveRequest) -> api.LeaveReply:
        member = own(await self.members.get(message.member_id))
        if message.post_mortem is not None:
            await self.detector.failures.post_mortems.record(member, message.post_mortem)
        stop = message.post_mortem.stop if message.post_mortem else None
        is_cut_short = stop is not None and has_reason(stop)
        exited = RunState.FAILED if message.exit_code or is_cut_short else RunState.SUCCEEDED
        state = RunState.OOM_KILLED if message.oom_killed else exited
        await self.members.end(member.member_id, state, message.exit_code)
        await self.registry.settle_with_peers(member.run_id)
        if message.wants_verdict:
            has_failed = state != RunState.SUCCEEDED
            return api.LeaveReply(
                await self.detector.final_diagnosis(member, has_failed=has_failed)
            )
        self.detector.review_soon(member)
        return api.LeaveReply()

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def get_time(self, message: api.GetTimeRequest) -> api.GetTimeReply:
        return api.GetTimeReply(unix_ns=time.time_ns())

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def upload_capture(self, message: api.CaptureChunk) -> api.UploadCaptureReply:
        check_chunk(message)
        member = own(await self.members.get(message.member_id))
        if member.rank is None:
            raise InvalidInputError("member_id: only a rank can upload a capture")
        await self.series.add_chunk(member, message)
        return api.UploadCaptureReply()
