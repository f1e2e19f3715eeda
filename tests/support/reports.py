"""Runs made of chosen numbers, reported to the collector through its real API."""

import asyncio
import time
import uuid
from contextlib import contextmanager

from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api


@contextmanager
def linked(stack, stub_type, service=COLLECTOR, address=None):
    where = split_address(address or stack.address(service.name), service.name)
    link = Link(service, stack.token, address=where)
    try:
        with link.call(stub_type, timeout=120) as stub:
            yield stub
    finally:
        link.close()


class MadeUpRank:
    """A rank without a launcher, whose clock starts `age_seconds` ago."""

    def __init__(self, reports, job, run_id=None, rank=0, age_seconds=0):
        self.reports, self.job, self.rank = reports, job, rank
        self.run_id, self.id = run_id or str(uuid.uuid4()), str(uuid.uuid4())
        self.age_seconds, self.steps, self.sequence, self.clock_ns = age_seconds, 0, 0, 0
        self._offset_ns = time.time_ns() - round(age_seconds * 1e9)

    async def join(self, *, restarts=0, cpu=0, memory=0, as_launcher=False):
        requested = api.Resources(cpu, memory)
        member = api.Member(self.id, self.rank, True, host=f"node-{self.rank // 8}")
        member.requested, member.rank = requested, None if as_launcher else self.rank
        command = ["python", "train.py"]
        await self.reports.join(
            api.JoinRequest(self.job, self.run_id, member, command, restarts, self.age_seconds)
        )
        return self

    def next_report(self, step_seconds, *, gap_seconds=0, cores=1.0, memory=2**30):
        """These further steps, each after a gap, and one sample at their end."""
        self.sequence += 1
        report = native.ReportRequest(member_id=self.id, sequence=self.sequence)
        steps, samples = report.batch.steps, report.batch.samples
        for seconds in step_seconds:
            self.steps += 1
            self.clock_ns += round(gap_seconds * 1e9)
            steps.number.append(self.steps)
            steps.start_ns.append(self.clock_ns)
            steps.duration_ns.append(round(seconds * 1e9))
            self.clock_ns += round(seconds * 1e9)
        report.batch.clock_offset_ns = self._offset_ns
        samples.time_ns.append(self.clock_ns)
        samples.cpu_cores.append(cores)
        samples.memory_bytes.append(round(memory))
        seconds = self.clock_ns / 1e9
        report.counters.steps = report.counters.last_step = self.steps
        report.counters.stepping_seconds = report.usage.seconds = seconds
        report.usage.cpu_seconds = cores * seconds
        report.usage.cpu_p95_cores = report.usage.cpu_peak_cores = cores
        report.usage.memory_peak_bytes = round(memory)
        return report

    async def report(self, step_seconds, **more):
        await self.reports.report(self.next_report(step_seconds, **more))

    async def leave(self, exit_code=0, *, oom_killed=False):
        await self.reports.leave(api.LeaveRequest(self.id, exit_code, oom_killed))


async def ranks_of(reports, job, count, *, age_seconds=0, **joining):
    run_id = str(uuid.uuid4())
    ranks = [MadeUpRank(reports, job, run_id, rank, age_seconds) for rank in range(count)]
    return await asyncio.gather(*(rank.join(**joining) for rank in ranks))
