"""A scheduler that places containers, and takes every third away again."""

import asyncio
from itertools import count

from tests.faults.workloads.base import Workload, not_once
from tests.support.attribution import mappings
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api


class Attributions(Workload):
    needs = frozenset({COLLECTOR.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.placed = set()

    async def work(self):
        for number in count():
            if self.stopping:
                return
            request = api.AllocationContainer(f"placed-{number}", f"container-{number}")
            failures = self.counts["calls that failed"]
            await self.write(
                COLLECTOR, api.AttributionStub, "associate_allocation_container", request
            )
            # A call that failed may yet land, and would rightly place the container again.
            if number % 3 or self.counts["calls that failed"] > failures:
                self.placed.add(request.allocation_id)
            else:
                undo = "disassociate_allocation_container"
                await self.write(COLLECTOR, api.AttributionStub, undo, request)

    async def audit(self, client, events):
        found = await asyncio.to_thread(mappings, self.installation, "placed-")
        for problem in not_once("attributions", self.placed, [each[1] for each in found]):
            yield problem
