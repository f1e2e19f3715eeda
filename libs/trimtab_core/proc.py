"""Reads what Linux's /proc says of processes. Any of them may end between two reads."""

import os
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The unit of `st_blocks` and of `ru_oublock`.
BLOCK_BYTES = 512
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_SIZES = re.compile(rb"\n(Vm(?:Lck|HWM|RSS|PTE|Swap)|Rss\w+|Pss\w*|Swap\w*|Anonymous):\s+(\d+) kB")
_PENDING = re.compile(rb"\nShdPnd:\s+(\w+)")
_READ_BYTES = 4096
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    # With the pid, this identifies a process for as long as the machine is up.
    start_ticks: int
    # Where its program and its stack begin. A fork keeps that, and an exec changes it.
    image: tuple[bytes, ...]
    is_zombie: bool
    # Whether it has been sent SIGKILL, even if it has not ended yet.
    is_killed: bool
    cpu_seconds: float
    # Minor page faults.
    faults: int
    # The CPU time and faults of the descendants that it has waited for.
    reaped_cpu_seconds: float
    reaped_faults: int
    resident_bytes: int
    peak_resident_bytes: int
    # Two parts of the resident size. The rest is anonymous.
    file_bytes: int
    shared_bytes: int
    swapped_bytes: int
    page_table_bytes: int
    locked_bytes: int
    # The first 15 bytes of its program's name.
    name: bytes = b""

    @property
    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / _TICKS_PER_SECOND

    @property
    def mapped_bytes(self) -> int:
        return self.file_bytes + self.shared_bytes

    @property
    def anonymous_bytes(self) -> int:
        return self.resident_bytes - self.mapped_bytes

    @property
    def private_bytes(self) -> int:
        """Its anonymous memory, resident or not. Only its forks can share that."""
        return self.anonymous_bytes + self.swapped_bytes

    @property
    def locked_file_bytes(self) -> int:
        """A lower bound of its locked file pages: the kernel does not say which are locked."""
        return max(
            0,
            min(self.locked_bytes, self.resident_bytes) - self.anonymous_bytes - self.shared_bytes,
        )


@dataclass(frozen=True)
class Machine:
    shared_bytes: int
    # These two count from the machine's boot.
    huge_faults: int
    oom_kills: int


def read_process(pid: int) -> Process | None:
    fields = _stat_fields(pid)
    if not fields:
        return None
    status = read(f"/proc/{pid}/status")
    sizes, pending = _sizes(status), _PENDING.search(status)
    return Process(
        pid=pid,
        parent=int(fields[1]),
        start_ticks=int(fields[19]),
        image=tuple(fields[23:26]),
        is_zombie=fields[0] == b"Z",
        is_killed=bool(pending and int(pending[1], 16) >> (signal.SIGKILL - 1) & 1),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND,
        faults=int(fields[7]),
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS_PER_SECOND,
        reaped_faults=int(fields[8]),
        resident_bytes=sizes[b"VmRSS"],
        peak_resident_bytes=sizes[b"VmHWM"],
        file_bytes=sizes[b"RssFile"],
        shared_bytes=sizes[b"RssShmem"],
        swapped_bytes=sizes[b"VmSwap"],
        page_table_bytes=sizes[b"VmPTE"],
        locked_bytes=sizes[b"VmLck"],
        name=status.partition(b"\n")[0].removeprefix(b"Name:\t"),
    )


def read_writes(pid: int) -> tuple[int, int]:
    """The bytes that it has passed to `write`, and those that it has made bound for a disk."""
    counts = b"\n" + read(f"/proc/{pid}/io")
    return _count(counts, b"wchar:"), _count(counts, b"write_bytes:")


def read_machine() -> Machine:
    counts = read("/proc/vmstat")
    return Machine(
        shared_bytes=_count(counts, b"nr_shmem") * PAGE_BYTES,
        huge_faults=_count(counts, b"thp_fault_alloc"),
        oom_kills=_count(counts, b"oom_kill"),
    )


def others_share(process: Process) -> int | None:
    """How much of its private memory falls to others, if each page is split among its sharers.

    Costs milliseconds for each gigabyte. None if the kernel does not tell.
    """
    sizes = _sizes(read(f"/proc/{process.pid}/smaps_rollup"))
    if not sizes:
        return None
    # Linux splits the proportional size by kind since 5.3.
    own = sizes.get(b"Pss_Anon", min(sizes[b"Pss"], sizes[b"Anonymous"])) + sizes[b"SwapPss"]
    return max(process.private_bytes, sizes[b"Anonymous"] + sizes[b"Swap"]) - own


def is_resident(pid: int) -> bool:
    """Whether the process still has any memory; an ending one gives it up before its pid."""
    return b"\nVmRSS:" in read(f"/proc/{pid}/status")


def descendants(root: int) -> list[int]:
    """The pids below `root`, parents before their children."""
    parents = None if _KERNEL_LISTS_CHILDREN else _children_by_parent()
    found = [root]
    for pid in found:
        found.extend(_children(pid) if parents is None else parents.get(pid, ()))
    return list(dict.fromkeys(found))[1:]


def _children(pid: int) -> list[int]:
    with suppress(OSError):
        lists = (read(f"{task.path}/children") for task in list(os.scandir(f"/proc/{pid}/task")))
        return [int(child) for children in lists for child in children.split()]
    return []


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        if fields := _stat_fields(int(entry.name)):
            children.setdefault(int(fields[1]), []).append(int(entry.name))
    return children


def _stat_fields(pid: int) -> list[bytes]:
    """The fields after the program's name, which may itself hold spaces and brackets."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _sizes(text: bytes) -> Counter[bytes]:
    """The sizes in a status file, in bytes by name. A missing one is 0."""
    return Counter({name: int(kibibytes) * 1024 for name, kibibytes in _SIZES.findall(text)})


def _count(text: bytes, name: bytes) -> int:
    return int(text.partition(b"\n" + name + b" ")[2].partition(b"\n")[0] or 0)


def read(path: str) -> bytes:
    """A file's bytes, or none. Uses few system calls, as each gives a trainer's GIL away."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = block = os.read(descriptor, _READ_BYTES)
        # /proc gives a long list a page at a time, and a short read of half a page is its end.
        while len(block) >= _READ_BYTES // 2:
            data += (block := os.read(descriptor, _READ_BYTES))
    except OSError:
        return b""
    finally:
        os.close(descriptor)
    return data
