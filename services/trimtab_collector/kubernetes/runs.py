"""Keeps one run in step with its controller and its pods. Only the leader does this."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trimtab_collector.jobs.members import Membership
from trimtab_collector.kubernetes.enrolment import Enrolment
from trimtab_collector.kubernetes.kubelet import PodMeter, PodReading
from trimtab_collector.kubernetes.objects import Controller, Pod
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, PostMortem, Stop
from trimtab_runtime.tasks import in_waves

# How long an ended job waits for its pods' ends, which say why, and come by another watch.
_WAIT_FOR_PODS_SECONDS = 5.0


@dataclass
class _Written:
    """What has been written of one member."""

    sequence: int = 0
    meter: PodMeter = field(default_factory=PodMeter)
    pod: Pod | None = None
    is_open: bool = True


class TrackedRun:
    """Each call may raise `NotFoundError`, if the user has deleted the job."""

    def __init__(self, enrolment: Enrolment) -> None:
        self.is_over = False
        self._enrolment = enrolment
        self._members = enrolment.members
        self._run: Membership | None = None
        self._written: dict[str, _Written] = {}
        self._ending_since: float | None = None

    async def follow(
        self, controller: Controller, pods: Sequence[Pod], deleted: Collection[str]
    ) -> None:
        """`pods` are those that have started, oldest first. `deleted` has uids of either."""
        if self._run is None and pods:
            await self._open(controller, pods[0])
        if self._run is None:
            return
        await in_waves(
            self._follow_pod(self._run, pod, is_deleted=pod.uid in deleted)
            for pod in pods
            if (written := self._written.setdefault(pod.uid, _Written())).is_open
            and (pod != written.pod or pod.state != RunState.RUNNING or pod.uid in deleted)
        )
        if controller.state != RunState.RUNNING or controller.uid in deleted:
            await self._close(self._run, controller)

    async def sample(self, readings: Mapping[str, PodReading]) -> None:
        """Reports each pod's use. The report is also its heartbeat, without which it is lost."""

        async def report(uid: str, written: _Written) -> None:
            is_new = uid in readings and written.meter.add(readings[uid])
            await self._report(uid, written, time.time_ns() if is_new else None)

        await in_waves(
            report(uid, written)
            for uid, written in self._written.items()
            if written.is_open and (written.pod or (self._run and uid == self._run.member_id))
        )

    async def _open(self, controller: Controller, first: Pod) -> None:
        run = await self._enrolment.open_run(controller, first)
        if run is None:
            self.is_over = True
            return
        sequences = await self._members.sequences(run.run_id, run.attempt)
        self._written = {
            member.id: _Written(
                # The last leader may have stored a batch and gone before it could say so.
                sequences.get(member.id, 0) + 1,
                PodMeter(member.usage),
                is_open=member.state in (RunState.RUNNING, RunState.LOST),
            )
            for member in await self._members.of_attempt(run.run_id, run.attempt)
            if member.kind
        }
        self._run = run

    async def _follow_pod(self, run: Membership, pod: Pod, *, is_deleted: bool) -> None:
        written = self._written[pod.uid]
        if pod != written.pod:
            if written.pod is None:
                await self._enrolment.add_pod(run, pod)
            if pod.killed_at_bytes is not None:
                written.meter.note_kill(pod.killed_at_bytes)
                await self._report(pod.uid, written)
            await self._members.revise_pod(
                pod.uid, pod.site, pod.requested, oom_killed=pod.killed_at_bytes is not None
            )
            written.pod = pod
        if pod.state != RunState.RUNNING or is_deleted:
            state = RunState.FAILED if pod.state == RunState.RUNNING else pod.state
            if pod.eviction is not None and state == RunState.FAILED:
                await self._record_eviction(pod, pod.eviction)
            await self._members.end_pod(run.run_id, pod.uid, state, pod.exit_code, pod.ended_at)
            written.is_open = False

    async def _close(self, run: Membership, controller: Controller) -> None:
        left = [uid for uid, each in self._written.items() if each.is_open and each.pod]
        self._ending_since = self._ending_since or time.monotonic()
        if left and time.monotonic() - self._ending_since < _WAIT_FOR_PODS_SECONDS:
            return
        state = RunState.FAILED if controller.state == RunState.RUNNING else controller.state
        for pod in filter(None, (self._written[uid].pod for uid in left)):
            if pod.eviction is not None:
                await self._record_eviction(pod, pod.eviction)
        await in_waves(
            self._members.end_pod(run.run_id, uid, state, None, controller.ended_at) for uid in left
        )
        await self._members.end(run.member_id, state, None, controller.ended_at)
        await self._enrolment.registry.settle(run.run_id)
        self.is_over, self._written = True, {}

    async def _record_eviction(self, pod: Pod, stop: Stop) -> None:
        ended_ns = round(pod.ended_at.timestamp() * 1e9) if pod.ended_at else time.time_ns()
        death = Death(DeathPart.STOPPED, time_ns=ended_ns, exit_code=pod.exit_code)
        report = PostMortem([death], replace(stop, time_ns=stop.time_ns or ended_ns))
        post_mortems = self._enrolment.reports.detector.failures.post_mortems
        await post_mortems.record(await self._members.get(pod.uid), report)

    async def _report(self, uid: str, written: _Written, sampled_ns: int | None = None) -> None:
        written.sequence += 1
        report = native.ReportRequest(member_id=uid, sequence=written.sequence)
        written.meter.fill(report, sampled_ns)
        # A pod's report goes as a launcher's does: into the series, the totals and the heartbeat.
        await self._enrolment.reports.take_report(report)
