"""What a launcher sees of real processes from outside."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.stack import Shell
from tests.support.waiting import wait_for
from trimtab_cli.launch.hangs import processes
from trimtab_cli.launch.hangs.loops import loop_at
from trimtab_cli.launch.hangs.node import Node
from trimtab_cli.launch.hangs.ranks import Position
from trimtab_cli.launch.hangs.stacks import UnreadableError
from trimtab_core import proc
from trimtab_protos.trimtab.collector.v1 import ThreadState

STUCK = Path(__file__).with_name("stuck.py")


@contextmanager
def started(*arguments, program=(sys.executable, STUCK), **variables):
    """The shell stands for the launcher, whose descendants are the job."""
    with Shell(**variables).spawn("sh", "-c", '"$@"; exit', "sh", *program, *arguments) as shell:
        assert shell.stdout.readline() == "ready\n"
        yield shell.pid


@contextmanager
def watching(*arguments, **options):
    with started(*arguments, **options) as launcher:
        yield Node(launcher)


@contextmanager
def watching_after_a_step(case):
    """Also yields what the launcher would know from the job's probe."""
    with started(case) as launcher:
        (pid,) = proc.descendants(launcher)
        yield Node(launcher), {pid: Position(0, 1, has_stepped=True)}


def until(node, holds):
    def look():
        standstill = node.look({})
        return standstill if standstill is not None and holds(standstill.ranks) else None

    return wait_for(lambda: [found] if (found := look()) is not None else None, pause=0.2)[0]


def function(rank):
    return next((frame.function for frame in reversed(rank.stack) if not frame.library), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "state", "where", "thread"),
    [
        ("sleep", ThreadState.SLEEPING, "sleep", ""),
        ("hold_the_gil", ThreadState.BLOCKED, "hold_the_gil", ""),
        ("match", ThreadState.RUNNING, "match", ""),
        ("spin", ThreadState.SPINNING, "spin", ""),
        ("poll", ThreadState.POLLING, "poll", ""),
        ("run_tasks", ThreadState.SLEEPING, "run_tasks", ""),
        ("stop", ThreadState.STOPPED, "stop", ""),
        ("join_beside_a_heartbeat", ThreadState.BLOCKED, "take", "thread saver"),
        ("leave_a_thread", ThreadState.SLEEPING, "sleep", "thread uploader"),
        ("wait_for_a_child", ThreadState.SLEEPING, "sleep", "child process"),
    ],
)
def test_the_thread_at_fault_is_found_with_its_state(case, state, where, thread):
    def is_as_expected(ranks):
        return [(r.state, function(r), r.thread) for r in ranks] == [(state, where, thread)]

    with watching(case, RANK="5", WORLD_SIZE="8") as node:
        (rank,) = until(node, is_as_expected).ranks
    assert (rank.rank, rank.world_size) == (5, 8)
    assert rank.holds_gil or case not in ("hold_the_gil", "match")
    assert (rank.wakes_in_seconds > 10**5) == (where == "sleep")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["retry", "iterate", "poll_aloud"])
def test_a_loop_that_turns_on_the_spot_stays_on_its_line_but_does_not_stand_still(case):
    def is_only_on_its_line():
        standstill = node.look(stepped)
        return standstill and standstill.line_seconds and not standstill.seconds

    with watching_after_a_step(case) as (node, stepped):
        wait_for(is_only_on_its_line, pause=0.2)


@pytest.mark.slow
def test_a_loop_that_takes_new_items_gets_further():
    with watching_after_a_step("score_items") as (node, stepped):
        wait_for(lambda: node.look(stepped) is None and node.is_at_work, pause=0.2)


@pytest.mark.slow
def test_a_loop_with_an_end_is_a_slow_start_before_the_first_step_only():
    with watching_after_a_step("prepare") as (node, stepped):
        wait_for(lambda: node.look(stepped), pause=0.2)
        wait_for(lambda: node.look({}) is None and node.is_at_work, pause=0.2)


@pytest.mark.slow
def test_ranks_that_a_script_starts_are_told_by_their_arguments():
    with watching("start_ranks") as node:
        until(node, lambda ranks: {r.rank: function(r) for r in ranks} == {0: "poll", 1: "sleep"})


@pytest.mark.slow
@pytest.mark.parametrize("case", ["receive", "receive_in_a_thread"])
def test_a_few_bytes_from_the_network_are_progress(case):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        watching(case, server.getsockname()[1]) as node,
        server.accept()[0] as client,
    ):
        until(node, lambda ranks: ranks[0].state == ThreadState.AWAITING)
        client.sendall(b"a line\n")
        assert client.recv(1) == b"."
        assert node.look({}) is None


@pytest.mark.slow
@pytest.mark.parametrize("case", ["serve", "ask"])
def test_a_wait_for_requests_or_for_a_person_is_no_standstill(case):
    def stays_excused():
        return all(node.look({}) is None and node.is_at_work for _ in range(6))

    with watching(case) as node:
        assert wait_for(stays_excused)


@pytest.mark.slow
def test_a_job_that_has_made_steps_may_wait_for_a_terminal_but_not_for_a_pipe():
    def is_still(stdin):
        with Shell().spawn("sh", "-c", f"{sys.executable} {STUCK} ask; exit", stdin=stdin) as shell:
            assert shell.stdout.readline() == "ready\n"
            (pid,) = proc.descendants(shell.pid)
            wait_for(lambda: processes.read_process(pid, {}).main.reads_input)
            node = Node(shell.pid)
            return any(node.look({pid: Position(0, 1, has_stepped=True)}) for _ in range(4))

    ours, terminal = os.openpty()
    try:
        assert (is_still(terminal), is_still(subprocess.PIPE)) == (False, True)
    finally:
        os.close(ours)
        os.close(terminal)


@pytest.mark.parametrize(
    "program",
    [
        ("sh", "-c", "echo ready; sleep 1000"),
        (sys.executable, "-uc", "import time; print('ready'); time.sleep(1000)"),
    ],
)
def test_a_command_that_runs_no_script_has_no_rank(program):
    with watching(program=program) as node:
        until(node, lambda ranks: True)
        assert until(node, lambda ranks: True).ranks == []


def test_a_process_that_may_not_be_read_is_still_timed_and_says_so(monkeypatch):
    def refuse(pid):
        raise UnreadableError("it is forbidden")

    monkeypatch.setattr(processes, "read_stacks", refuse)
    with watching("sleep") as node:
        (rank,) = until(node, bool).ranks
    assert (rank.state, rank.stack, rank.unseen) == (ThreadState.UNKNOWN, [], "it is forbidden")


@pytest.mark.parametrize(
    ("source", "idle", "bounded", "endless"),
    [
        ("while True:\n  pass", True, False, True),
        ("while True:\n  if ready(): break\n  time.sleep(1)", True, False, False),
        ("while not ready():\n  log.info('waiting')\n  sleep(1)", True, False, False),
        ("while True:\n  print(stats)\n  sleep(1)", False, False, True),
        ("while n != 1:\n  n = n * 3 % 7", True, False, False),
        ("while time.time() < end:\n  n = n * 3 % 7", False, True, False),
        ("for _ in range(9):\n  sleep(1)", True, True, False),
        ("for _ in loader:\n  pass", False, True, False),
        ("while True:\n  train()", False, False, True),
    ],
)
def test_a_loop_that_only_waits_is_told_from_one_that_works(
    tmp_path, source, idle, bounded, endless
):
    (tmp_path / "job.py").write_text(source)
    loop = loop_at(str(tmp_path / "job.py"), 2)
    assert (loop.is_idle, loop.is_bounded, loop.is_endless) == (idle, bounded, endless)


@pytest.mark.parametrize(
    ("source", "takes_items"),
    [
        ("for _ in range(9):\n  solve()", False),
        ("for n in range(9):\n  solve(n)", True),
        ("for row in rows:\n  solve()", True),
        ("pass\n[solve(row) for row in rows]", True),
        ("while error > 0:\n  error = solve()", False),
    ],
)
def test_a_loop_over_items_is_told_from_one_that_repeats(tmp_path, source, takes_items):
    (tmp_path / "job.py").write_text(source)
    assert loop_at(str(tmp_path / "job.py"), 2).takes_items == takes_items


def test_a_function_is_not_in_the_loop_that_defines_it(tmp_path):
    (tmp_path / "job.py").write_text("while True:\n  def work():\n    pass")
    assert loop_at(str(tmp_path / "job.py"), 3) is None
