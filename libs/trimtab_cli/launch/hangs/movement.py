"""Compares two looks at a rank, and tells whether it has got any further.

What its main thread does always counts. Loggers, monitors and heartbeats go on in a job that
hangs, so other threads and processes count only if they do much, or if the main thread waits for
them.

With `by_line`, only leaving the line counts in a loop that takes no new items, whatever its
variables do, and a loop that polls may read or log a little. That is enough to report a rank, and
never enough to kill it.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trimtab_cli.launch.hangs import places
from trimtab_cli.launch.hangs.loops import Loop, loop_at
from trimtab_cli.launch.hangs.processes import Process, Thread
from trimtab_cli.launch.hangs.ranks import Rank
from trimtab_core.frames import Frame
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
    by_line: bool = False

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
    def works_on_items(self) -> bool:
        """Whether it computes in a loop that may well be turning, though no look can show it."""
        loop = self.loop
        return self.is_computing and not (self.by_line and loop and not loop.is_bounded)

    @property
    def is_polling(self) -> bool:
        """Whether it sleeps in a loop that only waits for a condition, and moves few bytes."""
        loop = self.loop
        has_slept = any(each.wakes_in_seconds is not None for each in (self.before, self.now))
        is_waiting = loop is not None and loop.is_idle and not loop.is_bounded
        return is_waiting and has_slept and self.io_rate < _STREAM_BYTES

    @property
    def has_advanced(self) -> bool:
        stack, loop = self.now.stack, self.loop
        if self.is_on_a_core and (not stack.frames or places.builds(stack)):
            return True
        if self.by_line and (line := _repeated_line(self.now)):
            return line != _repeated_line(self.before)
        if _place(self.before, self.is_on_a_core) != _place(self.now, self.is_on_a_core):
            return True
        if loop is not None and loop.is_idle:
            return False
        if not self.is_on_a_core:
            # A script's global variables cannot be read, but each waking is another turn.
            return bool(loop and loop.is_bounded and self.is_in_own_code and self.has_woken)
        is_consuming = bool(loop and loop.is_tight and loop.takes_items)
        is_unreadable = is_consuming and stack.own_frames[-1].function == "<module>"
        if is_unreadable and self.is_computing and not self.by_line:
            return True
        faults = (self.now.page_faults - self.before.page_faults) / self.seconds
        return faults >= _MANY_PAGE_FAULTS and (is_consuming or not self.by_line)


def changes(before: Process, now: Process, by_line: bool = False) -> list[Change]:
    """The main thread's comes first. A thread that is new has counted from nothing."""
    earlier = {thread.tid: thread for thread in before.threads}
    seconds = max(now.seen_at - before.seen_at, 0.01)
    return [Change(earlier.get(t.tid, Thread(t.tid)), t, seconds, by_line) for t in now.threads]


def find_mover(rank: Rank, earlier: Mapping[int, Process], by_line: bool) -> int | None:
    """The pid of a process by which the rank has got further, if there is one."""
    process, stack = rank.process, rank.process.main.stack
    if process.pid not in earlier:
        return process.pid
    before = earlier[process.pid]
    _, loop = _innermost_loop(process.main)
    if loop and loop.is_bounded and not rank.has_stepped:
        by_line = False  # A loop that has an end is a slow start, on however few lines.
    main, *others = changes(before, process, by_line)
    is_read = bool(before.main.stack.frames and stack.frames)
    if wait := places.peer_wait(stack):
        # The wait itself may spin, or poll a store.
        has_left = is_read and _place(before.main, False) != _place(process.main, False)
        is_sending = wait == PeerWait.COLLECTIVE and _tcp_rate(before, process) >= _TRICKLE_BYTES
        return process.pid if has_left or is_sending else None
    # With no stack to go by, any use of a core may be work.
    has_advanced = main.has_advanced if is_read else main.is_on_a_core
    has_io = main.io_rate > 0 and not (by_line and rank.has_stepped and main.is_polling)
    if has_advanced or has_io or (main.works_on_items and not rank.has_stepped):
        return process.pid
    for_threads = places.waits_for_threads(stack)
    if _is_receiving(before, process) or any(_works(each, for_threads) for each in others):
        return process.pid
    return next(_working_helpers(rank, earlier, by_line), None)


def is_at_work(
    process: Process, earlier: Mapping[int, Process], *, is_awaited: bool, by_line: bool = False
) -> bool:
    """For a process that is no rank."""
    if (before := earlier.get(process.pid)) is None:
        return is_awaited
    main, *others = changes(before, process, by_line)
    return (
        _works(main, is_awaited)
        or any(_works(each, is_awaited=False) for each in others)
        or (is_awaited and (main.io_rate > 0 or _is_receiving(before, process)))
        or _tcp_rate(before, process) >= _STREAM_BYTES
    )


def waits_for_helpers(main: Thread) -> bool:
    is_in_kernel = bool(_WAITS_FOR_A_PROGRAM.search(main.wait_channel))
    return is_in_kernel or places.waits_for_processes(main.stack)


def _working_helpers(rank: Rank, earlier: Mapping[int, Process], by_line: bool) -> Iterator[int]:
    main = rank.process.main
    for helper in rank.helpers:
        is_awaited = waits_for_helpers(main)
        if places.waits_for_a_loader(main.stack) and helper.parent == rank.process.pid:
            is_awaited = helper.is_python
        if is_at_work(helper, earlier, is_awaited=is_awaited, by_line=by_line):
            yield helper.pid


def _works(change: Change, is_awaited: bool) -> bool:
    if change.io_rate >= (_TRICKLE_BYTES if is_awaited else _STREAM_BYTES):
        return True
    if change.is_on_a_core:
        has_advanced = change.has_advanced or change.works_on_items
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


def _innermost_loop(thread: Thread) -> tuple[int, Loop | None]:
    """Also in the callers of the user's innermost frame. The number is its frame's among theirs."""
    for depth, frame in reversed(list(enumerate(thread.stack.own_frames))):
        if loop := loop_at(frame.file, frame.line):
            return depth, loop
    return 0, None


def _repeated_line(thread: Thread) -> Hashable:
    """The user's frames, if the innermost loop among them only goes round on the spot."""
    own, (depth, loop) = thread.stack.own_frames, _innermost_loop(thread)
    if loop is None or loop.takes_items or not _are_adjacent(thread, own[depth:]):
        return None
    if loop.is_tight:
        return *own[:depth], own[depth]._replace(line=loop.line), *own[depth + 1 :]
    # In a longer loop, a library's frames may show that one long call gets further.
    return None if thread.stack.frames[-1].library else tuple(own)


def _are_adjacent(thread: Thread, own: Sequence[Frame]) -> bool:
    """A library that stands between two of the user's frames may have a loop of its own."""
    frames = list(thread.stack.frames)
    return frames[frames.index(own[0]) :][: len(own)] == list(own)


def _place(thread: Thread, is_on_a_core: bool) -> Hashable:
    """A library that waits may wake to poll, so its frames count only while it uses a core."""
    stack, loop = thread.stack, _loop(thread)
    own = stack.own_frames
    if loop is not None and loop.is_idle:
        return *own[:-1], own[-1]._replace(line=loop.line)
    return *(stack.frames if is_on_a_core else own), stack.variables
