"""Two collectors and two brain-services on one store and bus, called turn and turn about."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.attribution import Scheduler
from tests.support.brain import GIB, Wire, unique
from tests.support.waiting import wait_for
from trimtab import Client
from trimtab_protos.trimtab.collector import v1 as api

SERVICES = ("metrics-collector", "brain-service")


@pytest.fixture(scope="module")
def replicas(stack):
    with ExitStack() as cleanup:
        others = {name: cleanup.enter_context(stack.replica(name))[1] for name in SERVICES}
        found = []
        for addresses in ({name: stack.address(name) for name in SERVICES}, others):
            collector, brain = addresses.values()
            wire = Wire(SimpleNamespace(address=addresses.get, token=stack.token))
            client = Client(addresses={"collector": collector, "brain": brain}, token=stack.token())
            found.append(
                SimpleNamespace(
                    collector=collector,
                    wire=cleanup.enter_context(wire),
                    client=cleanup.enter_context(client),
                )
            )
        yield found


def test_a_run_that_is_spread_over_both_starts_and_ends_once_and_is_advised_alike(replicas, name):
    run_id, numbers = unique(), range(12)

    def finish(number):
        replicas[(number + 1) % 2].wire.use(members[number], GIB + number)
        replicas[number % 2].wire.leave(members[number])

    def live(replica):
        return [job.nodes for job in replica.client.use().jobs if job.name == name]

    with ThreadPoolExecutor(len(numbers)) as pool:
        members = list(
            pool.map(lambda n: replicas[n % 2].wire.join(name, run_id, host=f"n{n:02}"), numbers)
        )
        for replica in replicas:
            wait_for(lambda r=replica: live(r) == [[f"n{n:02}" for n in numbers]])
        list(pool.map(finish, numbers))
    for replica in replicas:
        (run,) = replica.client.runs(name)
        assert (run.state, run.attempt, run.usage[0].count) == ("succeeded", 1, len(numbers))
        assert run.usage[0].memory_peak_bytes == GIB + numbers[-1]
        wait_for(lambda r=replica: not live(r))
    first, second = (replica.client for replica in replicas)

    def events():
        found = first.events(since_seconds=600, follow=False, event_type="job", subject=name)
        return sorted(event["type"] for event in found if event["type"] != "job.usage")

    wait_for(lambda: "job.ended" in events())
    assert events() == ["job.ended", "job.started"]
    advice = first.advise(name)
    assert (advice.runs, advice.memory_bytes > GIB) == (1, True)
    assert second.advise(name) == advice


def test_reports_that_reach_both_brains_at_once_are_all_kept(replicas):
    run_id = unique()
    jobs = [replica.wire.job(run_id=run_id) for replica in replicas]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: jobs[n % 2].sample(step=n + 1, time=n + 1, worker=[(1, GIB)]), range(24)
            )
        )
    for job in jobs:
        samples = json.loads(job.metrics()["JobRuntime"])
        assert sorted(each["global_step"] for each in samples) == list(range(1, 25))


async def test_what_one_collector_is_told_the_other_can_undo(stack, replicas):
    node = api.Node(unique())

    def known():
        return [node.id in {each.name for each in r.client.use().nodes} for r in replicas]

    with Scheduler(stack, replicas[0].collector) as a, Scheduler(stack, replicas[1].collector) as b:
        await a.add_node(node)
        await asyncio.to_thread(wait_for, lambda: all(known()))
        await b.remove_node(node)
        await asyncio.to_thread(wait_for, lambda: not any(known()))
