"""Tells whether the kernel killed a command, or one of its processes, for lack of memory."""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path

_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)
_CGROUPS = Path("/sys/fs/cgroup")
# A launcher such as torchrun takes this long to give up after it loses a worker.
_AFTERMATH_SECONDS = 45.0


class OomWatch:
    """The kernel counts its kills without naming the victim, so a kill is ours if it coincides."""

    def __init__(self) -> None:
        self._own_cgroup = _Counter(_cgroup_counter())
        self._machine = _Counter(Path("/proc/vmstat"))

    def check(self) -> None:
        """Call this every so often, so that each kill has a time."""
        self._own_cgroup.check()
        self._machine.check()

    def explains(self, exit_code: int) -> bool:
        self.check()
        if exit_code == 128 + signal.SIGKILL and self._machine.rose_lately():
            return True
        return exit_code != 0 and self._own_cgroup.rose_lately()


class _Counter:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._count = self._read()
        self._rose_at: float | None = None

    def check(self) -> None:
        if (count := self._read()) > self._count:
            self._count, self._rose_at = count, time.monotonic()

    def rose_lately(self) -> bool:
        return self._rose_at is not None and time.monotonic() - self._rose_at < _AFTERMATH_SECONDS

    def _read(self) -> int:
        with suppress(OSError):
            if self._file and (match := _KILLS.search(self._file.read_text())):
                return int(match[1])
        return 0


def _cgroup_counter() -> Path | None:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if "memory" in controllers.split(","):
                root, name = _CGROUPS / "memory", "memory.oom_control"
            elif not controllers:
                root, name = _CGROUPS, "memory.events"
            else:
                continue
            # A container may see its own cgroup at the root, whatever the path says.
            for folder in (root / path.lstrip("/"), root):
                if (folder / name).exists():
                    return folder / name
    return None
