"""Short runs of two ranks, one after another, which report steps and spans."""

import asyncio
import uuid

from tests.faults.workloads.base import Reporter, data_of, not_once
from tests.support.reports import MadeUpRank, linked
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api

_REPORTS = 8
_STEPS = 5


class Runs(Reporter):
    needs = frozenset({COLLECTOR.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # Each run's job and ranks, by its id.
        self.runs = {}

    async def work(self):
        while not self.stopping:
            job, run_id = f"faults/run-{len(self.runs)}", str(uuid.uuid4())
            ranks = [MadeUpRank(self, job, run_id, rank) for rank in range(2)]
            await asyncio.gather(*(rank.join() for rank in ranks))
            await asyncio.gather(*map(self._train, ranks))
            self.runs[run_id] = job, ranks
            self.counts["runs"] += 1

    async def _train(self, rank):
        for _ in range(_REPORTS):
            report = rank.next_report([0.01] * _STEPS)
            steps, spans = report.batch.steps, report.batch.spans
            spans.labels.add(switch="FP", name="forward")
            spans.step.extend(steps.number)
            spans.start_ns.extend(steps.start_ns)
            spans.duration_ns.extend(steps.duration_ns)
            spans.label.extend([0] * _STEPS)
            spans.thread.extend([0] * _STEPS)
            await self.report(report)
        await rank.leave()

    async def audit(self, client, events):
        expected, steps, spans = [], [], []
        for run_id, (job, ranks) in self.runs.items():
            expected += [(job, r.rank, step + 1) for r in ranks for step in range(r.steps)]
            for each in await batches_of(self.installation, run_id):
                steps += [(job, each.rank, step) for step in each.batch.steps.number]
                spans += [(job, each.rank, step) for step in each.batch.spans.step]
            run = (await client.job(job)).run
            if (run.state, run.attempt) != ("succeeded", 1):
                yield f"{job} is {run.state} at attempt {run.attempt}"
        # Unlike the advice for one job, this list comes from events alone.
        learned = [each.job for each in await client.advise_all() if each.runs == 1]
        jobs = [job for job, _ in self.runs.values()]
        for what, wanted, found in (
            ("steps", expected, steps),
            ("spans", expected, spans),
            ("job.started", jobs, _own(each["job"] for each in data_of(events, "job.started"))),
            ("job.ended", jobs, _own(each["job"] for each in data_of(events, "job.ended"))),
            ("runs that brain-service heard of", jobs, _own(learned)),
        ):
            for problem in not_once(what, wanted, found):
                yield problem


async def batches_of(installation, run_id):
    with linked(installation, api.JobsStub) as jobs:
        return [each async for each in jobs.read_batches(api.ReadBatchesRequest(run_id))]


def _own(jobs):
    return [job for job in jobs if job.startswith("faults/run-")]
