"""DLRover jobs that repeat each persist_metrics until it is acknowledged. It must be there once."""

import asyncio
import json
import time

from tests.faults.workloads.base import PAUSE_SECONDS, Workload, data_of, not_once
from tests.support.reports import linked
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import BRAIN
from trimtab_protos import brain

# Fewer than the 60 that a job keeps.
_SAMPLES = 40
_JOBS_AT_ONCE = 4


class Metrics(Workload):
    needs = frozenset({BRAIN.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # Each as its job's uuid and its step.
        self.acknowledged = set()

    async def work(self):
        await asyncio.gather(*map(self._report, range(_JOBS_AT_ONCE)))

    async def _report(self, lane):
        pods = [brain.PodMeta("job-worker-0", cpu_usage=1, mem_usage=2**30)]
        sent = 0
        while not self.stopping:
            began, (number, step) = time.time(), divmod(sent, _SAMPLES)
            sent += 1
            report = brain.JobMetrics(
                job_meta=brain.JobMeta(uuid=f"dlrover-{lane}-{number}"),
                metrics_type=brain.MetricsType.Runtime_Info,
                runtime_info=brain.RuntimeInfo(step + 1, pods, speed=1),
            )
            await self.insist(BRAIN, brain.BrainStub, "persist_metrics", report)
            self.acknowledged.add((report.job_meta.uuid, step + 1))
            self.confirmed_at = max(self.confirmed_at, began)
            self.counts["acknowledged writes"] += 1
            await asyncio.sleep(2 * PAUSE_SECONDS)

    async def audit(self, client, events):
        jobs, stored = {job for job, _ in self.acknowledged}, []
        with linked(self.installation, brain.BrainStub, BRAIN) as stub:
            for job in jobs:
                reply = await stub.get_job_metrics(brain.JobMetricsRequest(job))
                samples = json.loads(json.loads(reply.job_metrics)["JobRuntime"] or "[]")
                stored += [(job, each["global_step"]) for each in samples]
        announced = {each["run_id"] for each in data_of(events, "metrics.persisted")}
        for problem in (
            *not_once("Brain's samples", self.acknowledged, stored),
            *not_once("metrics.persisted", jobs, announced & jobs),
        ):
            yield problem
