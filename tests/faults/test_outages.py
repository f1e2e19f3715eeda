"""What callers see while a server is away, under `trimtab up`, and that no service must restart."""

import asyncio
import os
import subprocess
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import grpc
import pytest

from tests.faults.installation import Installation
from tests.support import raw_grpc
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import eventually, wait_for
from trimtab.errors import UnavailableError
from trimtab_cli.local import programs
from trimtab_cli.local.health import service_checks
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, OPTIMIZER, SERVICES, SWITCH
from trimtab_protos import brain
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.optimizer import v1 as optimizer
from trimtab_protos.trimtab.switch import v1 as switch
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.events import Event
from trimtab_runtime.store import Store

pytestmark = pytest.mark.server
OK, UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE
SERVING, NOT_SERVING = 1, 2
# Shorter than the driver takes to give up on a server that is frozen.
DEADLINE_SECONDS = 3
PAUSE_JOURNAL = "pauseJournalFlusherBeforeFlush"
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
# MongoDB sets 200 MB aside for its journal, and builds no index with less than 500 MB free.
MOUNT = 'mkdir -p "$0" && mount -t tmpfs -o size=800m,mode=700 trimtab "$0" && exec "$@"'


def calls_for(job):
    """A call to each service that needs the store."""
    return {
        COLLECTOR.name: (
            "/trimtab.collector.v1.Reports/Join",
            collector.JoinRequest(job, job, collector.Member(job, owner=True)),
        ),
        SWITCH.name: (
            "/trimtab.switch.v1.TraceSwitches/SetSwitches",
            switch.SetSwitchesRequest(job),
        ),
        BRAIN.name: (
            "/brain.Brain/persist_metrics",
            brain.JobMetrics(job_meta=brain.JobMeta(uuid=job), extra_info="x"),
        ),
        OPTIMIZER.name: (
            "/trimtab.optimizer.v1.Experiments/ListExperiments",
            optimizer.ListExperimentsRequest(),
        ),
    }


def statuses(stack, job, *, times=1, seconds=60):
    """Calls every service at once, with grpcio, and gives the statuses that came back."""
    headers = [("authorization", f"Bearer {stack.token()}")]
    with ExitStack() as channels:
        calls = []
        for service, (route, request) in calls_for(job).items():
            call = channels.enter_context(raw_grpc.channel(stack.address(service))).unary_unary(
                route
            )
            calls += [call.future(bytes(request), seconds, headers) for _ in range(times)]
        return {call.code() for call in calls}


def health(stack):
    """What all the services say: by gRPC, and of each server."""
    said = set()
    for service in SERVICES:
        checks = service_checks(stack.address(service.name, "http"))
        by_grpc = raw_grpc.call(stack.address(service.name), "/grpc.health.v1.Health/Check", {})[1]
        said.add((by_grpc, checks.get("mongodb"), checks.get("nats")))
    return said


@contextmanager
def recovering_without_a_restart(stack, job):
    pids = [stack.process(service.name)["pid"] for service in SERVICES]
    yield
    wait_for(lambda: statuses(stack, job) == {OK})
    wait_for(lambda: health(stack) == {(SERVING, True, True)})
    assert [stack.process(service.name)["pid"] for service in SERVICES] == pids


@pytest.mark.parametrize("fault", ["without", "frozen"])
def test_calls_go_on_without_nats_and_their_events_follow(stack, client, job, fault):
    def changes():
        found = client.events(since_seconds=600, follow=False, event_type="switch", subject=job)
        return [event["data"]["revision"] for event in found]

    with recovering_without_a_restart(stack, job), getattr(stack, fault)("nats"):
        assert statuses(stack, job) == {OK}
        wait_for(lambda: health(stack) == {(SERVING, True, False)})
        assert statuses(stack, job) == {OK}
    wait_for(lambda: changes()[:2] == [1, 2], ignoring=UnavailableError)


@pytest.mark.parametrize("fault", ["without", "frozen"])
def test_without_mongodb_callers_get_unavailable_within_their_deadline(stack, job, fault):
    with recovering_without_a_restart(stack, job), getattr(stack, fault)("mongodb"):
        # More calls than the driver has threads, before any service knows of the outage.
        assert statuses(stack, job, times=40, seconds=DEADLINE_SECONDS) == {UNAVAILABLE}
        assert statuses(stack, job, times=40, seconds=None) == {UNAVAILABLE}
        wait_for(lambda: health(stack) == {(NOT_SERVING, False, True)})
        assert stack.cli("status", status=1)


async def test_an_event_outlives_a_crash_of_mongodb_on_its_way_to_the_log(stack, monkeypatch):
    store = Store(stack.mongo_url, uuid.uuid4().hex, prefix="test", service_name="test")
    things, retention = store.collection("things", has_outbox=True), timedelta(days=1)
    relay = Relay(store, Bus("", "test", retention), DeadLetters(store), retention)
    remove = things.remove_from_outboxes

    async def crash_and_remove(ids):
        stack.kill("mongodb")

        async def removed():
            await remove(ids)
            return True

        await eventually(removed, ignoring=UnavailableError)

    monkeypatch.setattr(things, "remove_from_outboxes", crash_and_remove)
    with closing(store):
        await store.prepare()
        await things.insert({"_id": 1}, events=[Event.new("a.b", "c/d", collector.JobDeleted())])
        await relay.collect()
        assert await store.collection("events").count({}) == 1


async def test_a_lone_mongodb_acknowledges_no_write_before_its_journal_has_it(tmp_path):
    with Installation(tmp_path, replicated=False, roles=["mongodb"]) as lone:
        store = Store(lone.mongo_url, "test", prefix="test", service_name="test")
        things, (server,) = store.collection("things"), lone.all_nodes

        def pause_journal(mode):
            return server.ask_mongodb({"configureFailPoint": PAUSE_JOURNAL, "mode": mode})["count"]

        with closing(store):
            await store.prepare()
            paused = {"timesEntered": pause_journal("alwaysOn") + 1, "maxTimeMS": 4000}
            assert server.ask_mongodb({"waitForFailPoint": PAUSE_JOURNAL, **paused})
            write = asyncio.create_task(things.insert({"_id": 1}))
            await eventually(lambda: things.count({}))
            # Enough round trips for an answer that was sent with the write to have come.
            for _ in range(20):
                await things.count({})
            assert not write.done()
            pause_journal("off")
            assert await write


class OnASmallDisk(Stack):
    """MongoDB's folder is a file system that only the stack's processes see."""

    def up(self):
        # apt cannot run inside the namespace, so a new machine gets its servers first.
        programs.fetch_missing()
        up = [TRIMTAB, "up", "--detach", "--free-ports"]
        command = [*PRIVATE_MOUNTS, "sh", "-c", MOUNT, self.home / "mongodb", *up]
        subprocess.run(command, env=self.environment, check=True)

    @property
    def ballast(self):
        return Path(f"/proc/{self.process(COLLECTOR.name)['pid']}/root{self.home}/mongodb/ballast")

    def fill(self):
        assert self.ballast.parent.stat().st_dev != self.home.stat().st_dev
        with self.ballast.open("ab", buffering=0) as filling, suppress(OSError):
            while True:
                filling.write(bytes(2**20))


def test_a_full_disk_refuses_writes_loses_none_and_needs_only_room(tmp_path):
    trial = subprocess.run(
        [*PRIVATE_MOUNTS, "sh", "-c", MOUNT, tmp_path / "trial", "true"], capture_output=True
    )
    if trial.returncode:
        pytest.skip(f"cannot mount a tmpfs in a private namespace: {trial.stderr.decode()}")
    job, acknowledged = "a/full", []

    def upload():
        """Data that does not compress, to use up what MongoDB had set aside."""
        index = len(acknowledged)
        chunk = collector.CaptureChunk("capture", "rank", index, os.urandom(2**21), last=True)
        with raw_grpc.channel(own.address(COLLECTOR.name)) as channel:
            call = channel.unary_unary("/trimtab.collector.v1.Reports/UploadCapture")
            status = call.future(bytes(chunk), 10, headers).code()
        if status == OK:
            acknowledged.append(index)
        return status

    def refuses():
        """MongoDB stops at the first write that finds no room, and may get up again for a while."""
        own.fill()
        status = upload()
        assert status in (OK, UNAVAILABLE)
        return (
            status == UNAVAILABLE
            and health(own) == {(NOT_SERVING, False, True)}
            and statuses(own, job, seconds=DEADLINE_SECONDS) == {UNAVAILABLE}
        )

    with OnASmallDisk(tmp_path / "home") as own:
        headers = [("authorization", f"Bearer {own.token()}")]
        joining = collector.JoinRequest(job, job, collector.Member("rank", 0, owner=True))
        raw_grpc.call(
            own.address(COLLECTOR.name),
            calls_for(job)[COLLECTOR.name][0],
            bytes(joining),
            own.token(),
        )
        assert upload() == OK
        with recovering_without_a_restart(own, job):
            wait_for(refuses, seconds=120)
            own.ballast.unlink()
        with raw_grpc.channel(own.address(COLLECTOR.name)) as channel:
            read = channel.unary_stream("/trimtab.collector.v1.Jobs/ReadCapture")
            chunks = read(bytes(collector.ReadCaptureRequest("capture")), 60, headers)
            stored = [raw_grpc.decode(chunk).get(3, 0) for chunk in chunks]
    assert stored[: len(acknowledged)] == acknowledged
