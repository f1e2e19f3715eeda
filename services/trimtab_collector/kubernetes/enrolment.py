"""Makes a cluster's job a run, and its pods and the processes in them members of that run.

Any replica may do this, any number of times.
"""

import time
from datetime import UTC, datetime, timedelta

from trimtab_collector.ingest.api import ReportsApi
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.summary import MemberKind
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.objects import Controller, Pod
from trimtab_core.errors import AlreadyExistsError, UnavailableError
from trimtab_core.rpc.reporter import recordable_command
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member
from trimtab_runtime.access import caller

# A job that ended before this was never measured, and is left out.
_OLDEST_ENDING = timedelta(days=1)
# How long after our start, or its own, a process in a pod waits for our watches to catch up.
_PATIENCE_SECONDS = 30.0


class Enrolment:
    def __init__(self, inventory: Inventory, reports: ReportsApi) -> None:
        self.inventory, self.reports = inventory, reports
        self.registry, self.members = reports.registry, reports.members
        self._patient_until = time.monotonic() + _PATIENCE_SECONDS

    async def open_run(self, controller: Controller, first: Pod) -> Membership | None:
        """The controller's membership. None if its run has ended or is not to be recorded.

        The controller is the member that keeps the run open while no pod runs, and that says
        how it ended.
        """
        known = await self.members.find(controller.uid)
        if known is not None and known.state == RunState.LOST:
            await self.registry.revive(known)
            return await self.members.find(controller.uid)
        if known is not None and known.state != RunState.RUNNING:
            # The last leader may have gone between ending the member and ending the run.
            await self.registry.settle(known.run_id)
            return None
        if known is not None or not await self._is_wanted(controller):
            return known
        now = datetime.now(UTC)
        request = JoinRequest(
            job=controller.job,
            run_id=controller.uid,
            command=recordable_command(first.command),
            labels=list(controller.labels),
            age_seconds=max(0.0, (now - (first.started_at or now)).total_seconds()),
        )
        kind, host = MemberKind.CONTROLLER, controller.reference.name
        member = Member(id=controller.uid, owner=True, role=kind, host=host, kind=kind)
        try:
            await self.registry.join(request, member, owner=controller.reference)
        except AlreadyExistsError:
            # Its processes registered this id under a name of their own before we were watching.
            return None
        return await self.members.find(controller.uid)

    async def add_pod(self, run: Membership, pod: Pod) -> None:
        member = Member(
            id=pod.uid,
            owner=True,
            role=pod.role,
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
        if controller and (run := await self.open_run(controller, pod)):
            await self.add_pod(run, pod)
            request.job, request.run_id = run.job, run.run_id
            member.owner, member.role = False, pod.role
        elif trial:
            # Its steps are its own job's, and what it uses is the trial's.
            member.owner = False

    async def _is_wanted(self, controller: Controller) -> bool:
        if controller.ended_at and datetime.now(UTC) - controller.ended_at > _OLDEST_ENDING:
            return False
        return not await self.registry.catalog.was_deleted_after(
            controller.job, controller.created_at
        )
