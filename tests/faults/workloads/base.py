"""What the workloads share. Each keeps a ledger of its own, and audits Trimtab against it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter

from trimtab.errors import UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR, SERVICES, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector.v1 import ReportsStub

PATIENCE_SECONDS = 120
CALL_SECONDS = 5
PAUSE_SECONDS = 0.1


class Workload(ABC):
    # The roles without which it cannot go on.
    needs = frozenset()

    def __init__(self, installation):
        self.installation = installation
        self.stopping = False
        # When the latest work that has succeeded was begun.
        self.confirmed_at = 0.0
        self.last_error = None
        self.counts = Counter()
        self.links = {service: self.new_link(service) for service in SERVICES}

    def new_link(self, service):
        address = split_address(self.installation.address(service.name), service.name)
        return Link(service, self.installation.token, address=address)

    async def run(self):
        try:
            await self.work()
        finally:
            for link in self.links.values():
                link.close()

    @abstractmethod
    async def work(self):
        """Make calls until `stopping`."""

    @abstractmethod
    def audit(self, client, events):
        """An async generator of problems, each a sentence."""

    async def attempt(self, service, stub_type, method, request, **options):
        """The reply, or None if it is unknown whether the call had its effect."""
        try:
            with self.links[service].call(stub_type, timeout=CALL_SECONDS) as stub:
                return await getattr(stub, method)(request, **options)
        except UnavailableError as error:
            self.last_error = error
            self.counts["calls that failed"] += 1
            await asyncio.sleep(PAUSE_SECONDS)
            return None

    async def insist(self, *call, **options):
        """Repeat the same call until it is acknowledged."""
        while (reply := await self.attempt(*call, **options)) is None:
            pass
        return reply

    async def write(self, *call):
        """`insist`, as one unit of progress at the workload's pace."""
        began = time.time()
        await self.insist(*call)
        self.confirm(began)
        self.counts["acknowledged writes"] += 1
        await asyncio.sleep(PAUSE_SECONDS)

    def confirm(self, began):
        self.confirmed_at = began


class Reporter(Workload):
    """Takes the place of a `MadeUpRank`'s stub, and repeats each call until it is acknowledged."""

    async def join(self, request):
        await self.write(COLLECTOR, ReportsStub, "join", request)

    async def report(self, request):
        await self.write(COLLECTOR, ReportsStub, "report", request)

    async def leave(self, request):
        await self.write(COLLECTOR, ReportsStub, "leave", request)


def not_once(what, expected, found):
    """Problems, unless each of `expected` is in `found` once, and nothing else is."""
    found, expected = Counter(found), set(expected)
    for verdict, items in (
        ("missing", expected - set(found)),
        ("repeated", {item for item, count in found.items() if count > 1}),
        ("unknown", set(found) - expected),
    ):
        if items:
            yield f"{what}: {len(items)} {verdict}, such as {sorted(items)[:3]}"


def data_of(events, event_type):
    return [event["data"] for event in events if event["type"] == event_type]
