"""One team's flood is held back and refused, and nobody else's calls are."""

import asyncio
import time
import uuid
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, aclosing, closing

import pytest
from grpclib import GRPCError

from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.waiting import eventually
from trimtab import AsyncClient
from trimtab.errors import OverloadedError
from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector.v1 import ReportsStub
from trimtab_protos.trimtab.optimizer.v1 import SpeedupsStub, StartSpeedupRequest
from trimtab_runtime import fairness
from trimtab_runtime.fairness import Fairness, Room


def fill(room, team, held):
    count = 0
    with pytest.raises(OverloadedError):  # noqa: PT012
        while True:
            held.enter_context(room.holding(team))
            count += 1
    return count


def test_each_team_that_floods_a_room_leaves_some_for_the_next():
    room = Room(4096, "full")
    with ExitStack() as held:
        assert [fill(room, team, held) for team in ("a", "b", "c", None)] == [3584, 448, 56, 8]
    with ExitStack() as held:
        assert fill(room, None, held) == 4096


async def outcomes(limits, team, count, work):
    async def call():
        try:
            async with limits.turn(team):
                await work()
        except OverloadedError:
            return "refused"
        return "served"

    return Counter(await asyncio.gather(*(call() for _ in range(count))))


async def costly():
    await asyncio.sleep(0)
    # The loop is blocked on purpose, as it is by a handler that computes.
    time.sleep(0.02)  # noqa: ASYNC251


async def test_a_flood_is_refused_while_a_quiet_team_is_served():
    limits = Fairness()
    await outcomes(limits, "quiet", 1, costly)
    flood = asyncio.create_task(outcomes(limits, "loud", 200, costly))
    while not flood.done():
        assert await outcomes(limits, "quiet", 2, costly) == {"served": 2}
    assert flood.result()["refused"]


@pytest.mark.parametrize(("other", "team"), [("big", "big"), (None, "big"), ("quiet", None)])
async def test_an_admin_or_a_team_that_is_alone_is_served_all_at_once(other, team):
    limits, together = Fairness(), asyncio.Barrier(5000)
    await outcomes(limits, other, 1, costly)
    assert await outcomes(limits, team, 5000, together.wait) == {"served": 5000}


async def test_calls_that_wait_for_each_other_are_all_let_in_beside_another_team(monkeypatch):
    # However busy the machine is, none may give up.
    monkeypatch.setattr(fairness, "_WAIT_SECONDS", 600)
    limits, together = Fairness(), asyncio.Barrier(300)
    await outcomes(limits, "quiet", 1, costly)
    assert await outcomes(limits, "big", 300, together.wait) == {"served": 300}


async def test_a_caller_that_leaves_while_it_waits_holds_no_place():
    limits = Fairness()
    await outcomes(limits, "quiet", 1, costly)
    stuck = asyncio.create_task(outcomes(limits, "loud", 100, asyncio.Event().wait))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    stuck.cancel()
    await asyncio.wait([stuck])
    assert await outcomes(limits, "loud", 4, asyncio.Barrier(4).wait) == {"served": 4}


async def test_a_job_of_many_ranks_loses_nothing_beside_another_team(stack):
    big, quiet = uuid.uuid4().hex, uuid.uuid4().hex
    address = split_address(stack.address(COLLECTOR.name), "address")
    async with stack.client(client_type=AsyncClient) as admin, AsyncExitStack() as links:
        stubs = {}
        for team in (big, quiet):
            token = (await admin.create_token(team, "trainer", [team])).token
            link = links.enter_context(closing(Link(COLLECTOR, token.strip, address=address)))
            stubs[team] = links.enter_context(link.call(ReportsStub, timeout=120))
        await (await MadeUpRank(stubs[quiet], f"{quiet}/job").join()).leave()
        ranks = await ranks_of(stubs[big], f"{big}/job", 256)
        await asyncio.gather(*(rank.report([0.1] * 5) for rank in ranks))
        await asyncio.gather(*(rank.leave() for rank in ranks))
        run = (await admin.job(f"{big}/job")).run
    assert (run.state, run.progress.ranks, run.progress.steps) == ("succeeded", 256, 5)


async def test_a_team_may_follow_events_only_so_often(stack):
    team = uuid.uuid4().hex
    stack.cli("run", "--name", job := f"{team}/job", "--", "true")
    async with stack.client(client_type=AsyncClient) as admin:
        token = (await admin.create_token(team, "viewer", [team])).token

    async def follow(held):
        viewer = await held.enter_async_context(stack.client(client_type=AsyncClient, token=token))
        events = viewer.events(since_seconds=3600, event_type="job.started", subject=job)
        return await anext(await held.enter_async_context(aclosing(events)))

    async with AsyncExitStack() as held:
        for _ in range(100):
            await follow(held)
        with pytest.raises(OverloadedError, match="already follows"):
            await follow(held)
    async with AsyncExitStack() as held:
        await eventually(lambda: follow(held), ignoring=OverloadedError)


async def test_a_team_may_have_only_so_many_experiments_under_way(stack):
    team = uuid.uuid4().hex
    async with stack.client(client_type=AsyncClient) as admin:
        member = {
            "authorization": f"Bearer {(await admin.create_token(team, 'member', [team])).token}"
        }
        with linked(stack, SpeedupsStub, OPTIMIZER) as stub:
            started = []

            async def start(number, **options):
                request = StartSpeedupRequest(job=f"{team}/{number}", command=["python", "a.py"])
                started.append(await stub.start_speedup(request, **options))

            try:
                await asyncio.gather(*(start(number, metadata=member) for number in range(100)))
                with pytest.raises(GRPCError, match=r"overloaded: .* 100 experiments"):
                    await start(100, metadata=member, timeout=2)
                await start(100)
            finally:
                await asyncio.gather(*(admin.delete_experiment(each.name) for each in started))
