"""Finds the thread that holds up a rank that stands still, and says what state it is in."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trimtab_cli.launch.hangs import places
from trimtab_cli.launch.hangs.movement import Change, changes, waits_for_helpers
from trimtab_cli.launch.hangs.processes import Process
from trimtab_cli.launch.hangs.ranks import Rank
from trimtab_cli.launch.hangs.stacks import OURS
from trimtab_core import proc
from trimtab_core.frames import PYTHON
from trimtab_core.usage.gpus import read_gpus
from trimtab_protos.trimtab.collector.v1 import Frame, PeerWait, StillRank, ThreadState

_MAX_FRAMES = 60
_MAX_OTHER_THREADS = 4
_LONGEST_SLEEP_SECONDS = 10**9
_BUSY_GPU = 0.5
_FRAMEWORKS = re.compile(rb"/(torch|jaxlib|tensorflow)/")
# The kernel's waits for a lock, and for a signal.
_BLOCKED_IN = ("futex", "pause", "sigsuspend")


class _Suspect(NamedTuple):
    process: Process
    change: Change
    label: str = ""


def is_idle_by_design(rank: Rank) -> bool:
    """Whether it waits for a person, for requests or for our own profiler, however long."""
    process = rank.process
    threads = [thread for each in (process, *rank.helpers) for thread in each.threads]
    if any(each.state == "t" or places.is_in_a_debugger(each.stack) for each in threads):
        return True
    main = process.main
    if main.reads_a_terminal or places.serves(main.stack) or places.captures_a_trace(main.stack):
        return True
    # A process group listens too, for its peers.
    is_distributed = any(t.name.startswith(("pt_gloo", "pt_nccl", "pt_tcp")) for t in threads)
    if rank.has_stepped or is_distributed or places.peer_wait(process.main.stack):
        return False
    return (
        main.reads_input
        or any(each.is_listening for each in process.sockets.values())
        or any(places.serves(each.stack) for each in process.threads)
    )


def is_a_script(rank: Rank) -> bool:
    """Tells a job from a Python that is part of a shell command, as with `python -c`."""
    process = rank.process
    flags = itertools.takewhile(lambda word: word.startswith("-"), process.command[1:])
    is_spawned = "--multiprocessing-fork" in process.command
    is_one_liner = any(re.fullmatch(r"-[A-Za-z]*c", flag) for flag in flags) and not is_spawned
    if rank.has_stepped or not is_one_liner:
        return True
    return bool(_FRAMEWORKS.search(proc.read(f"/proc/{process.pid}/maps")))


def describe(rank: Rank, earlier: Mapping[int, Process]) -> Iterator[StillRank]:
    main, *others = changes(earlier[rank.process.pid], rank.process)
    wait = places.peer_wait(main.now.stack)
    # A thread that wakes now and then is likelier a heartbeat than a part of the hang.
    others.sort(key=lambda each: each.has_woken and not each.is_on_a_core)
    others.sort(key=lambda each: each.now.stack.address != (main.now.stack.joins or -1))
    others = [each for each in others if each.now.stack.own_frames]
    awaited = None if wait or main.now.state == "T" else next(_awaited(rank, others, earlier), None)
    process, change, label = awaited or _Suspect(rank.process, main)
    thread = change.now
    beside = [main, *(each for each in others if not each.has_woken)]
    own = [each.now.stack.own_frames for each in beside if each is not change]
    frames = [frame for frame in thread.stack.frames if frame.library != OURS]
    # The frames with which Python starts a thread or a process say nothing.
    frames = list(itertools.dropwhile(lambda each: each.library == PYTHON, frames)) or frames
    state = _state(process, change, wait)
    if state in (ThreadState.BLOCKED, ThreadState.RUNNING) and not (wait or label):
        # It may only be waiting for its device, which is at work.
        is_busy = any((gpu.busy or 0) > _BUSY_GPU for gpu in read_gpus({process.pid}))
        state = ThreadState.COMPUTING if is_busy and not thread.stack.holds_gil else state
    for position in rank.positions:
        yield StillRank(
            rank=position.rank,
            world_size=position.world_size,
            peer_wait=wait,
            pid=process.pid,
            state=state,
            stack=[Frame(*frame) for frame in frames[-_MAX_FRAMES:]],
            thread=label,
            holds_gil=thread.stack.holds_gil and change.before.stack.holds_gil,
            wait_channel=thread.wait_channel,
            wakes_in_seconds=min(thread.wakes_in_seconds or 0.0, _LONGEST_SLEEP_SECONDS),
            other_threads=[Frame(*each[-1]) for each in own if each][:_MAX_OTHER_THREADS],
            unseen=process.unseen,
        )


def _awaited(
    rank: Rank, threads: list[Change], earlier: Mapping[int, Process]
) -> Iterator[_Suspect]:
    """What the main thread may be waiting for, the likeliest first."""
    main = rank.process.main
    helpers = [
        _Suspect(each, changes(earlier[each.pid], each)[0], _label(each))
        for each in rank.helpers
        if each.pid in earlier and waits_for_helpers(main)
    ]
    for helper in helpers:
        stack = helper.change.now.stack
        is_wanted = places.is_a_loader_worker(stack) == places.waits_for_a_loader(main.stack)
        if is_wanted and (stack.own_frames or places.fetches_a_batch(stack)):
            yield helper
    yield from (each for each in helpers if each.process.main.state == "T")
    for change in threads:
        if places.waits_for_threads(main.stack) or change.now.stack.holds_gil:
            yield _Suspect(rank.process, change, f"thread {change.now.stack.name}".strip())


def _label(helper: Process) -> str:
    return "loader worker" if places.is_a_loader_worker(helper.main.stack) else "child process"


def _state(process: Process, change: Change, wait: PeerWait) -> ThreadState:
    thread, loop = change.now, change.loop
    idle = loop if loop is not None and loop.is_idle else None
    if thread.state == "T":
        return ThreadState.STOPPED
    if wait:
        return ThreadState.BLOCKED
    if not (thread.stack.frames and thread.state):
        return ThreadState.UNKNOWN
    if change.is_on_a_core:
        if idle and idle.is_endless:
            return ThreadState.SPINNING
        return ThreadState.COMPUTING if change.is_computing else ThreadState.RUNNING
    if thread.wakes_in_seconds is not None:
        if idle and not idle.is_bounded:
            return ThreadState.BLOCKED if idle.is_endless else ThreadState.POLLING
        return ThreadState.SLEEPING
    if change.has_woken and places.runs_an_event_loop(thread.stack):
        return ThreadState.SLEEPING  # Its tasks take turns, and one that waits has no stack.
    # A library's own threads or processes, which it waits for, may be waiting for anything.
    has_company = sum(bool(each.stack.frames) for each in process.threads) > 1
    is_handed_over = waits_for_helpers(thread) or (
        has_company and places.waits_for_threads(thread.stack)
    )
    is_blocked = any(name in thread.wait_channel for name in _BLOCKED_IN)
    return ThreadState.BLOCKED if is_blocked and not is_handed_over else ThreadState.AWAITING
