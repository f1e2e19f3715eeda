"""A reader of the bus, which shows that events flow again after each fault."""

import asyncio
from contextlib import aclosing
from datetime import datetime

import trimtab
from tests.faults.installation import ROLES
from tests.faults.workloads.base import PAUSE_SECONDS, Workload, not_once
from trimtab.errors import UnavailableError


class Events(Workload):
    needs = frozenset(ROLES)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.heard = set()

    async def work(self):
        async with self.installation.client(trimtab.AsyncClient) as client:
            while not self.stopping:
                try:
                    await self._follow(client)
                except UnavailableError as error:
                    self.last_error = error
                await asyncio.sleep(3 * PAUSE_SECONDS)

    async def _follow(self, client):
        async with aclosing(client.events(since_seconds=1)) as events:
            async for event in events:
                self.heard.add(event["id"])
                made_at = datetime.fromisoformat(event["time"]).timestamp()
                self.confirmed_at = max(self.confirmed_at, made_at)
                if self.stopping:
                    return

    async def audit(self, client, events):
        self.counts["events"] = len(events)
        still_there = self.heard & {event["id"] for event in events}
        for problem in not_once("events that were heard", self.heard, still_there):
            yield problem
