import asyncio
from contextlib import AsyncExitStack

import pytest

from trimtab.errors import InvalidInputError
from trimtab_experiments.workload import Resources
from trimtab_optimizer.runners.machine.allocation import Capacity, Machine, Placement, Request

GIB = 2**30


@pytest.fixture
def machine():
    return Machine(Capacity(range(8), 16 * GIB, ["0", "1"]))


async def place(machine, *requests):
    async with AsyncExitStack() as held:
        return [await held.enter_async_context(machine.place(request)) for request in requests]


async def test_trials_that_ask_for_nothing_divide_the_cores(machine):
    first, second = await place(machine, *[Request([Resources()], parallel=2)] * 2)
    assert (first.cores, second.cores) == ([[0, 1, 2, 3]], [[4, 5, 6, 7]])
    note = "to run 2 at once, trials were given 4 of the machine's 8 cores each"
    assert first.notes == second.notes == [note]


async def test_more_trials_than_cores_share_them_and_say_so(machine):
    placed = await place(machine, *[Request([Resources()], parallel=9)] * 9)
    assert ["shared cores" in "".join(each.notes) for each in placed] == [1, *[0] * 7, 1]


async def test_a_service_and_its_client_get_their_own_cores_and_gpus(machine):
    request = Request([Resources(cores=3, gpus=1), Resources()], parallel=2)
    first, second = await place(machine, request, request)
    assert (first.cores, second.cores) == ([[0, 1, 2], [3]], [[4, 5, 6], [7]])
    assert (first.gpus, second.gpus) == ([["0"], []], [["1"], []])


@pytest.mark.parametrize(
    "large", [Resources(cores=5), Resources(memory_bytes=9 * GIB), Resources(gpus=2)]
)
async def test_a_request_waits_for_room_and_is_not_overtaken(machine, large):
    async with machine.place(Request([large])):
        waiting = asyncio.create_task(place(machine, Request([large])))
        small = asyncio.create_task(place(machine, Request([Resources(cores=1)])))
        for _ in range(10):
            await asyncio.sleep(0)
        assert not waiting.done()
        assert not small.done()
    await asyncio.gather(waiting, small)


async def test_a_request_beyond_the_machine_needs_oversubscribe_which_is_recorded(machine):
    containers = [Resources(cores=30, memory_bytes=GIB, gpus=3), Resources(cores=0.5)]
    with pytest.raises(InvalidInputError, match=r"30.5 cores .* 3 GPUs .*--oversubscribe"):
        machine.check(Request(containers))
    (placed,) = await place(machine, Request(containers, oversubscribe=True))
    assert (len(placed.cores[0]), placed.gpus[0]) == (8, ["0", "1"])
    assert sum(note.startswith("oversubscribed") for note in placed.notes) == 2
    assert any("fraction of a core is not enforced" in note for note in placed.notes)


async def test_a_trial_waits_for_a_gpu_that_another_service_left_in_use():
    others = [Placement([[0]], [["a"]], [], 0)]
    machine = Machine(Capacity([0], 2**30, ["a"]), lambda: list(others))
    placing = asyncio.create_task(machine.place(Request([Resources(gpus=1)])).__aenter__())
    await asyncio.sleep(0)
    assert not placing.done()
    others.clear()
    assert (await placing).gpus == [["a"]]
