"""Runs that hold a known number of cores for a known time, which the fleet must count once."""

import asyncio
import time
from collections import defaultdict
from itertools import count

from tests.faults.workloads.base import PAUSE_SECONDS, Reporter, not_once
from tests.support.reports import MadeUpRank
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api

NAMESPACE = "counted"
_RUNS_PER_JOB = 3
_CORES = 4
# Each run began this long before it joins, so one run more or less is far outside the bounds.
_AGE_SECONDS = 3600
# MongoDB keeps times to the millisecond.
_ROUNDING_SECONDS = 0.01


class Totals(Reporter):
    needs = frozenset({COLLECTOR.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # For each run of each job, the least and the most core-hours that it can have held.
        self.held = defaultdict(list)

    async def work(self):
        for number in count():
            if self.stopping:
                return
            job = f"{NAMESPACE}/job-{number // _RUNS_PER_JOB}"
            self.held[job].append(await self._hold(job))
            self.counts["counted runs"] += 1

    async def _hold(self, job):
        """The collector dates a call between its first sending and its acknowledgement."""
        rank, joining = MadeUpRank(self, job, age_seconds=_AGE_SECONDS), time.time()
        await rank.join(cpu=_CORES)
        joined = time.time()
        # This has the run's account written while it runs, so that its end must replace that.
        # It is tried once, since on a busy machine an answer can always outlast the deadline.
        asking = api.GetFleetRequest(namespace=NAMESPACE)
        await self.attempt(COLLECTOR, api.FleetStub, "get_fleet", asking)
        await asyncio.sleep(5 * PAUSE_SECONDS)
        leaving = time.time()
        await rank.leave()
        least = leaving - joined - _ROUNDING_SECONDS
        most = time.time() - joining + _ROUNDING_SECONDS
        return [_CORES * (_AGE_SECONDS + seconds) / 3600 for seconds in (least, most)]

    async def audit(self, client, events):
        rows = (await client.fleet(by="job", namespace=NAMESPACE)).rows
        for problem in not_once("the fleet's jobs", self.held, [row.name for row in rows]):
            yield problem
        checks = [(row.name, row, self.held[row.name]) for row in rows if row.name in self.held]
        every_run = [run for runs in self.held.values() for run in runs]
        for by in ("namespace", "host", "cause"):
            total = (await client.fleet(by=by, namespace=NAMESPACE)).total
            checks.append((f"the total by {by}", total, every_run))
        for name, row, runs in checks:
            least, most = map(sum, zip(*runs, strict=True))
            if not least <= row.core_hours <= most:
                yield f"core-hours of {name}: {row.core_hours:.5f}, not {least:.5f} to {most:.5f}"
