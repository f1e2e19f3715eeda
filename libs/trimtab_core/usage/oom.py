"""Tells whether the kernel killed one of a command's own processes for lack of memory."""

import os
import re
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab_core import proc
from trimtab_core.cgroups import cgroup_files

_KILLS = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)
_VICTIM = re.compile(
    rb"Killed process (\d+) \(.{0,64}\) total-vm:\d+kB, anon-rss:(\d+)kB, file-rss:(\d+)kB, "
    rb"shmem-rss:(\d+)kB"
)
# The kernel's log has the pids of this namespace, whose number is fixed.
_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_RECORD_BYTES = 8192
# A launcher such as torchrun takes this long to give up after it loses a worker.
_AFTERMATH_SECONDS = 45.0
# The kernel kills the largest process, so a job that held this share of the limit was the victim.
_LIONS_SHARE = 0.5
_SAME_SIZE = 0.02


@dataclass(frozen=True)
class _Loss:
    """Processes of the tree ended between the same two readings as the kernel killed something."""

    time: float
    kills_before: int
    # As they were last seen. One that came and went between the readings is not among them.
    processes: Sequence[proc.Process]


class OomKills:
    """`root` is the command's parent, and `kills` the machine's count of OOM kills so far."""

    def __init__(self, root: int, kills: int) -> None:
        self._root = root
        self._kills = kills
        self._cgroup_kills = _cgroup_kills()
        self._living: dict[int, proc.Process] = {}
        self._losses: deque[_Loss] = deque(maxlen=100)
        self._has_just_lost = False

    def look(self, processes: Sequence[proc.Process], kills: int, *, has_reaped: bool) -> None:
        """Call this at each reading, with the count of `kills` from just before it."""
        seen = {each.pid: each for each in processes}
        living = {pid: p for pid, p in seen.items() if not (p.is_zombie or p.is_killed)}
        lost = [seen.get(pid, last) for pid, last in self._living.items() if pid not in living]
        has_lost = bool(lost) or has_reaped
        self._has_just_lost = has_lost and proc.read_machine().oom_kills > self._kills
        if self._has_just_lost:
            self._losses.append(_Loss(time.monotonic(), self._kills, lost))
        self._living, self._kills = living, kills

    def explain(self, exit_code: int, peak_bytes: int, unseen_mark: int) -> bool:
        """`unseen_mark` is the peak of a process that grew after it was last read, or else 0."""
        recent = [
            each for each in self._losses if time.monotonic() - each.time < _AFTERMATH_SECONDS
        ]
        if not (exit_code and recent):
            return False
        lost = [process for loss in recent for process in loss.processes]
        if victims := _logged_victims(proc.read_machine().oom_kills - recent[0].kills_before):
            pids = {process.pid for process in lost}
            return any(
                pid in pids or abs(size - unseen_mark) < _SAME_SIZE * unseen_mark
                for pid, size in victims
            )
        if self._cgroup_kills is not None and _cgroup_kills() == self._cgroup_kills:
            return False
        if any(process.is_killed for process in lost):
            return True
        if exit_code == 128 + signal.SIGKILL and self._has_just_lost:
            return True
        # The command itself chose its status, so the victim can only have been a worker.
        has_workers = any(process.parent != self._root for process in lost) or not lost
        grew_unseen = unseen_mark > 2 * max((each.peak_resident_bytes for each in lost), default=0)
        return (has_workers or grew_unseen) and peak_bytes > _LIONS_SHARE * memory_limit()


def _cgroup_kills() -> int | None:
    files = cgroup_files("memory.oom_control", "memory.events")
    match = _KILLS.search(proc.read(str(files[0]))) if files else None
    return int(match[1]) if match else None


def memory_limit() -> int:
    """The lowest limit of our cgroups, or else the machine's memory."""
    limits = (
        proc.read(str(f)).strip() for f in cgroup_files("memory.limit_in_bytes", "memory.max")
    )
    machine = os.sysconf("SC_PHYS_PAGES") * proc.PAGE_BYTES
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def _logged_victims(count: int) -> list[tuple[int, int]]:
    """The pid and resident size of the latest victims. Empty if we may not read the log."""
    victims: deque[tuple[int, int]] = deque(maxlen=count)
    # The log's end, too, comes as an error.
    with suppress(OSError):
        if Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE:
            return []
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        try:
            while record := os.read(log, _RECORD_BYTES):
                if match := _VICTIM.search(record):
                    pid, *kibibytes = map(int, match.groups())
                    victims.append((pid, sum(kibibytes) * 1024))
        finally:
            os.close(log)
    return list(victims)
