"""Runs that crash, and a webhook's receiver that must hear of each under one id."""

import asyncio
import time

from tests.faults.workloads.base import PAUSE_SECONDS, Reporter, not_once
from tests.support.receiver import Receiver
from tests.support.reports import MadeUpRank
from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api

_JOBS = 10
# The receiver hangs up on one message in so many, so that there are always repeats to judge.
_UNANSWERED_EVERY = 8


class Incidents(Reporter):
    needs = frozenset({COLLECTOR.name, MONGODB, NATS})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # When each run began, by its id.
        self.crashes = {}
        # Every message that has arrived, answered or not.
        self.arrived = []
        self.receiver = self.installation.keep(Receiver(self._answer))

    def confirm(self, began):
        """Only a message that arrives is progress."""

    async def work(self):
        hook = api.AddDestinationRequest("crashing/hook", self.receiver.url, ["failure"])
        await self.insist(COLLECTOR, api.NotificationsStub, "add_destination", hook)
        while not self.stopping:
            rank = MadeUpRank(self, f"crashing/job-{len(self.crashes) % _JOBS}")
            self.crashes[rank.run_id] = time.time()
            await rank.join()
            await rank.leave(1)
            self.counts["incidents"] += 1
            await asyncio.sleep(5 * PAUSE_SECONDS)

    def _answer(self, message):
        self.arrived.append(message)
        self.confirmed_at = max(self.confirmed_at, self.crashes.get(message["run_id"], 0))
        return None if len(self.arrived) % _UNANSWERED_EVERY == 1 else 200

    async def audit(self, client, events):
        told = {(each["run_id"], each["id"]) for each in list(self.arrived)}
        answered = {each["run_id"] for each in list(self.receiver.taken)}
        ids = [incident for _, incident in told]
        self.counts["repeated messages"] = len(self.arrived) - len(told)
        for problem in (
            *not_once("delivered incidents", self.crashes, answered),
            *not_once("ids of an incident", self.crashes, [run_id for run_id, _ in told]),
            *not_once("incidents of an id", ids, ids),
        ):
            yield problem
