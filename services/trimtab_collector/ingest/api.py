"""The API that launchers and ranks call."""

import time
from collections.abc import Awaitable, Callable

from trimtab_collector.diagnosis.detector import SlowdownDetector
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.summary import state_after_exit
from trimtab_collector.jobs.validation import COLUMNS, check_chunk, check_join, check_report
from trimtab_collector.views.rollups import Rollups
from trimtab_core.errors import InvalidInputError
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api


class ReportsApi(api.ReportsBase):
    def __init__(
        self,
        registry: Registry,
        members: Members,
        series: Series,
        rollups: Rollups,
        detector: SlowdownDetector,
        lost_after_seconds: float,
    ) -> None:
        # Hooks that may redirect a join to another run, as that of the pod's Kubernetes job.
        self.before_join: list[Callable[[api.JoinRequest, api.Member], Awaitable[None]]] = []
        self._registry = registry
        self._members = members
        self._series = series
        self._rollups = rollups
        self._detector = detector
        self._report_seconds = lost_after_seconds / 4

    async def join(self, message: api.JoinRequest) -> api.JoinReply:
        member = check_join(message)
        for revise in self.before_join:
            await revise(message, member)
        attempt = await self._registry.join(message, member)
        return api.JoinReply(attempt, message.job, message.run_id, self._report_seconds)

    async def report(self, message: native.ReportRequest) -> api.ReportReply:  # type: ignore[override]
        check_report(message)
        member = await self._members.get(message.member_id)
        # The batch goes first, so that whatever the totals count can be read.
        batch = message.batch
        has_rows = (
            getattr(getattr(batch, table), columns[0]) for table, columns in COLUMNS.items()
        )
        if any(has_rows):
            await self._series.add_batch(member, message.sequence, batch)
        await self._detector.on_report(member, message)
        await self._members.record(message)
        self._rollups.note_report(member.job, member.run_id, member.attempt)
        if member.state == RunState.LOST:
            await self._registry.revive(member)
        return api.ReportReply(await self._detector.alarm(member) if message.wants_alarm else None)

    async def leave(self, message: api.LeaveRequest) -> api.LeaveReply:
        member = await self._members.get(message.member_id)
        state = state_after_exit(message.exit_code, message.oom_killed)
        await self._members.end(member.member_id, state, message.exit_code)
        await self._registry.settle_with_peers(member.run_id)
        if message.wants_verdict:
            return api.LeaveReply(await self._detector.final_diagnosis(member))
        self._detector.review_soon(member)
        return api.LeaveReply()

    async def get_time(self, message: api.GetTimeRequest) -> api.GetTimeReply:
        return api.GetTimeReply(unix_ns=time.time_ns())

    async def upload_capture(self, message: api.CaptureChunk) -> api.UploadCaptureReply:
        check_chunk(message)
        member = await self._members.get(message.member_id)
        if member.rank is None:
            raise InvalidInputError("member_id: only a rank can upload a capture")
        await self._series.add_chunk(member, message)
        return api.UploadCaptureReply()
