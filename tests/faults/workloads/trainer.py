"""One real program under `trimtab run`, whose SDK reports each step and follows a switch."""

import asyncio
import json
import time
import uuid

from tests.faults.workloads.base import PAUSE_SECONDS, Workload, not_once
from tests.faults.workloads.runs import batches_of
from tests.support.ranks import TRAINER
from tests.support.stack import TRIMTAB
from trimtab.errors import NotFoundError
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_protos.trimtab.switch import v1 as api

JOB = "faults/trainer"


class Trainer(Workload):
    needs = frozenset({SWITCH.name, COLLECTOR.name, MONGODB})

    async def work(self):
        self.run_id = str(uuid.uuid4())
        command = (TRIMTAB, "run", "--name", JOB, "--", *TRAINER)
        with self.installation.spawn(*command, env={"TRIMTAB_RUN_ID": self.run_id}) as process:
            on = False
            while not self.stopping:
                try:
                    await self._switch(on := not on)
                except NotFoundError:
                    if self.confirmed_at:
                        raise
                await asyncio.sleep(5 * PAUSE_SECONDS)
            output, _ = await asyncio.to_thread(process.communicate, "")
        self.said = json.loads(output.splitlines()[-1])
        self.counts["steps of the SDK"] = self.said["steps"]

    async def _switch(self, on):
        """Returns once the rank says that it follows the change."""
        began = time.time()
        change = api.SetSwitchesRequest(JOB, ["FP"], on)
        status = await self.insist(SWITCH, api.TraceSwitchesStub, "set_switches", change)
        while status.applied_ranks != [0]:
            self.last_error = f"the rank does not follow revision {status.state.revision}"
            await asyncio.sleep(PAUSE_SECONDS)
            asking = api.GetSwitchesRequest(JOB)
            status = await self.insist(SWITCH, api.TraceSwitchesStub, "get_switches", asking)
        self.confirmed_at = began

    async def audit(self, client, events):
        batches = [each.batch for each in await batches_of(self.installation, self.run_id)]
        steps = [step for batch in batches if batch.steps for step in batch.steps.number]
        for problem in not_once("the SDK's steps", range(1, self.said["steps"] + 1), steps):
            yield problem
        run = (await client.job(JOB)).run
        spans = sum(len(batch.spans.step) for batch in batches if batch.spans)
        if (run.state, self.said["dropped"], spans) != ("succeeded", 0, run.progress.spans):
            yield f"{JOB} is {run.state}, with {spans} spans stored and {run.progress}"
