"""Keeps one run in step with its controller and its pods. Only the leader has these."""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.summary import FAILED, LOST, RUNNING
from trimtab_collector.kubernetes.enrolment import Enrolment, site_of
from trimtab_collector.kubernetes.kubelet import PodMeter, PodReading
from trimtab_collector.kubernetes.objects import Controller, Pod
from trimtab_protos.native import collector as native
from trimtab_runtime.tasks import in_waves

# Pods and controllers have watches of their own, and a pod's end tells why its job ended.
_LAST_WORDS_SECONDS = 5.0


@dataclass(frozen=True)
class Books:
    """Where a run is written."""

    enrolment: Enrolment
    registry: Registry
    members: Members
    # As a launcher's report goes: into the series, the totals and the heartbeat.
    report: Callable[[native.ReportRequest], Awaitable[object]]


@dataclass
class _Account:
    """What has been written of one member."""

    sequence: int = 0
    meter: PodMeter = field(default_factory=PodMeter)
    pod: Pod | None = None
    is_open: bool = True


class TrackedRun:
    """Each call may raise `NotFoundError`, if the user has deleted the job."""

    def __init__(self, books: Books) -> None:
        self.is_over = False
        self._books = books
        self._run: Membership | None = None
        self._accounts: dict[str, _Account] = {}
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
            if (account := self._accounts.setdefault(pod.uid, _Account())).is_open
            and (pod != account.pod or pod.state != RUNNING or pod.uid in deleted)
        )
        if controller.state != RUNNING or controller.uid in deleted:
            await self._close(self._run, controller)

    async def sample(self, readings: Mapping[str, PodReading]) -> None:
        """Also the heartbeat, without which a pod that went unseen is soon taken for lost."""

        async def report(uid: str, account: _Account) -> None:
            is_new = uid in readings and account.meter.add(readings[uid])
            await self._report(uid, account, time.time_ns() if is_new else None)

        await in_waves(
            report(uid, account)
            for uid, account in self._accounts.items()
            if account.is_open and (account.pod or (self._run and uid == self._run.member_id))
        )

    async def _open(self, controller: Controller, first: Pod) -> None:
        run = await self._books.enrolment.open_run(controller, first)
        if run is None:
            self.is_over = True
            return
        sequences = await self._books.members.sequences(run.run_id, run.attempt)
        self._accounts = {
            member.id: _Account(
                # The last leader may have stored a batch and gone before it could say so.
                sequences.get(member.id, 0) + 1,
                PodMeter(member.usage),
                is_open=member.state in (RUNNING, LOST),
            )
            for member in await self._books.members.of_attempt(run.run_id, run.attempt)
            if member.kind
        }
        self._run = run

    async def _follow_pod(self, run: Membership, pod: Pod, *, is_deleted: bool) -> None:
        account = self._accounts[pod.uid]
        if pod != account.pod:
            if account.pod is None:
                await self._books.enrolment.add_pod(run, pod)
            if pod.killed_at_bytes is not None:
                account.meter.note_kill(pod.killed_at_bytes)
                await self._report(pod.uid, account)
            await self._books.members.revise_pod(
                pod.uid, site_of(pod), pod.requested, oom_killed=pod.killed_at_bytes is not None
            )
            account.pod = pod
        if pod.state != RUNNING or is_deleted:
            state = FAILED if pod.state == RUNNING else pod.state
            await self._books.members.end_pod(
                run.run_id, pod.uid, state, pod.exit_code, pod.ended_at
            )
            account.is_open = False

    async def _close(self, run: Membership, controller: Controller) -> None:
        left = [uid for uid, each in self._accounts.items() if each.is_open and each.pod]
        self._ending_since = self._ending_since or time.monotonic()
        if left and time.monotonic() - self._ending_since < _LAST_WORDS_SECONDS:
            return
        state = FAILED if controller.state == RUNNING else controller.state
        await in_waves(
            self._books.members.end_pod(run.run_id, uid, state, None, controller.ended_at)
            for uid in left
        )
        await self._books.members.end(run.member_id, state, None, controller.ended_at)
        await self._books.registry.settle(run.run_id)
        self.is_over, self._accounts = True, {}

    async def _report(self, uid: str, account: _Account, sampled_ns: int | None = None) -> None:
        account.sequence += 1
        report = native.ReportRequest(member_id=uid, sequence=account.sequence)
        account.meter.fill(report, sampled_ns)
        await self._books.report(report)
