"""Compares two looks at a rank, and tells whether it has got any further.

What its main thread does always counts. Loggers, monitors and heartbeats go on in a job that
hangs, so other threads and processes count only if they do much, or if the main thread waits for
them.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from trimtab_cli.launch.hangs import places
from trimtab_cli.launch.hangs.loops import Loop, loop_at
from trimtab_cli.launch.hangs.processes import Process, Thread
from trimtab_cli.launch.hangs.ranks import Rank
from trimtab_protos.trimtab.collector.v1 import PeerWait

_BUSY_CORES = 0.05
# These are for each second.
_MANY_PAGE_FAULTS = 20
_TRICKLE_BYTES = 200
_STREAM_BYTES = 2**15
# These threads spin while they wait for a device or a peer.
_SPINNERS = re.compile(r"cuda|nccl|gloo|pt_autograd", re.IGNORECASE)
_WAITS_FOR_A_PROGRAM = re.compile(r"do_wait|pipe_read")


@dataclass(frozen=True)
class Change:
    """One thread at two looks."""

    before: Thread
    now: Thread
    seconds: float

    @property
    def is_on_a_core(self) -> bool:
        cores = (self.now.cpu_seconds - self.before.cpu_seconds) / self.seconds
        return cores >= _BUSY_CORES or self.before.state == self.now.state == "R"

    @property
    def has_woken(self) -> bool:
        return self.now.wakings != self.before.wakings

    @property
    def io_rate(self) -> float:
        return (self.now.io_bytes - self.before.io_bytes) / self.seconds

    @property
    def loop(self) -> Loop | None:
        return _loop(self.now)

    @property
    def is_in_own_code(self) -> bool:
        return any(not frame.library for frame in self.now.stack.frames[-1:])

    @property
    def is_computing(self) -> bool:
        """Whether it uses a core in native code that a loop of the user's calls."""
        is_native = not (self.before.stack.holds_gil and self.now.stack.holds_gil)
        return self.is_on_a_core and is_native and self.loop is not None and not self.loop.is_idle

    @property
    def has_advanced(self) -> bool:
        stack, loop = self.now.stack, self.loop
        if _place(self.before, self.is_on_a_core) != _place(self.now, self.is_on_a_core):
            return True
        if loop is not None and loop.is_idle:
            return False
        if self.is_on_a_core:
            faults = (self.now.page_faults - self.before.page_faults) / self.seconds
            return not stack.frames or places.builds(stack) or faults >= _MANY_PAGE_FAULTS
        # A script's global variables cannot be read, but each waking is another turn of its loop.
        return bool(loop and loop.is_bounded and self.is_in_own_code and self.has_woken)


def changes(before: Process, now: Process) -> list[Change]:
    """The main thread's comes first. A thread that is new has counted from nothing."""
    earlier = {thread.tid: thread for thread in before.threads}
    seconds = max(now.seen_at - before.seen_at, 0.01)
    return [Change(earlier.get(t.tid, Thread(t.tid)), t, seconds) for t in now.threads]


def find_mover(rank: Rank, earlier: Mapping[int, Process]) -> int | None:
    """The pid of a process by which the rank has got further, if there is one."""
    process, stack = rank.process, rank.process.main.stack
    if process.pid not in earlier:
        return process.pid
    before = earlier[process.pid]
    main, *others = changes(before, process)
    is_read = bool(before.main.stack.frames and stack.frames)
    if wait := places.peer_wait(stack):
        # The wait itself may spin, or poll a store.
        has_left = is_read and _place(before.main, False) != _place(process.main, False)
        is_sending = wait == PeerWait.COLLECTIVE and _tcp_rate(before, process) >= _TRICKLE_BYTES
        return process.pid if has_left or is_sending else None
    # With no stack to go by, any use of a core may be work.
    has_advanced = main.has_advanced if is_read else main.is_on_a_core
    if has_advanced or main.io_rate > 0 or (main.is_computing and not rank.has_stepped):
        return process.pid
    for_threads = places.waits_for_threads(stack)
    if _is_receiving(before, process) or any(_works(each, for_threads) for each in others):
        return process.pid
    return next(_working_helpers(rank, earlier), None)


def is_at_work(process: Process, earlier: Mapping[int, Process], *, is_awaited: bool) -> bool:
    """For a process that is no rank."""
    if (before := earlier.get(process.pid)) is None:
        return is_awaited
    main, *others = changes(before, process)
    return (
        _works(main, is_awaited)
        or any(_works(each, is_awaited=False) for each in others)
        or (is_awaited and (main.io_rate > 0 or _is_receiving(before, process)))
        or _tcp_rate(before, process) >= _STREAM_BYTES
    )


def waits_for_helpers(main: Thread) -> bool:
    is_in_kernel = bool(_WAITS_FOR_A_PROGRAM.search(main.wait_channel))
    return is_in_kernel or places.waits_for_processes(main.stack)


def _working_helpers(rank: Rank, earlier: Mapping[int, Process]) -> Iterator[int]:
    main = rank.process.main
    for helper in rank.helpers:
        is_awaited = waits_for_helpers(main)
        if places.waits_for_a_loader(main.stack) and helper.parent == rank.process.pid:
            is_awaited = helper.is_python
        if is_at_work(helper, earlier, is_awaited=is_awaited):
            yield helper.pid


def _works(change: Change, is_awaited: bool) -> bool:
    if change.io_rate >= (_TRICKLE_BYTES if is_awaited else _STREAM_BYTES):
        return True
    if change.is_on_a_core:
        has_advanced = change.has_advanced or change.is_computing
        return has_advanced and not _SPINNERS.search(change.now.name)
    return is_awaited and bool(change.now.stack.own_frames) and change.has_advanced


def _is_receiving(before: Process, now: Process) -> bool:
    main = now.main
    is_reading = main.wakes_in_seconds is None and "futex" not in main.wait_channel
    is_awaited = places.waits_for_threads(main.stack) and any(
        places.uses_the_network(thread.stack) for thread in now.threads
    )
    rate = _tcp_rate(before, now)
    return rate > 0 if is_reading or is_awaited else rate >= _TRICKLE_BYTES


def _tcp_rate(before: Process, now: Process) -> float:
    """Leaves out the rendezvous store, which NCCL's monitor polls for as long as the job lives."""
    store = now.environment.get("MASTER_PORT", "")
    moved = sum(
        abs(
            each.moved_bytes - (before.sockets[inode].moved_bytes if inode in before.sockets else 0)
        )
        for inode, each in now.sockets.items()
        if store not in map(str, each.ports)
    )
    return moved / max(now.seen_at - before.seen_at, 0.01)


def _loop(thread: Thread) -> Loop | None:
    own = thread.stack.own_frames
    return loop_at(own[-1].file, own[-1].line) if own else None


def _place(thread: Thread, is_on_a_core: bool) -> Hashable:
    """A library that waits may wake to poll, so its frames count only while it uses a core."""
    stack, loop = thread.stack, _loop(thread)
    own = stack.own_frames
    if loop is not None and loop.is_idle:
        return *own[:-1], own[-1]._replace(line=loop.line)
    return *(stack.frames if is_on_a_core else own), stack.variables
