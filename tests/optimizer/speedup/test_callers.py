"""Speedups in the real optimizer, with a caller that makes its runs up."""

import asyncio
import signal
from contextlib import closing

import pytest

from tests.optimizer.speedup.simulation import perform
from tests.support.waiting import eventually
from trimtab_cli.attending import attend
from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_core.rpc.discovery import OPTIMIZER, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.optimizer import v1 as api


@pytest.fixture
async def link(stack):
    address = split_address(stack.address(OPTIMIZER.name), "address")
    with closing(Link(OPTIMIZER, stack.token, address=address)) as connected:
        yield connected


async def start(link, job):
    with link.call(api.SpeedupsStub) as speedups:
        return (await speedups.start_speedup(api.StartSpeedupRequest(job, ["train"]))).name


async def call(link, *fields):
    with link.call(api.CallersStub) as callers:
        return await callers.attend(api.AttendRequest(*fields))


async def test_a_run_goes_on_through_a_restart_and_is_not_repeated(stack, client, link, name):
    experiment, numbers = await start(link, name), []

    def restart():
        with stack.without(OPTIMIZER.name, by=signal.SIGTERM):
            pass

    async def with_a_restart(order):
        numbers.append(order.trial)
        if order.trial == 2:
            await asyncio.to_thread(restart)
        return await perform(order)

    await attend(link, experiment, with_a_restart)
    ended = client.experiment(experiment)
    assert numbers == [trial.number for trial in ended.trials]
    assert ended.speedup.result.speedup == pytest.approx(3)
    assert ended.best.values == {"settings": "debug_modes=off"}
    assert b"".join(client.trial_log(ended.trials[1].name)) == b"hello\n"


async def test_a_lesson_stays_within_its_namespace(client, link, name):
    team = name.partition("/")[2]
    await attend(link, taught := await start(link, f"{team}/first"), perform)
    lessons = {}
    for job in (f"{team}/second", f"{team}x/second"):
        stopped = client.stop_experiment(await start(link, job))
        lessons[job] = [each.experiment for each in stopped.speedup.lessons]
    assert list(lessons.values()) == [[taught], []]


async def test_stopping_the_experiment_ends_the_run_for_good(client, link, name):
    experiment, was_cancelled = await start(link, name), asyncio.Event()

    async def until_stopped(order):
        try:
            await asyncio.to_thread(client.stop_experiment, experiment)
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    await attend(link, experiment, until_stopped)
    assert was_cancelled.is_set()
    with pytest.raises(WrongStateError, match="run `trimtab speedup` again"):
        client.resume_experiment(experiment)


async def test_an_order_has_one_caller_and_takes_only_a_sound_outcome(client, link, name):
    experiment = await start(link, name)

    async def claimed():
        return (await call(link, experiment, "first")).order

    order = await eventually(claimed)
    assert await claimed() == order
    assert (await call(link, experiment, "second", order.id, await perform(order))).order is None
    with pytest.raises(InvalidInputError, match="finite"):
        await call(link, experiment, "first", order.id, api.RunOutcome(seconds=float("nan")))
    assert await claimed() == order
    await call(link, experiment, "first", order.id, api.RunOutcome(metrics={"throughput": 0}))
    assert client.wait_for_experiment(experiment).reason == "BaselineFailed"
