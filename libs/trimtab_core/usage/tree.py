"""Measures the CPU time and memory of a process and all its descendants.

Memory is what a cgroup would charge and could not reclaim: anonymous memory, shared memory, page
tables and locked pages. Mapped files are left out, since the kernel drops them when it must.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trimtab_core import proc
from trimtab_core.usage.forks import AnonymousMemory
from trimtab_core.usage.oom import OomKills
from trimtab_core.usage.shmem import SharedMemory
from trimtab_core.usage.snapshot import NOTABLE_BYTES, Activity, Snapshot
from trimtab_core.usage.spikes import Spikes

# Between vfork and exec a child shows its parent's whole memory as its own.
_NEWBORN_SECONDS = 0.03
# A launcher runs this to see whether its job stands still.
_STACK_READER = b"py-spy"
_NEW_HEIGHT = 1.02
# After a close look, the next waits this many times as long as it took. The wait grows from the
# first to the last of these, and starts anew each time that the job's memory rises by a tenth.
_RESTS = (10, 30, 100, 400, 2000)
_MARKED_RISE = 1.1


@dataclass(frozen=True)
class Reading:
    # Since the tree was first watched.
    cpu_seconds: float
    # The most that the tree can have held since the last reading, going by each process's own
    # high-water mark. Right for sizing, where too little is worse than too much.
    memory_bytes: int
    # What it certainly has held. Right for enforcing a limit.
    certain_memory_bytes: int
    # What it holds now.
    held_bytes: int = 0


class _Pace:
    """Spaces out a costly measurement: closely while the job grows, and then ever wider."""

    def __init__(self) -> None:
        self._ended = self._cost = 0.0
        self._step = self._hurried_at = 0

    def note(self, held: int) -> None:
        if held > _MARKED_RISE * self._hurried_at:
            self._step, self._hurried_at = 0, held

    def measure_if_due(self, part: AnonymousMemory | SharedMemory, *, is_urgent: bool) -> bool:
        if time.monotonic() - self._ended < self._cost * _RESTS[self._step if is_urgent else -1]:
            return False
        started = time.thread_time()
        part.measure()
        self._ended, self._cost = time.monotonic(), time.thread_time() - started
        self._step = min(self._step + is_urgent, len(_RESTS) - 1)
        return True


class ProcessTree:
    """With `include_root=False` the root is a launcher, whose own use is not the job's."""

    def __init__(self, root: int, *, include_root: bool = True) -> None:
        self._root = root
        self._include_root = include_root
        process = proc.read_process(root)
        self._cpu_before = process.reaped_cpu_seconds if process and not include_root else 0.0
        self._cpu_seconds = 0.0
        self._now = Snapshot({}, Activity(), proc.read_machine())
        self._anonymous, self._anonymous_pace = AnonymousMemory(), _Pace()
        started = time.time() - (process.age_seconds if process else 0)
        self._shared, self._shared_pace = SharedMemory(started, self._now), _Pace()
        self._spikes = Spikes(self._now)
        self._kills = OomKills(root, self._now.machine.oom_kills)
        self._height = self._peak = self._unseen_mark = 0

    @property
    def pids(self) -> frozenset[int]:
        """As of the last reading."""
        return frozenset(self._now.processes)

    @property
    def processes(self) -> Mapping[int, proc.Process]:
        """As of the last reading, parents before their children."""
        return self._now.processes

    def read(self, totals: Activity | None = None) -> Reading:
        machine, everyone, job = self._look()
        if any(map(self._spikes.is_new_spike, job)):
            # It may have come after we read the page faults, which must show what it was made of.
            machine, everyone, job = self._look()
        cpu = sum(each.reaped_cpu_seconds for each in everyone) - self._cpu_before
        self._cpu_seconds = max(self._cpu_seconds, cpu + sum(each.cpu_seconds for each in job))

        reaped = sum(each.reaped_faults for each in everyone)
        activity = _activity(everyone, reaped + sum(each.faults for each in job))
        if totals is not None:
            activity, reaped = totals, totals.faulted // proc.PAGE_BYTES
        self._kills.look(job, machine.oom_kills, has_reaped=reaped != self._now.reaped_faults)
        self._now = Snapshot(
            {each.pid: each for each in job if each.age_seconds > _NEWBORN_SECONDS},
            # A process that is being waited for is in nobody's totals for a moment.
            Activity(*map(max, activity, self._now.activity)),
            machine,
            reaped,
        )
        held, in_doubt = self._held()
        peak = self._spikes.add(self._now, held)
        if self._spikes.released_bytes > NOTABLE_BYTES < self._shared.may_have_grown:
            self._shared.note_unmapping()
        self._peak = max(self._peak, peak.possible)
        return Reading(self._cpu_seconds, peak.possible, max(held - in_doubt, peak.certain), held)

    def finish(self, single_peak_bytes: int, totals: Activity | None = None) -> Reading:
        """The last reading. `single_peak_bytes` is the kernel's peak for any one ended process.

        `totals` stand in for what a root that has itself ended can no longer tell.
        """
        self._shared_pace = _Pace()
        last = self.read(totals)
        unseen = self._spikes.at_the_end(single_peak_bytes)
        self._peak = max(self._peak, unseen.possible)
        if single_peak_bytes > self._spikes.highest_mark:
            self._unseen_mark = single_peak_bytes
        return Reading(
            last.cpu_seconds,
            max(last.memory_bytes, unseen.possible),
            max(last.certain_memory_bytes, unseen.certain),
            last.held_bytes,
        )

    def ran_out_of_memory(self, exit_code: int) -> bool:
        """After `finish`: whether the command failed because the kernel killed a process of its."""
        return self._kills.explain(exit_code, self._peak, self._unseen_mark)

    def _look(self) -> tuple[proc.Machine, list[proc.Process], list[proc.Process]]:
        """The machine, all the tree's processes, and those of them that are the job's."""
        machine = proc.read_machine()
        found = map(proc.read_process, [self._root, *proc.descendants(self._root)])
        everyone = [process for process in found if process is not None]
        return machine, everyone, [p for p in everyone if not self._is_the_launchers(p)]

    def _is_the_launchers(self, process: proc.Process) -> bool:
        is_its_tool = process.parent == self._root and process.name == _STACK_READER
        return not self._include_root and (process.pid == self._root or is_its_tool)

    def _held(self) -> tuple[int, int]:
        """What the tree holds, and how much of that it may have freed since it was measured.

        It comes from the cheap counters, and from a close look where that might show a new height.
        """
        processes = self._now.processes.values()
        anonymous, shared = self._anonymous, self._shared
        anonymous.update(self._now)
        shared.update(self._now)
        fixed = sum(each.page_table_bytes for each in processes)
        fixed += max((each.locked_file_bytes for each in processes), default=0)
        height = round(_NEW_HEIGHT * self._height)

        def held() -> int:
            return fixed + anonymous.bytes + shared.bytes

        if anonymous.may_have_grown > NOTABLE_BYTES:
            guessed = held()
            is_urgent = guessed + anonymous.may_have_grown > height
            self._anonymous_pace.measure_if_due(anonymous, is_urgent=is_urgent)
            # Growth that the cheap counters showed is no reason to hold the job up.
            if held() > _NEW_HEIGHT * guessed:
                self._anonymous_pace.note(held())
        self._shared_pace.note(max(self._height, held()))
        at_most = shared.bytes + shared.may_have_grown
        is_urgent = at_most > NOTABLE_BYTES and held() + shared.may_have_grown > height
        is_fresh = self._shared_pace.measure_if_due(shared, is_urgent=is_urgent)
        # A new height must not rest on an old figure.
        in_doubt = 0 if is_fresh else min(shared.bytes, max(0, held() - height))
        if held() - in_doubt > height:
            self._height = held() - in_doubt
        return held(), in_doubt


def _activity(processes: Iterable[proc.Process], faults: int) -> Activity:
    writes = [proc.read_writes(each.pid) for each in processes]
    written, dirtied = (sum(each[column] for each in writes) for column in (0, 1))
    return Activity(faults * proc.PAGE_BYTES, written, dirtied)
