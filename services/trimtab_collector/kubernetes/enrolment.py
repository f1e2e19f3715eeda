"""Makes a cluster's job a run, and its pods and the processes in them members of that run.

The job's controller is the member that keeps an attempt open while no pod runs, and that says how
it ended. Each resumption or restart has a member of its own for that, and so is the next attempt.

Any replica may do this, any number of times.
"""

import time
from datetime import UTC, datetime, timedelta

from trimtab_collector.ingest.api import ReportsApi
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.summary import MemberKind
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.objects import Controller, Pod
from trimtab_collector.kubernetes.templates import RAY_SUBMITTER
from trimtab_core.errors import AlreadyExistsError, UnavailableError
from trimtab_core.rpc.reporter import recordable_command
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member
from trimtab_runtime.access import caller

# A job that ended before this was never measured, and is left out.
_OLDEST_ENDING = timedelta(days=1)
# How long after our start, or its own, a process in a pod waits for our watches to catch up.
_PATIENCE_SECONDS = 30.0


def restarts_before(controller: Controller, pod: Pod) -> int:
    """How often the operator had restarted the job when it made a pod that is new to us."""
    return controller.status.restarts if pod.restarts is None else pod.restarts


def restarts_of(attempt: Membership) -> int:
    """As `restarts_before`, for the pods of the attempt that this controller's member keeps."""
    return int(attempt.member_id.partition(".")[2].partition(".")[0] or 0)


class Enrolment:
    def __init__(self, inventory: Inventory, reports: ReportsApi) -> None:
        self.inventory, self.reports = inventory, reports
        self.registry, self.members = reports.registry, reports.members
        self._patient_until = time.monotonic() + _PATIENCE_SECONDS

    async def latest_attempt(self, controller: Controller) -> Membership | None:
        """The controller's member in the run's latest attempt, which may have ended."""
        known = await self.members.find(controller.uid)
        if known is None or known.state != RunState.RUNNING:
            known = await self.members.latest_owner(controller.uid, MemberKind.CONTROLLER)
        if known is not None and known.state == RunState.LOST:
            await self.registry.revive(known)
            return await self.members.find(known.member_id)
        if known is not None and known.state != RunState.RUNNING:
            # The last leader may have gone between ending the member and ending the run.
            await self.registry.settle(known.run_id)
        return known

    async def begins_attempt(self, controller: Controller, last: Membership, pod: Pod) -> bool:
        """Whether the pod is of the attempt after `last`."""
        has_resumed = last.state == RunState.SUSPENDED != controller.status.state
        has_restarted = restarts_before(controller, pod) > restarts_of(last)
        # A pod that is on its way out is of the last attempt, unless it says otherwise itself.
        is_late = pod.deleted_at and not (has_restarted and pod.restarts)
        if is_late or not (has_resumed or has_restarted):
            return False
        known = await self.members.find(pod.uid)
        # A process may have enrolled its pod just as the last attempt was being ended.
        is_left_over = known is not None and known.state == RunState.RUNNING != last.state
        return known is None or is_left_over

    async def open_attempt(
        self, controller: Controller, last: Membership | None, first: Pod
    ) -> Membership | None:
        """Begins the attempt after `last`. None if the run is not to be recorded."""
        if not await self._is_wanted(controller):
            return None
        now = datetime.now(UTC)
        request = JoinRequest(
            job=last.job if last else controller.job,
            run_id=controller.uid,
            command=recordable_command(controller.command or first.command),
            labels=list(controller.labels),
            age_seconds=max(0.0, (now - (first.started_at or now)).total_seconds()),
        )
        # Every replica arrives at the same id, which `restarts_of` reads.
        member_id, restarts = controller.uid, restarts_before(controller, first)
        if last or restarts:
            member_id += f".{restarts}.{last.attempt if last else 0}"
        kind, host = MemberKind.CONTROLLER, controller.reference.name
        member = Member(id=member_id, owner=True, role=kind, host=host, kind=kind)
        try:
            await self.registry.join(request, member, owner=controller.reference)
        except AlreadyExistsError:
            # Its processes registered this id under a name of their own before we were watching.
            return None
        return await self.members.find(member_id)

    async def add_pod(self, controller: Controller, run: Membership, pod: Pod) -> None:
        member = Member(
            id=pod.uid,
            owner=True,
            role=_role(controller, pod),
            host=pod.name,
            requested=pod.requested,
            site=pod.site,
            kind=MemberKind.POD,
            joined_at=pod.started_at,
        )
        attempt = (await self.registry.catalog.get_run(run.run_id)).attempt
        await self.members.add(member, job=run.job, run_id=run.run_id, attempt=attempt)

    async def adopt(self, request: JoinRequest, member: Member) -> None:
        """If a launcher or rank is in a job's pod, redirect its request to that job's run.

        The pod is measured and the controller decides, so the process is then no owner.
        """
        if not (member.site and member.site.pod_uid):
            return
        has_just_started = time.monotonic() < self._patient_until
        if has_just_started and not self.inventory.is_synced:
            raise UnavailableError("the collector is still reading the cluster's pods")
        if (pod := self.inventory.pods.views.get(member.site.pod_uid)) is None:
            return
        controller, trial, is_pending = self.inventory.ownership(pod)
        # Anyone can claim to be in a pod, so the token must reach the pod's job too.
        if controller and not caller().reaches(controller.job):
            return
        if is_pending and (has_just_started or request.age_seconds < _PATIENCE_SECONDS):
            raise UnavailableError("the collector has not yet seen the job that owns this pod")
        member.site.node, member.site.container_runtime_ids = pod.node, list(pod.runtime_ids)
        if controller and (run := await self._attempt_for(controller, pod)):
            await self.add_pod(controller, run, pod)
            request.job, request.run_id = run.job, run.run_id
            member.owner, member.role = False, _role(controller, pod)
        elif trial:
            # Its steps are its own job's, and what it uses is the trial's.
            member.owner = False

    async def _attempt_for(self, controller: Controller, pod: Pod) -> Membership | None:
        last = await self.latest_attempt(controller)
        if last is not None and not await self.begins_attempt(controller, last, pod):
            # A process that comes while its pod is being taken away is still that run's.
            return last if last.state == RunState.RUNNING or pod.deleted_at else None
        if last is not None and last.state == RunState.RUNNING:
            raise UnavailableError("the collector is still recording the end of the last attempt")
        return await self.open_attempt(controller, last, pod)

    async def _is_wanted(self, controller: Controller) -> bool:
        ended_at = controller.status.ended_at
        if ended_at and datetime.now(UTC) - ended_at > _OLDEST_ENDING:
            return False
        return not await self.registry.catalog.was_deleted_after(
            controller.job, controller.created_at
        )


def _role(controller: Controller, pod: Pod) -> str:
    """KubeRay gives the pod that submits the work no label of its own."""
    return pod.role or (RAY_SUBMITTER if controller.reference.kind == "RayJob" else "")
