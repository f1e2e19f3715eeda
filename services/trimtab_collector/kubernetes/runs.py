"""Keeps one run in step with its controller and its pods. Only the leader does this."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from trimtab_collector.jobs.members import Membership
from trimtab_collector.kubernetes.enrolment import Enrolment, restarts_before, restarts_of
from trimtab_collector.kubernetes.kubelet import PodMeter, PodReading
from trimtab_collector.kubernetes.objects import Controller, Pod
from trimtab_collector.kubernetes.statuses import Status, stop_at
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, PostMortem, Stop
from trimtab_runtime.tasks import in_waves

# How long an ended job waits for its pods' ends, which say why, and come by another watch.
_WAIT_FOR_PODS_SECONDS = 5.0
# How long a suspended job's pods may take to save their work. Until then they hold what they hold.
_WAIT_FOR_SAVES_SECONDS = 600.0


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
        # The controller's member, while an attempt is open.
        self._run: Membership | None = None
        self._written: dict[str, _Written] = {}
        self._ending_since: float | None = None
        # A deadline that one of the Jobs beneath the controller has reached in this attempt.
        self._inner_stop: Stop | None = None
        # What was last seen between attempts, when nothing is read from the store until it changes.
        self._waited_on: tuple[Status, set[str]] | None = None

    async def follow(
        self, controller: Controller, pods: Sequence[Pod], deleted: Collection[str]
    ) -> None:
        """`pods` are those that have started, oldest first. `deleted` has uids of either."""
        if self._run is None and self._waited_on != (controller.status, {p.uid for p in pods}):
            self._waited_on = controller.status, {pod.uid for pod in pods}
            await self._open(controller, pods)
        if (run := self._run) is None:
            return
        own, has_restarted = [], False
        for pod in pods:
            if pod.uid in self._written or await self._is_of(run, controller, pod):
                own.append(pod)
            else:
                has_restarted |= await self._enrolment.begins_attempt(controller, run, pod)
        await in_waves(
            self._follow_pod(controller, run, pod, is_deleted=pod.uid in deleted)
            for pod in own
            if (written := self._written.setdefault(pod.uid, _Written())).is_open
            and (pod != written.pod or pod.state != RunState.RUNNING or pod.uid in deleted)
        )
        self._note_inner_stop(own)
        if has_restarted:
            await self._close(run, Status(RunState.FAILED), own)
        elif controller.status.state != RunState.RUNNING:
            await self._close(run, controller.status, own)
        elif controller.uid in deleted:
            told = {"message": f"The {controller.reference.kind} was deleted"}
            stop = stop_at(None, told, cancelled=True)
            await self._close(run, Status(RunState.FAILED, stop=stop), own)
        else:
            self._ending_since = None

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

    async def _open(self, controller: Controller, pods: Sequence[Pod]) -> None:
        enrolment, status = self._enrolment, controller.status
        run = await enrolment.latest_attempt(controller)
        if run is None or run.state != RunState.RUNNING:
            if (first := await self._first_after(run, controller, pods)) is None:
                if run is not None and status.state in (RunState.SUCCEEDED, RunState.FAILED):
                    self.is_over = True
                    if run.state == RunState.SUSPENDED:
                        # It was resumed, and ended before any pod had started again.
                        await self._close(run, status, [])
                return
            run = await enrolment.open_attempt(controller, run, first)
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

    async def _first_after(
        self, last: Membership | None, controller: Controller, pods: Sequence[Pod]
    ) -> Pod | None:
        for pod in pods:
            if last is None or await self._enrolment.begins_attempt(controller, last, pod):
                return pod
        return None

    async def _is_of(self, run: Membership, controller: Controller, pod: Pod) -> bool:
        """Whether a pod that we do not follow yet belongs to the open attempt."""
        known = await self._members.find(pod.uid)
        if known is None:
            return restarts_before(controller, pod) == restarts_of(run)
        if known.state in (RunState.RUNNING, RunState.LOST):
            return True
        # It ended in an earlier attempt, and is not looked up again.
        self._written[pod.uid] = _Written(is_open=False)
        return False

    def _note_inner_stop(self, pods: Sequence[Pod]) -> None:
        """A JobSet does not say that its Job failed at a deadline, and soon deletes that Job."""
        for pod in pods:
            if pod.deleted_at and self._written[pod.uid].pod:
                for owner in self._enrolment.inventory.ancestry(pod):
                    if isinstance(owner, Controller) and owner.status.stop:
                        self._inner_stop = owner.status.stop

    async def _follow_pod(
        self, controller: Controller, run: Membership, pod: Pod, *, is_deleted: bool
    ) -> None:
        written = self._written[pod.uid]
        if pod != written.pod:
            if written.pod is None:
                await self._enrolment.add_pod(controller, run, pod)
            if pod.killed_at_bytes is not None:
                written.meter.note_kill(pod.killed_at_bytes)
                await self._report(pod.uid, written)
            await self._members.revise_pod(
                pod.uid, pod.site, pod.requested, oom_killed=pod.killed_at_bytes is not None
            )
            written.pod = pod
        if pod.state != RunState.RUNNING or is_deleted:
            state = RunState.FAILED if pod.state == RunState.RUNNING else pod.state
            if state == RunState.FAILED and controller.status.state == RunState.SUSPENDED:
                state = RunState.SUSPENDED if pod.was_stopped else state
            await self._end_pod(run, pod, state, pod.exit_code, pod.ended_at)

    async def _end_pod(
        self, run: Membership, pod: Pod, state: RunState, code: int | None, at: datetime | None
    ) -> None:
        if state == RunState.FAILED and (pod.stop or pod.was_stopped):
            # Without this, its exit status would be taken for a crash.
            ended_ns = _ns(at)
            stop = pod.stop and replace(pod.stop, time_ns=pod.stop.time_ns or ended_ns)
            death = Death(DeathPart.STOPPED, time_ns=ended_ns, exit_code=code)
            await self._record(pod.uid, PostMortem([death], stop))
        await self._members.end_pod(run.run_id, pod.uid, state, code, at)
        self._written[pod.uid].is_open = False

    async def _close(self, run: Membership, status: Status, pods: Sequence[Pod]) -> None:
        left = [each.pod for each in self._written.values() if each.is_open and each.pod]
        self._ending_since = self._ending_since or time.monotonic()
        is_saving = status.state == RunState.SUSPENDED and any(pod.deleted_at for pod in left)
        patience = _WAIT_FOR_SAVES_SECONDS if is_saving else _WAIT_FOR_PODS_SECONDS
        if left and time.monotonic() - self._ending_since < patience:
            return
        if status.state == RunState.FAILED and (stop := status.stop or self._inner_stop):
            # An operator deletes the pods first, and writes down why afterwards.
            asked = [_ns(pod.deleted_at) for pod in pods if pod.deleted_at]
            stop = replace(stop, time_ns=min([stop.time_ns or time.time_ns(), *asked]))
            await self._record(run.member_id, PostMortem([], stop))
        await in_waves(self._end_pod(run, pod, status.state, None, status.ended_at) for pod in left)
        await self._members.end(run.member_id, status.state, None, status.ended_at)
        await self._enrolment.registry.settle(run.run_id)
        self._run = self._ending_since = self._inner_stop = self._waited_on = None
        self._written = {}

    async def _record(self, member_id: str, report: PostMortem) -> None:
        post_mortems = self._enrolment.reports.detector.failures.post_mortems
        await post_mortems.record(await self._members.get(member_id), report)

    async def _report(self, uid: str, written: _Written, sampled_ns: int | None = None) -> None:
        written.sequence += 1
        report = native.ReportRequest(member_id=uid, sequence=written.sequence)
        written.meter.fill(report, sampled_ns)
        # A pod's report goes as a launcher's does: into the series, the totals and the heartbeat.
        await self._enrolment.reports.take_report(report)


def _ns(moment: datetime | None) -> int:
    return round((moment or datetime.now(UTC)).timestamp() * 1e9)
