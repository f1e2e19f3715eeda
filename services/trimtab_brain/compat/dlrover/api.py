"""DLRover's three methods."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trimtab_brain.compat.dlrover import teams
from trimtab_brain.compat.dlrover.decisions.options import Options, unknown_keys
from trimtab_brain.compat.dlrover.decisions.rendering import render
from trimtab_brain.compat.dlrover.decisions.reports import read_report
from trimtab_brain.compat.dlrover.decisions.requests import check_request
from trimtab_brain.compat.dlrover.live_runs import live_run
from trimtab_brain.compat.dlrover.planner import Planner
from trimtab_brain.compat.dlrover.records import Records
from trimtab_core.errors import NotFoundError
from trimtab_core.names import check_identifier
from trimtab_core.rpc.link import Link
from trimtab_protos import brain
from trimtab_protos.native.dlrover import JobMetrics
from trimtab_protos.trimtab.brain.v1 import Allotment, Plan
from trimtab_runtime.access import Access, allow, caller


@dataclass(eq=False)
class BrainApi(brain.BrainBase):
    records: Records
    planner: Planner
    collector: Link
    options: Options
    on_exit: Callable[[str], Awaitable[None]]

    @allow(Access.TRAINER, scoped=True, tokenless=True, keeps_runs=True)
    async def persist_metrics(self, message: JobMetrics) -> bytes:  # type: ignore[override]
        run_id, change = read_report(message)
        if not (who := caller()).reaches_all:
            teams.check_report(who, run_id, await self.records.get_name(run_id), change)
        await self.records.apply(run_id, change, teams.namespace_of(who))
        if message.HasField("job_exit_reason"):
            await self.on_exit(run_id)
        return b""

    @allow(Access.VIEWER, scoped=True, tokenless=True)
    async def get_job_metrics(self, message: brain.JobMetricsRequest) -> brain.JobMetricsResponse:
        run_id = check_identifier(message.job_uuid, "job_uuid")
        found = await self.records.get(run_id)
        record = found or teams.new_record(caller(), run_id)
        if not (samples := record.samples):
            live = await live_run(self.collector, run_id, with_samples=True)
            record, samples = record.seen_as(live.run), list(live.samples)
        if not ((found or record.name) and caller().reaches(record.subject)):
            raise NotFoundError(f"job_uuid: nothing has been reported for {run_id}")
        shown = render(record, samples, await self.records.optimizations(run_id))
        return brain.JobMetricsResponse(brain.Response(success=True), shown)

    @allow(Access.TRAINER, scoped=True, tokenless=True, keeps_runs=True)
    async def optimize(self, message: brain.OptimizeRequest) -> brain.OptimizeResponse:
        check_request(message)
        settings = message.config.customized_config if message.config else {}
        options = self.options.overridden(settings)
        plans = await asyncio.gather(
            *(self.planner.plan(caller(), message.type, job, options) for job in message.jobs)
        )
        reasons = [reason for plan in plans if plan for reason in plan.reasons]
        reasons = reasons or ["nothing to change"]
        if unknown := unknown_keys(settings):
            reasons.append(f"unknown settings were passed over: {', '.join(unknown)}")
        return brain.OptimizeResponse(
            response=brain.Response(success=True, reason="; ".join(reasons)),
            job_optimize_plans=[
                _on_the_wire(plan, job)
                for plan, job in zip(plans, message.jobs, strict=True)
                if plan
            ],
        )


def _on_the_wire(plan: Plan, job: brain.OptimizeJobMeta) -> brain.JobOptimizePlan:
    def resource(allotment: Allotment) -> brain.PodResource:
        return brain.PodResource(memory=allotment.memory_bytes, cpu=allotment.cpu_cores)

    assert plan.issued_at is not None
    return brain.JobOptimizePlan(
        timestamp=int(plan.issued_at.timestamp()),
        resource=brain.JobResource(
            task_group_resources={
                group.name: brain.TaskGroupResource(group.count, resource(group))
                for group in plan.groups
            },
            pod_resources={pod.name: resource(pod) for pod in plan.pods},
        ),
        job=job,
    )
