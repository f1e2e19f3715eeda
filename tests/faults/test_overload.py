"""Past its limits a service sheds calls, and our own clients try again and lose nothing."""

import asyncio
import resource
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import grpc
import pytest

import trimtab
import trimtab_protos as clusterd
from tests.faults.workloads.runs import batches_of
from tests.support import raw_grpc
from tests.support.attribution import fetch, samples
from tests.support.ranks import TRAINER, finish
from tests.support.reports import MadeUpRank, linked
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import eventually, wait_for
from trimtab.errors import LimitExceededError, NotFoundError, OverloadedError
from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.members import Members
from trimtab_core.rpc import reporter
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.consumer import Consumer
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.events import Event
from trimtab_runtime.store import Store
from trimtab_runtime.store.group_commit import GroupCommit

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
GET_TIME = "/trimtab.collector.v1.Reports/GetTime"
SUBSCRIBE = "/TrainingDataTrace/SubscribeDataTraceSwitch"
MAX_CALLS = 4


def shed_by(stack, http_address):
    """How many calls of each method a service has shed."""
    found = samples(fetch(stack, "/metrics", address=http_address))
    shed = (each for each in found if each.name == "trimtab_rpc_shed_total")
    return Counter({each.labels["method"].split("/")[-1]: each.value for each in shed})


class SmallCollector:
    def __init__(self, stack, address, http_address):
        self.stack, self.address, self._http_address = stack, address, http_address

    def status(self):
        try:
            raw_grpc.call(self.address, GET_TIME, {}, self.stack.token())
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    def shed(self, method):
        return shed_by(self.stack, self._http_address)[method]

    def wait_until_it_sheds(self, method):
        before = self.shed(method)
        wait_for(lambda: self.shed(method) > before + 2)

    @contextmanager
    def full(self):
        """Every place is taken by a call whose request is slow to come."""
        headers = [("authorization", f"Bearer {self.stack.token()}")]
        over = threading.Event()

        def request():
            over.wait()
            yield b""

        with raw_grpc.channel(self.address) as channel:
            held = []

            def take_every_place():
                held[:] = [call for call in held if not call.done()]
                held.append(channel.stream_unary(GET_TIME).future(request(), metadata=headers))
                return len(held) > MAX_CALLS and self.status() == EXHAUSTED

            try:
                wait_for(take_every_place)
                yield
            finally:
                over.set()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Not the shared one, since an overload excuses every member's silence for a while."""
    with Stack(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.fixture(scope="module")
def small(stack):
    with stack.replica(COLLECTOR.name, "--max-calls", MAX_CALLS) as (process, address):
        http_port = process.args[process.args.index("--http-port") + 1]
        yield SmallCollector(stack, address, f"127.0.0.1:{http_port}")


def test_a_full_service_sheds_calls_and_still_answers_for_its_health(stack, small):
    with small.full():
        status, message = raw_grpc.refusal(small.address, GET_TIME, {}, stack.token())
        assert raw_grpc.call(small.address, "/grpc.health.v1.Health/Check", {})[1] == 1
    assert status == EXHAUSTED
    assert "TRIMTAB_MAX_CALLS" in message
    wait_for(lambda: small.status() == grpc.StatusCode.OK)


def test_the_sdk_and_the_launcher_lose_nothing_that_is_shed(stack, client, small, name):
    command = (TRIMTAB, "run", "--name", name, "--", *TRAINER)
    with stack.spawn(*command, env={COLLECTOR.address_variable: small.address}) as launcher:
        wait_for(lambda: client.job(name).run.progress.steps, ignoring=NotFoundError)
        with small.full():
            small.wait_until_it_sheds("Report")
        said = finish(launcher)
    run = client.job(name).run
    batches = [each.batch for each in asyncio.run(batches_of(stack, run.id))]
    steps = sorted(step for batch in batches if batch.steps for step in batch.steps.number)
    assert (run.state, said["dropped"]) == ("succeeded", 0)
    assert steps == list(range(1, said["steps"] + 1))


async def test_a_report_that_is_shed_is_kept_and_one_that_is_too_large_is_not(
    stack, small, name, monkeypatch
):
    monkeypatch.setenv(COLLECTOR.address_variable, small.address)
    monkeypatch.setenv("TRIMTAB_TOKEN", stack.token("trainer"))
    monkeypatch.setattr(reporter, "_CALL_SECONDS", 3)
    waiting = [[], [1, 2], [], range(2**20), [3]]

    def fill(report):
        rows, steps = waiting.pop(0), report.batch.steps
        for column in (steps.number, steps.start_ns, steps.duration_ns):
            column.extend(rows)

    joining = api.JoinRequest(name, name, api.Member(name, 0, owner=True))
    rank = reporter.Reporter(joining, fill, time.perf_counter_ns())
    with closing(rank.link):
        await rank.flush()
        with small.full(), pytest.raises(OverloadedError):
            await rank.flush()
        await rank.flush()
        with pytest.raises(LimitExceededError):
            await rank.flush()
        await rank.flush()
    assert [each.batch.steps.number for each in await batches_of(stack, name)] == [[1, 2], [3]]
    assert rank.refused_rows == 2**20


async def test_a_routine_report_that_is_shed_is_sent_once_and_then_backs_off(
    stack, small, name, monkeypatch
):
    monkeypatch.setenv(COLLECTOR.address_variable, small.address)
    monkeypatch.setenv("TRIMTAB_TOKEN", stack.token("trainer"))
    joining = api.JoinRequest(name, name, api.Member(name, 0, owner=True))
    rank = reporter.Reporter(joining, lambda report: False, time.perf_counter_ns())
    with closing(rank.link):
        await rank.report()
        before, began = small.shed("Report"), time.monotonic()
        with small.full(), pytest.raises(OverloadedError):
            await rank.report()
        assert small.shed("Report") == before + 1
        await rank.back_off()
        assert time.monotonic() - began > 3.7
        await rank.report()


async def test_no_replica_takes_a_member_for_silent_or_lost_after_an_overload(stack, name):
    def replica():
        return Members(Store(stack.mongo_url, "overload", prefix=name, service_name="test"))

    async def lost_by(members, seconds_from_now):
        return await members.mark_all_lost(datetime.now(UTC) + timedelta(seconds=seconds_from_now))

    overloaded, other = Load(replica(), 250, 30), Load(judge := replica(), 250, 30)
    for each in ("refused", "dead"):
        await judge.add(api.Member(each, 0), job=f"a/{each}", run_id=each, attempt=1)
    overloaded.note_refusal("refused", lambda job: True)
    # Another team's refused report may name any member.
    overloaded.note_refusal("dead", lambda job: False)
    await overloaded.count_members()
    await other.count_members()
    assert (other.can_hear, await lost_by(judge, 1)) == (True, {"dead"})

    await judge.revive("dead")
    overloaded.note_overload()
    await overloaded.count_members()
    await other.count_members()
    assert (other.can_hear, await lost_by(judge, 1)) == (False, set())
    assert await lost_by(judge, 60) == {"refused", "dead"}


def test_a_call_that_is_shed_further_on_is_tried_until_it_is_answered(stack, small, name):
    asking_the_small_one = {COLLECTOR.address_variable: small.address}
    with (
        stack.replica(SWITCH.name, env=asking_the_small_one) as (_, address),
        trimtab.Client(addresses={"switch": address}, token=stack.token()) as client,
        ThreadPoolExecutor() as pool,
    ):
        with small.full():
            answer = pool.submit(client.trace_status, name)
            small.wait_until_it_sheds("FindJob")
        with pytest.raises(NotFoundError):
            answer.result()


def test_subscribers_past_the_limit_are_shed_until_one_leaves(stack, client, job):
    request = raw_grpc.encode({1: client.job(job).id})
    with (
        stack.replica(SWITCH.name, "--max-streams", 2) as (_, address),
        raw_grpc.channel(address) as channel,
    ):
        subscribe = channel.unary_stream(SUBSCRIBE)
        streams = [subscribe(request), subscribe(request)]
        assert all(map(next, streams))
        assert subscribe(request, timeout=30).code() == EXHAUSTED
        streams[0].cancel()
        wait_for(lambda: next(subscribe(request)), ignoring=grpc.RpcError)


async def test_the_usual_limits_hold_1024_ranks_and_1000_subscribers(stack, client, name):
    """Even for a service that is started with the usual limit of 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as cleanup:
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        _, address = cleanup.enter_context(stack.replica(SWITCH.name))
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**14), hard))
        cleanup.callback(client.delete_job, name)

        def connect(stub_type, service, address=None):
            return cleanup.enter_context(linked(stack, stub_type, service, address))

        run_id = str(uuid.uuid4())
        ranks = [
            MadeUpRank(connect(api.ReportsStub, COLLECTOR), name, run_id, n) for n in range(1024)
        ]
        await asyncio.gather(*(rank.join() for rank in ranks))
        await asyncio.gather(*(rank.report([0.1]) for rank in ranks))
        subscribed, changed = asyncio.Semaphore(0), asyncio.Semaphore(0)

        async def subscribe():
            stub = connect(clusterd.TrainingDataTraceStub, SWITCH, address)
            async for reply in stub.subscribe_data_trace_switch(
                clusterd.ProfilingClientInfo(run_id)
            ):
                (changed if reply.profiling_switch.step == "on" else subscribed).release()

        async with asyncio.timeout(120), asyncio.TaskGroup() as group:
            subscribers = [group.create_task(subscribe()) for _ in range(1024)]
            for _ in subscribers:
                await subscribed.acquire()
            client.trace_on(name, wait_seconds=0)
            for _ in subscribers:
                await changed.acquire()
            for subscriber in subscribers:
                subscriber.cancel()
        assert not shed_by(stack, stack.address(COLLECTOR.name, "http"))


async def test_a_consumer_takes_few_events_at_once_and_repeats_those_that_are_shed(stack, name):
    tries, handled, busy, peak, go_on = Counter(), set(), set(), 0, asyncio.Event()

    async def handle(event):
        nonlocal peak
        busy.add(event.id)
        peak = max(peak, len(busy))
        await go_on.wait()
        busy.remove(event.id)
        tries[event.id] += 1
        # More often than any other error is tried.
        if event.id == events[0].id and tries[event.id] <= 5:
            raise OverloadedError("shed")
        handled.add(event.id)

    async def is_holding_back():
        return len(busy) >= 16

    async def has_handled_all():
        return len(handled) == len(events)

    events = [Event.new("overload.tried", name, api.GetTimeRequest()) for _ in range(50)]
    store = Store(stack.mongo_url, "overload", prefix="test", service_name="test")
    bus, handlers = Bus(stack.nats_url, "test", timedelta(days=1)), {"overload.tried": handle}
    await bus.connect()
    for event in events:
        await bus.publish(event.nats_subject, event.to_json("test"), {})
    consumer = Consumer(
        bus,
        DeadLetters(store),
        durable="test",
        subjects="trimtab.overload.*.*.*",
        handlers=handlers,
    )
    consuming = asyncio.create_task(consumer.run())
    try:
        await eventually(is_holding_back)
        go_on.set()
        await eventually(has_handled_all)
    finally:
        consuming.cancel()
        await asyncio.wait([consuming])
        await bus.close()
        store.close()
    assert peak == 16


async def test_a_commit_queue_that_is_full_sheds_and_forgets_callers_who_have_left():
    committed, go_on = [], asyncio.Event()

    async def commit(writes):
        await go_on.wait()
        committed.extend(writes)
        return writes

    commits = GroupCommit(commit)
    calls = [asyncio.create_task(commits.submit(write)) for write in range(20_001)]
    with pytest.raises(OverloadedError):
        await calls[-1]
    for call in calls[1000:-2]:
        call.cancel()
    go_on.set()
    assert await calls[-2] == 19_999
    assert committed == [*range(1000), 19_999]
