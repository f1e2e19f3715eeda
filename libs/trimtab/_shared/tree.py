"""Measures the CPU time and memory of a process and all its descendants."""

import time
from dataclasses import dataclass

from trimtab._shared import proc

# Between vfork and exec a child shows its parent's whole memory as its own.
_NEWBORN_SECONDS = 0.03
# Reading proportional sizes may take this share of one core.
_SHARING_BUDGET = 0.005
_NOTABLE_GROWTH_BYTES = 8 * 2**20
_STALE_SHARE = 0.02


@dataclass(frozen=True)
class Reading:
    # Since the tree was first watched.
    cpu_seconds: float
    # The most that the tree can have held since the last reading, going by each process's own
    # high-water mark. Right for sizing, where too little is worse than too much.
    memory_bytes: int
    # What it certainly has held. Right for enforcing a limit.
    certain_memory_bytes: int


class ProcessTree:
    """With `include_root=False` the root is a launcher, whose own use is not the job's."""

    def __init__(self, root: int, *, include_root: bool = True) -> None:
        self._root = root
        self._include_root = include_root
        self._last: dict[int, proc.Process] = {}
        self._shared_bytes: dict[int, int] = {}
        self._sharing_due = 0.0
        self._mapped_bytes = 0
        self._highest_single_peak = 0
        # For each process that was growing when last read: by how much, and what the rest held.
        self._growing: dict[int, tuple[int, int]] = {}
        self._left_growing = (0, 0)
        launcher = None if include_root else proc.read_process(root)
        self._cpu_before = launcher.reaped_cpu_seconds if launcher else 0.0
        self._cpu_seconds = 0.0

    @property
    def pids(self) -> frozenset[int]:
        """As of the last reading."""
        return frozenset(self._last)

    def read(self) -> Reading:
        found = map(proc.read_process, [self._root, *proc.descendants(self._root)])
        processes = [process for process in found if process is not None]
        cpu = sum(process.reaped_cpu_seconds for process in processes) - self._cpu_before
        if not self._include_root:
            processes = [process for process in processes if process.pid != self._root]
        cpu += sum(process.cpu_seconds for process in processes)
        self._cpu_seconds = max(self._cpu_seconds, cpu)
        settled = {p.pid: p for p in processes if p.age_seconds > _NEWBORN_SECONDS}
        return Reading(self._cpu_seconds, *self._read_memory(settled))

    def peak_with(self, single_peak_bytes: int) -> int:
        """The tree's peak implied by the kernel's figure for its largest finished process.

        0 if the readings saw as much. Otherwise that process peaked after it was last read, and
        is taken to be the one that was growing fastest then.
        """
        if single_peak_bytes <= self._highest_single_peak + _NOTABLE_GROWTH_BYTES:
            return single_peak_bytes if single_peak_bytes > self._highest_single_peak else 0
        _, held_by_the_rest = max([self._left_growing, *self._growing.values()])
        return single_peak_bytes + held_by_the_rest

    def _read_memory(self, processes: dict[int, proc.Process]) -> tuple[int, int]:
        self._update_sharing(processes)
        own = {
            pid: max(0, process.resident_bytes - self._shared_bytes.get(pid, 0))
            for pid, process in processes.items()
        }
        held = max([sum(own.values()), *(p.resident_bytes for p in processes.values())])
        for pid in self._growing.keys() - processes.keys():
            self._left_growing = max(self._left_growing, self._growing[pid])
        self._growing = {}
        possible = certain = held
        for pid, process in processes.items():
            before = self._last.get(pid)
            growth = process.peak_resident_bytes - (before.peak_resident_bytes if before else 0)
            if growth > 0:
                unmapped = max(0, before.mapped_bytes - process.mapped_bytes) if before else 0
                possible += max(0, process.peak_resident_bytes - process.resident_bytes - unmapped)
                certain = max(certain, process.peak_resident_bytes)
            if growth > _NOTABLE_GROWTH_BYTES:
                self._growing[pid] = (growth, sum(own.values()) - own[pid])
            self._highest_single_peak = max(self._highest_single_peak, process.peak_resident_bytes)
        self._last = processes
        return max(possible, certain), certain

    def _update_sharing(self, processes: dict[int, proc.Process]) -> None:
        """Learn how much of each resident size belongs to others, as after a fork."""
        if len(processes) < 2:
            self._shared_bytes = {}
            return
        started = time.monotonic()
        # Pages that several have mapped since we last looked would count once for each.
        mapped = sum(process.mapped_bytes for process in processes.values())
        held = sum(p.resident_bytes for p in processes.values()) - sum(self._shared_bytes.values())
        is_stale = mapped - self._mapped_bytes > max(_NOTABLE_GROWTH_BYTES, held * _STALE_SHARE)
        self._mapped_bytes = min(self._mapped_bytes, mapped)
        is_same = processes.keys() == self._shared_bytes.keys()
        if is_same and not is_stale and started < self._sharing_due:
            return
        self._mapped_bytes = mapped
        self._shared_bytes = {}
        for pid, process in processes.items():
            proportional = proc.proportional_bytes(pid)
            if proportional is None and not proc.is_resident(pid):
                proportional = 0
            shared = 0 if proportional is None else process.resident_bytes - proportional
            self._shared_bytes[pid] = max(0, shared)
        self._sharing_due = started + (time.monotonic() - started) / _SHARING_BUDGET
