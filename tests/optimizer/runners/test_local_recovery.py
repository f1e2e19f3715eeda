"""Who may start, end and take up a local command, with real shims and no service."""

import asyncio
import os
from unittest.mock import AsyncMock, Mock

import pytest

from tests.optimizer.engine.scripts import Gate
from tests.support.waiting import wait_for
from trimtab_experiments.workload import Container, Pod, Resources, Workload
from trimtab_optimizer.engine.runner import LeaseLostError
from trimtab_optimizer.runners.local.process import Launch, Recovery, started
from trimtab_optimizer.runners.local.recovery import HeldRun, RunFolders
from trimtab_optimizer.runners.local.runner import LocalRunner
from trimtab_optimizer.runners.machine.allocation import Capacity, Placement
from trimtab_optimizer.runners.machine.launches import Launcher
from trimtab_optimizer.runners.machine.lines import Lines

PLACEMENT = Placement([[0]], [["4"]], [0], 2**20)


class Holder:
    """One lease of an experiment with one trial."""

    def __init__(self, folder, epoch):
        # Longer than a socket's path may be.
        self.runs, self.epoch = RunFolders(folder / ("long" * 30)), epoch

    async def take_over(self, trials=("a/b",)):
        kept = await self.runs.keep_only("uid", trials, self.epoch)
        self.folder = self.runs.folder_of("uid", "a/b")
        return kept

    async def begin(self):
        await self.take_over()
        self.folder.write(HeldRun("a/b", 2, 0, PLACEMENT))
        return self

    def run(self, command, *, leaves=False, orphan_seconds=60):
        def is_leaving():
            return leaves or self.folder.is_taken_over

        recovery = Recovery(self.folder.socket_of("main"), orphan_seconds, is_leaving, list)
        words = [word.replace("{x}", "1") for word in command]
        cores = sorted(os.sched_getaffinity(0))
        return started(Launch("it", words, dict(os.environ), "/", cores, recovery=recovery), len)


async def left_behind(folder, **options):
    gate, holder = Gate(folder), await Holder(folder, 1).begin()
    async with holder.run(gate.command, leaves=True, **options):
        await asyncio.to_thread(gate.pids, 1)
    return gate


async def test_a_command_that_nobody_takes_up_is_killed_and_not_kept(tmp_path):
    gate = await left_behind(tmp_path, orphan_seconds=0.1)
    await asyncio.to_thread(wait_for, lambda: not gate.left_running())
    later = Holder(tmp_path, 2)
    # The shim ends a moment after its command.
    await asyncio.to_thread(wait_for, lambda: not later.runs.placements(but=()))
    assert await later.take_over() == {}


async def test_what_it_holds_is_taken_until_it_is_given_up(tmp_path):
    gate, later = await left_behind(tmp_path), Holder(tmp_path, 2)
    assert [each.gpus for each in later.runs.placements(but=())] == [[["4"]]]
    assert await later.take_over() == {"a/b": 2}
    assert await later.take_over(trials=()) == {}
    assert (gate.left_running(), later.runs.placements(but=())) == ([], [])


async def test_an_earlier_holder_that_thaws_starts_nothing(tmp_path):
    gate, earlier = Gate(tmp_path, first_held=2), await Holder(tmp_path, 1).begin()
    await Holder(tmp_path, 2).take_over()
    async with earlier.run(gate.command) as process:
        await process.ended.wait()
    with pytest.raises(LeaseLostError):
        process.failure()
    assert gate.starts() == []


async def test_an_earlier_holder_that_thaws_ends_nothing(tmp_path):
    gate, earlier, later = Gate(tmp_path), await Holder(tmp_path, 1).begin(), Holder(tmp_path, 2)
    async with earlier.run(gate.command):
        await asyncio.to_thread(gate.pids, 1)
        await later.take_over()
    await earlier.folder.remove()
    await earlier.take_over(trials=())
    async with later.run(gate.command) as process:
        gate.open()
        await process.ended.wait()
    assert (process.failure(), gate.starts()) == (None, [1])


async def test_a_record_that_was_cut_short_is_not_believed(tmp_path):
    holder = await Holder(tmp_path, 1).begin()
    async with holder.run(["echo", "y=1"]) as process:
        await process.ended.wait()
    assert await holder.take_over() == {"a/b": 2}
    record = holder.folder.socket_of("main")
    record.write_bytes(record.read_bytes()[:-1])
    assert await holder.take_over() == {}


async def service_runs(folder, epoch, workload):
    """Starts a run under a service of its own, which leaves it in place if it is cancelled."""
    capacity = Capacity(sorted(os.sched_getaffinity(0)), 2**30, ["4"])
    runner = LocalRunner(capacity, Launcher({}, []), folder, {}, 60)
    await runner.keep_only(workload.experiment_uid, [workload.trial], epoch)
    observer = Mock(running=AsyncMock(), is_leaving=lambda: run.cancelling() > 0)
    run = asyncio.create_task(runner.run(workload, observer))
    return run, observer


async def test_a_run_that_was_between_two_commands_waits_for_its_gpu_again(tmp_path):
    def container(gate):
        command = [word.replace("{x}", "1") for word in gate.command]
        return Container("c", command, resources=Resources(gpus=1))

    for name in ("init", "main", "other"):
        (tmp_path / name).mkdir()
    init, main, other = (Gate(tmp_path / name) for name in ("init", "main", "other"))
    workload = Workload("a/b", "uid", Pod([container(main)], [container(init)]))
    first, _ = await service_runs(tmp_path, 1, workload)
    await asyncio.to_thread(init.pids, 1)
    first.cancel()
    init.open()
    main.open()
    beside, _ = await service_runs(tmp_path, 1, Workload("a/c", "other", Pod([container(other)])))
    await asyncio.to_thread(other.pids, 1)
    second, observer = await service_runs(tmp_path, 2, workload)
    await asyncio.to_thread(wait_for, lambda: observer.note.called)
    assert not observer.placed.called
    other.open()
    await asyncio.gather(beside, second)
    assert (init.starts(), main.starts()) == ([1], [1])


def test_the_lines_that_a_gap_cuts_give_no_figure():
    heard = []
    lines = Lines(heard.append)
    lines.add(b"a=1\ny=12")
    lines.skip()
    lines.add(b"cur")
    lines.add(b"acy=5\nb=2\n")
    assert heard == [b"a=1\n", b"b=2\n"]
