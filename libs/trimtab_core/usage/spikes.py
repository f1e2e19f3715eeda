"""Works out the peaks that came and went between two readings of a tree.

The kernel keeps a high-water mark for each process, but mapped files count in it. Page faults tell
the two apart: anonymous memory takes a fault for each page, and a file that is read one for 16.
"""

from collections.abc import Set
from dataclasses import dataclass
from operator import attrgetter

from trimtab_core import proc
from trimtab_core.usage.snapshot import NOTABLE_BYTES, Snapshot

_PAGES_PER_FILE_FAULT = 16
_HUGE_PAGE_BYTES = 2 * 2**20
# A process whose mapped files grew by this much, and by more than its own memory, is reading them.
_SCANNING_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Peak:
    # The most that the tree can have held, and what one of its processes certainly did.
    possible: int = 0
    certain: int = 0


@dataclass(frozen=True)
class _FreedFaults:
    """The bytes that were faulted in between two readings, and are not there any more."""

    small: int = 0
    # Huge pages are counted only for the whole machine, so they may be a neighbour's.
    with_huge: int = 0


@dataclass(frozen=True)
class _LastSeen:
    """A process at its latest reading, and what the whole tree `held` then."""

    mark_growth: int = 0
    resident: int = 0
    anonymous: int = 0
    held: int = 0
    is_scanning: bool = False

    @property
    def likelihood(self) -> tuple[int, int]:
        """Orders processes by how likely each is to have made a peak that no reading saw."""
        return self.mark_growth if self.mark_growth > NOTABLE_BYTES else 0, self.resident


class Spikes:
    def __init__(self, start: Snapshot) -> None:
        self.highest_mark = 0
        # How far the marks stood above the processes at the last reading, whatever the cause.
        self.released_bytes = 0
        self._last, self._held = start, 0
        self._last_seen: dict[int, _LastSeen] = {}
        self._likeliest_ended = _LastSeen()
        self._faults_of_ended = _FreedFaults()

    def is_new_spike(self, process: proc.Process) -> bool:
        before = self._last.processes.get(process.pid)
        known = max(process.resident_bytes, before.peak_resident_bytes if before else 0)
        return process.peak_resident_bytes > known + NOTABLE_BYTES

    def add(self, now: Snapshot, held: int) -> Peak:
        """The peak since the last reading. `held` is what the tree holds at this one."""
        faulted = self._faulted(now, held)
        living = {pid: each for pid, each in now.processes.items() if each.peak_resident_bytes}
        self._note_endings(now, living.keys(), faulted)
        last_seen, freed, certain, self.released_bytes = {}, 0, 0, 0
        for pid, process in living.items():
            before = self._last.processes.get(pid, process)
            mark = process.peak_resident_bytes
            mark_growth = mark - (before.peak_resident_bytes if before is not process else 0)
            anonymous = max(process.anonymous_bytes, before.anonymous_bytes)
            above = mark - anonymous - max(process.mapped_bytes, before.mapped_bytes)
            was_scanning = self._last_seen.get(pid, _LastSeen()).is_scanning
            if mark_growth > 0 and above > 0 and not was_scanning:
                self.released_bytes += above
                freed += anonymous - process.anonymous_bytes
                certain = max(certain, anonymous + _anonymous_part(above, faulted.small))
            last_seen[pid] = _LastSeen(
                mark_growth,
                process.resident_bytes,
                process.anonymous_bytes,
                held,
                _is_scanning(process, None if before is process else before),
            )
            self.highest_mark = max(self.highest_mark, mark)
        self._last, self._held, self._last_seen = now, held, last_seen
        possible = held + freed + _anonymous_part(self.released_bytes, faulted.with_huge)
        return Peak(max(possible, certain), certain)

    def at_the_end(self, mark: int) -> Peak:
        """The peak implied by `mark`, the highest of any process that has ended.

        If no reading saw as much, it is put down to the process that was growing fastest.
        """
        likeliest, faulted = self._likeliest_ended, self._faults_of_ended
        if mark <= self.highest_mark or likeliest.is_scanning:
            return Peak()
        above = mark - likeliest.resident
        return Peak(
            likeliest.held + _anonymous_part(above, faulted.with_huge),
            likeliest.anonymous + _anonymous_part(above, faulted.small),
        )

    def _note_endings(self, now: Snapshot, living: Set[int], faulted: _FreedFaults) -> None:
        """Keeps what `at_the_end` needs of the processes that have ended since the last reading."""
        # A process that is ending has lost its mark, and shows its faults until it is waited for.
        ending = now.processes.keys() - living
        is_ending = any(pid in self._last_seen or pid not in self._last.processes for pid in ending)
        if is_ending or now.reaped_faults != self._last.reaped_faults:
            self._faults_of_ended = max(self._faults_of_ended, faulted, key=attrgetter("with_huge"))
        ended = [self._last_seen[pid] for pid in self._last_seen.keys() - living]
        self._likeliest_ended = max([*ended, self._likeliest_ended], key=attrgetter("likelihood"))

    def _faulted(self, now: Snapshot, held: int) -> _FreedFaults:
        done = now.activity.since(self._last.activity)
        huge_faults = now.machine.huge_faults - self._last.machine.huge_faults
        huge = min(huge_faults, done.faulted // proc.PAGE_BYTES) * _HUGE_PAGE_BYTES
        # Writing to a mapped file takes a fault for each page too.
        left = done.faulted - max(0, done.dirtied - done.written) - max(0, held - self._held)
        return _FreedFaults(left, left + huge)


def _anonymous_part(size: int, faulted: int) -> int:
    """How much of `size` bytes was anonymous, if they took a fault for each page of `faulted`."""
    part = (faulted * _PAGES_PER_FILE_FAULT - size) // (_PAGES_PER_FILE_FAULT - 1)
    return max(0, min(size, part))


def _is_scanning(now: proc.Process, before: proc.Process | None) -> bool:
    files = now.file_bytes - (before.file_bytes if before else 0)
    own = now.anonymous_bytes - (before.anonymous_bytes if before else 0)
    return files > max(_SCANNING_BYTES, own)
