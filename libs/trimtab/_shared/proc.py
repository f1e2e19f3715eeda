"""Reads what Linux's /proc says of processes. Any of them may end between two reads."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_RESIDENT = re.compile(rb"VmHWM:\s+(\d+) kB\s+VmRSS:\s+(\d+) kB(?:\s+RssAnon:\s+(\d+) kB)?")
_PROPORTIONAL = re.compile(rb"^Pss:\s+(\d+) kB", re.MULTILINE)
_BLOCK_BYTES = 4096
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


@dataclass(frozen=True)
class Process:
    pid: int
    # With the pid, this identifies a process for as long as the machine is up.
    start_ticks: int
    is_zombie: bool
    cpu_seconds: float
    # Of the descendants that it has waited for.
    reaped_cpu_seconds: float
    resident_bytes: int
    peak_resident_bytes: int
    # The part of the resident size that is files or shared memory, which others may map too.
    mapped_bytes: int

    @property
    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / _TICKS_PER_SECOND


def read_process(pid: int) -> Process | None:
    fields = _stat_fields(pid)
    if not fields:
        return None
    memory = _RESIDENT.search(_read(f"/proc/{pid}/status"))
    return Process(
        pid=pid,
        start_ticks=int(fields[19]),
        is_zombie=fields[0] == b"Z",
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND,
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS_PER_SECOND,
        resident_bytes=int(memory[2]) * 1024 if memory else 0,
        peak_resident_bytes=int(memory[1]) * 1024 if memory else 0,
        mapped_bytes=(int(memory[2]) - int(memory[3] or 0)) * 1024 if memory else 0,
    )


def proportional_bytes(pid: int) -> int | None:
    """Resident memory, with each shared page divided among its sharers. Costs milliseconds."""
    match = _PROPORTIONAL.search(_read(f"/proc/{pid}/smaps_rollup"))
    return int(match[1]) * 1024 if match else None


def is_resident(pid: int) -> bool:
    """Whether the process still has any memory; an ending one gives it up before its pid."""
    return _RESIDENT.search(_read(f"/proc/{pid}/status")) is not None


def descendants(root: int) -> list[int]:
    """Parents before their children."""
    parents = None if _KERNEL_LISTS_CHILDREN else _children_by_parent()
    found = [root]
    for pid in found:
        found.extend(_children(pid) if parents is None else parents.get(pid, ()))
    return list(dict.fromkeys(found))[1:]


def _children(pid: int) -> list[int]:
    with suppress(OSError):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return [int(child) for task in tasks for child in _read(f"{task}/children").split()]
    return []


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        if fields := _stat_fields(int(entry.name)):
            children.setdefault(int(fields[1]), []).append(int(entry.name))
    return children


def _stat_fields(pid: int) -> list[bytes]:
    """The fields after the program's name, which may itself hold spaces and brackets."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    """With as few system calls as can be: in a trainer, each one hands the interpreter over."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = block = os.read(descriptor, _BLOCK_BYTES)
        # /proc gives a long list a page at a time, and a short read of half a page is its end.
        while len(block) >= _BLOCK_BYTES // 2:
            data += (block := os.read(descriptor, _BLOCK_BYTES))
    except OSError:
        return b""
    finally:
        os.close(descriptor)
    return data
