"""A lone NATS that comes back without the end of its stream, while its consumers remember it."""

import asyncio
import json
import shutil
import signal
import uuid
from contextlib import AsyncExitStack, aclosing
from datetime import timedelta

import pytest

from tests.faults.installation import Installation
from tests.support.tools import nats_for_clusters
from tests.support.waiting import PATIENCE_SECONDS, eventually
from trimtab.errors import UnavailableError
from trimtab_cli.local import programs
from trimtab_cli.local.suite import NATS
from trimtab_protos.trimtab.collector.v1 import JobDeleted
from trimtab_runtime.delivery import replay
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.events import Event
from trimtab_runtime.store import Store

DAY = timedelta(days=1)


class Publisher:
    """A service's store, bus and relay."""

    def __init__(self, mongo_url, database, nats_url, name):
        self.store = Store(mongo_url, database, prefix=name, service_name=name)
        self.bus = Bus(nats_url, name, DAY)
        self._things = self.store.collection("things", has_outbox=True)
        self._relay = Relay(self.store, self.bus, DeadLetters(self.store), DAY)

    async def publish(self, *names):
        async def done():
            await self._relay.publish()
            return True

        for name in names:
            event = Event.new("job.deleted", f"test/{name}", JobDeleted())
            await self._things.insert({"_id": name}, events=[event])
        await self._relay.collect()
        await eventually(done, ignoring=UnavailableError)


def name_in(payload):
    return json.loads(payload)["subject"].removeprefix("test/")


async def stored(bus):
    return [name_in(each) async for each in replay.follow(bus, "trimtab.>", DAY, stop_at_end=True)]


async def handled(bus, count):
    """What a durable consumer gets next."""
    names = []
    async with (
        asyncio.timeout(PATIENCE_SECONDS),
        aclosing(bus.deliveries("durable", "trimtab.job.>")) as deliveries,
    ):
        while len(names) < count:
            await (delivery := await anext(deliveries)).done()
            names.append(name_in(delivery.payload))
    return sorted(names)


@pytest.mark.parametrize("program", [programs.nats_server, nats_for_clusters])
async def test_the_lost_events_alone_are_published_again_and_consumed(stack, tmp_path, program):
    async with AsyncExitStack() as cleanup:
        lone = Installation(tmp_path, replicated=False, roles=[NATS], nats_server=program())
        (nats,) = cleanup.enter_context(lone).nodes[NATS]
        messages = nats.data / "jetstream/$G/streams/TRIMTAB/msgs"
        on_disk, database = tmp_path / "on-disk", f"test_{uuid.uuid4().hex}"

        async def start(name):
            service = Publisher(stack.mongo_url, database, lone.nats_url, name)
            cleanup.callback(service.store.close)
            cleanup.push_async_callback(service.bus.close)
            await asyncio.gather(service.store.prepare(), service.bus.connect())
            return service

        async def restart_nats(meanwhile):
            before = staying.bus.connection
            await asyncio.to_thread(nats.end, signal.SIGTERM)
            meanwhile()
            nats.start()

            async def is_back():
                return staying.bus.connected and staying.bus.connection != before

            await eventually(is_back)

        def lose_the_tail():
            shutil.rmtree(messages)
            shutil.copytree(on_disk, messages)

        staying, dying = await start("staying"), await start("dying")
        await staying.publish("a", "b")
        await restart_nats(lambda: shutil.copytree(messages, on_disk))
        await staying.publish("c", "d")
        await dying.publish("e", "f", "g")
        assert await handled(staying.bus, 7) == [*"abcdefg"]
        await staying.publish("h")
        await dying.bus.close()

        await restart_nats(lose_the_tail)
        assert await stored(staying.bus) == [*"ab"]
        # By the time the second service looks, the stream is longer than it ever was.
        await staying.publish("i", "j")
        await (await start("dying")).publish()
        assert sorted(await stored(staying.bus)) == [*"abcdefghij"]
        assert await handled(staying.bus, 8) == [*"cdefghij"]
