"""Two of each service, a NATS cluster and a replica set, through a failover of each."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack, aclosing
from datetime import timedelta

import pymongo
import pytest

from tests.faults.campaign import Campaign
from tests.faults.installation import Installation
from tests.faults.schedule import failovers
from tests.support.stack import free_port
from tests.support.tools import is_nats_2_9
from tests.support.waiting import eventually, wait_for
from trimtab.errors import UnavailableError
from trimtab_cli.local import programs
from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_protos.trimtab.collector.v1 import JobDeleted
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.events import Event
from trimtab_runtime.store import Store

pytestmark = pytest.mark.server


def has_three_copies(installation):
    """The stream, and the services' consumers."""
    stream = installation.leader(NATS).stream()
    ours = [c for c in stream.get("consumer_detail", ()) if c["name"].startswith("trimtab-")]
    groups = [each.get("cluster", {}) for each in (stream, *ours)]
    return ours and all(len(group.get("replicas", ())) == 2 for group in groups)


async def test_a_stream_with_one_copy_is_raised_with_its_consumers(tmp_path):
    with Installation(tmp_path, replicated=True, roles=[NATS]) as cluster:
        old, new, greedy = (
            Bus(cluster.nats_url, "test", timedelta(days=1), replicas=n) for n in (1, 3, 5)
        )
        await asyncio.gather(old.connect(), new.connect(), greedy.connect())

        async def says_why():
            with pytest.raises(UnavailableError) as refused:
                await greedy.ensure_stream()
            return "no suitable peers" in str(refused.value)

        await eventually(says_why)
        await eventually(old.ensure_stream, ignoring=UnavailableError)
        await old.publish("trimtab.a.b.c.d", b"{}", {})
        async with aclosing(old.deliveries("trimtab-test", "trimtab.>")) as deliveries:
            await anext(deliveries)
        assert not has_three_copies(cluster)
        await eventually(new.ensure_stream, ignoring=UnavailableError)
        await asyncio.gather(old.close(), new.close(), greedy.close())
        wait_for(lambda: has_three_copies(cluster))


def test_a_service_refuses_a_cluster_of_nats_2_9(tmp_path, stack):
    if not is_nats_2_9(old := programs.nats_server()):
        pytest.skip("this machine's nats-server is later than 2.9")
    with Installation(tmp_path, replicated=True, roles=[NATS], nats_server=old) as cluster:
        for copies in ("3", "1"):
            variables = {
                "TRIMTAB_MONGO_URL": stack.mongo_url,
                "TRIMTAB_MONGO_DATABASE": "refused",
                "TRIMTAB_NATS_URL": cluster.nats_url,
                "TRIMTAB_EVENT_REPLICAS": copies,
            }
            command = [sys.executable, "-m", "trimtab_switch"]
            command += [f"--grpc-port={free_port()}", f"--http-port={free_port()}"]
            ended = subprocess.run(
                command,
                env=stack.environment | variables,
                capture_output=True,
                text=True,
                timeout=120,
            )
            assert ended.returncode == 2
            assert "TRIMTAB_NATS_URL: a cluster of NATS 2.9" in ended.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """Fourteen processes, which last until the file ends. So the tests that need them are last."""
    with Installation(tmp_path_factory.mktemp("replicated"), replicated=True) as running:
        yield running


def test_work_goes_on_through_a_failover_of_each(installation):
    campaign = Campaign(installation)
    campaign.run(failovers())
    assert campaign.lasting_problems() == []


def test_the_stream_and_the_services_consumers_have_three_copies(installation):
    wait_for(lambda: has_three_copies(installation))


async def test_what_a_failover_could_undo_is_not_read_and_frees_no_event(installation):
    """A primary that has lost its secondaries still takes writes, which may be rolled back."""
    store = Store(installation.mongo_url, "undone", prefix="test", service_name="test")
    things, retention = store.collection("things", has_outbox=True), timedelta(days=1)
    relay = Relay(store, Bus("", "test", retention), DeadLetters(store), retention)
    await store.prepare()
    await things.insert({"_id": "safe"}, events=[Event.new("a.b", "c/d", JobDeleted())])
    primary = installation.leader(MONGODB)
    with ExitStack() as cleanup:
        cleanup.callback(store.close)
        direct = pymongo.MongoClient(primary.address("client"), directConnection=True)
        on_primary = cleanup.enter_context(direct).undone
        for node in set(installation.nodes[MONGODB]) - {primary}:
            cleanup.callback(node.process.send_signal, signal.SIGCONT)
            node.process.send_signal(signal.SIGSTOP)
        on_primary.test_things.with_options(write_concern=pymongo.WriteConcern(1)).insert_one({})
        assert [thing["_id"] for thing in await things.find({})] == ["safe"]
        with pytest.raises(UnavailableError):
            await relay.collect()
        assert on_primary.test_events.count_documents({}) == 1
        assert on_primary.test_things.find_one({"_id": "safe"})["outbox"]
