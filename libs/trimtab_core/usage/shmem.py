"""Counts the shared memory that a tree has filled, whether or not it is mapped.

A cgroup charges such a page to whoever first touched it. Without a cgroup of the job's own the
kernel does not say who that was, so a file is the tree's if the tree had it open for writing, or
if it appeared while the tree wrote as much.
"""

import math
import os
import time
from collections.abc import Mapping

from trimtab_core import proc
from trimtab_core.usage.snapshot import NOTABLE_BYTES, Activity, Snapshot
from trimtab_core.usage.tmpfs import FileId, OpenFiles, Tmpfs, system_v_segments

# The kernel stamps files with a clock that may be a tick behind.
_TICK_SECONDS = 0.01
# Files come and go while they are counted.
_MARGIN = 1.05


class SharedMemory:
    """`update` estimates `bytes` cheaply, and `measure` counts the files and the hidden memory.

    `started` is when the tree began, in Unix seconds.
    """

    def __init__(self, started: float, now: Snapshot) -> None:
        self.bytes = self.may_have_grown = 0
        self._tmpfs = Tmpfs()
        self._started = self._measured_at = started
        self._now = now
        self._machine_bytes = now.machine.shared_bytes
        self._activity = Activity()
        self._measured_bytes = 0
        # What was there before us stays another's, even if the tree writes to it.
        self._older_sizes = {
            key: _size(file)
            for key, file in self._tmpfs.files_in("/dev/shm")[0].items()
            if file.st_ctime < started
        }
        self._used_blocks: dict[tuple[str, int], int] = {}
        self._files: dict[FileId, os.stat_result] = {}
        self._segments: set[int] = set()
        self._sockets_with_fds: set[str] = set()
        self._fills_by_mapping = False
        # The rest is for memory that cannot be looked at: see `_count_hidden`.
        self._hidden_bytes = 0
        self._unexplained = self._least_unexplained = self._machine_bytes
        self._unconfirmed = 0

    def update(self, now: Snapshot) -> None:
        """Between measurements a fall on the machine is taken to be ours, and a rise is not."""
        change = now.machine.shared_bytes - self._machine_bytes
        self._now = now
        self.bytes = max(0, self._measured_bytes + min(0, change))
        self.may_have_grown = max(0, change) + self._unconfirmed

    def note_unmapping(self) -> None:
        """The tree mapped something and let it go between two readings; it may be a new file."""
        self._fills_by_mapping = True

    def measure(self) -> None:
        began, held = time.time(), self._open_files()
        done = self._now.activity.since(self._activity)
        written = max(0, done.written - done.dirtied)
        files = {
            key: file
            for key, file in held.files.items()
            if key in self._files or (key in held.writable and file.st_ctime >= self._started)
        }
        self._fills_by_mapping |= any(
            key in held.mapped and file.st_nlink and _size(file) > NOTABLE_BYTES
            for key, file in files.items()
        )
        # The most that the tree can have put into files since the last measurement.
        allowance = written + done.faulted * self._fills_by_mapping
        saw_all = self._add_closed_files(files, allowance)
        # A file that has gone from sight may be in flight, or still mapped.
        gone = sum(_size(file) for key, file in self._files.items() if key not in files)
        self._files = files
        in_files = sum(max(0, _size(f) - self._older_sizes.get(key, 0)) for key, f in files.items())
        hidden = self._count_hidden(held, in_files, written + done.faulted + gone, saw_all=saw_all)
        self.bytes = self._measured_bytes = in_files + hidden
        self.may_have_grown = self._unconfirmed
        self._machine_bytes = self._now.machine.shared_bytes
        self._activity, self._measured_at = self._now.activity, began

    def _open_files(self) -> OpenFiles:
        held, processes = OpenFiles(), self._now.processes
        for pid in processes:
            self._tmpfs.add_descriptors(pid, held)
        # Listing the mappings costs the most, and tells nothing if the open files explain it all.
        in_open = sum(map(_size, held.files.values()))
        risen = self._now.machine.shared_bytes - self._least_unexplained
        is_explained = risen < NOTABLE_BYTES + _MARGIN * in_open
        has_names = any(
            file.st_nlink and _size(file) > NOTABLE_BYTES for file in held.files.values()
        )
        for pid, process in processes.items():
            if has_names or not is_explained or process.shared_bytes > in_open + NOTABLE_BYTES:
                self._tmpfs.add_mappings(pid, held)
        return held

    def _add_closed_files(self, files: dict[FileId, os.stat_result], allowance: int) -> bool:
        """Adds our closed files, and new ones up to `allowance` bytes. True if it saw them all."""
        before, self._used_blocks = self._used_blocks, self._tmpfs.used_blocks()
        named = {key: file for key, file in self._files.items() if file.st_nlink}
        allowance -= _growth(self._files, files)
        saw_all = True
        for (point, device), used in self._used_blocks.items():
            known = {key: file for key, file in named.items() if key[0] == device}
            if not (
                known
                or self._hidden_bytes
                or (allowance > 0 and used != before.get((point, device)))
            ):
                continue
            found, is_all = self._tmpfs.files_in(point)
            saw_all &= is_all
            for key, file in (found if is_all else known | found).items():
                needed = min(file.st_size, _size(file)) - self._older_sizes.get(key, 0)
                is_new = file.st_ctime >= self._measured_at - _TICK_SECONDS
                if key in known:
                    files.setdefault(key, file)
                elif (
                    is_new
                    and key not in files
                    and file.st_uid == os.geteuid()
                    and needed <= allowance
                ):
                    files[key], allowance = file, allowance - needed
        return saw_all

    def _count_hidden(self, held: OpenFiles, in_files: int, touched: int, *, saw_all: bool) -> int:
        """The bytes held only by a mapping, a System V segment or a descriptor in flight.

        It is the rise on the machine that our files do not explain, as far as the tree has both
        touched that much memory and has somewhere to keep it.
        """
        unexplained = self._now.machine.shared_bytes - in_files
        rise, self._unexplained = max(0, unexplained - self._unexplained), unexplained
        self._least_unexplained = min(self._least_unexplained, unexplained)
        # Unless descriptors are in flight, only mappings and segments can hold such memory.
        unnamed = sum(size for key, size in held.mapped.items() if key not in held.files)
        room = unnamed + self._segment_bytes()
        most = math.inf if held.sockets_with_fds or not saw_all else room
        self._hidden_bytes = int(min(self._hidden_bytes + min(rise, touched), most))
        claimed = min(self._hidden_bytes, unexplained - self._least_unexplained)
        # A data loader's descriptors are in flight for a moment, and that is no evidence.
        is_confirmed = bool(held.sockets_with_fds & self._sockets_with_fds) or not saw_all
        counted = claimed if is_confirmed else min(claimed, room)
        self._sockets_with_fds, self._unconfirmed = held.sockets_with_fds, claimed - counted
        in_named = sum(_size(held.files[key]) for key in held.mapped.keys() & held.files.keys())
        resident = max((each.shared_bytes for each in self._now.processes.values()), default=0)
        return max(counted, min(unnamed, resident - in_named))

    def _segment_bytes(self) -> int:
        ours = {
            segment: size
            for segment, creator, size in system_v_segments()
            if segment in self._segments or creator in self._now.processes
        }
        self._segments = set(ours)
        return sum(ours.values())


def _size(file: os.stat_result) -> int:
    return file.st_blocks * proc.BLOCK_BYTES


def _growth(before: Mapping[FileId, os.stat_result], after: Mapping[FileId, os.stat_result]) -> int:
    return sum(
        max(0, _size(file) - (_size(before[key]) if key in before else 0))
        for key, file in after.items()
    )
