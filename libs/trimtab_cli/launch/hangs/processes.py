"""One look at a process: what the kernel counts for each thread, and Python's stacks."""

import os
import platform
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trimtab_cli.launch.hangs.stacks import OURS, Stack, UnreadableError, read_stacks
from trimtab_cli.launch.hangs.tcp import Socket
from trimtab_core import proc

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MOVED = re.compile(rb"(?:rchar|wchar|read_bytes): (\d+)")
_WAKINGS = re.compile(rb"\nvoluntary_ctxt_switches:\s+(\d+)")
_PYTHON = re.compile(r"python[\d.]*t?")
_CALLS = {
    "x86_64": {0: "read", 23: "select", 270: "select", 230: "clock_nanosleep"},
    "aarch64": {63: "read", 72: "select", 115: "clock_nanosleep"},
}.get(platform.machine(), {})
_TIME = struct.Struct("qq")


@dataclass(frozen=True)
class Thread:
    tid: int
    # The kernel's name for it, and the letter that `ps` shows for its state.
    name: str = ""
    state: str = ""
    wait_channel: str = ""
    cpu_seconds: float = 0.0
    page_faults: int = 0
    io_bytes: int = 0
    wakings: int = 0
    reads_input: bool = False
    reads_a_terminal: bool = False
    # Set if it does nothing but sleep. 0 if the end of the sleep is not known.
    wakes_in_seconds: float | None = None
    stack: Stack = field(default_factory=Stack)


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    seen_at: float
    # Without Trimtab's own. The first is the main thread.
    threads: Sequence[Thread]
    is_python: bool = False
    # Why a Python has no stacks.
    unseen: str = ""
    command: Sequence[str] = ()
    # As it was when the program started.
    environment: Mapping[str, str] = field(default_factory=dict)
    sockets: Mapping[int, Socket] = field(default_factory=dict)

    @property
    def main(self) -> Thread:
        return self.threads[0]


def read_process(pid: int, sockets: Mapping[int, Socket]) -> Process | None:
    """None if it has ended."""
    folder, fields = Path(f"/proc/{pid}"), _stat(f"/proc/{pid}")[1]
    if not fields or fields[0] == "Z":
        return None
    is_python = bool(_PYTHON.fullmatch(_link(folder / "exe").rpartition("/")[2]))
    stacks, unseen = list[Stack](), ""
    try:
        stacks = read_stacks(pid) if is_python else []
    except UnreadableError as error:
        unseen = str(error)
    threads = list(_threads(pid, stacks))
    if not threads or threads[0].tid != pid:
        return None
    variables = (each.partition("=") for each in _words(folder / "environ"))
    links = [_link(each) for each in _listed(folder / "fd")]
    inodes = [int(link[8:-1]) for link in links if link.startswith("socket:[")]
    return Process(
        pid,
        int(fields[1]),
        time.monotonic(),
        threads,
        is_python,
        unseen,
        _words(folder / "cmdline"),
        {name: value for name, _, value in variables},
        {inode: sockets[inode] for inode in inodes if inode in sockets},
    )


def _threads(pid: int, stacks: Sequence[Stack]) -> Iterator[Thread]:
    by_tid = {stack.tid: stack for stack in stacks}
    tids = sorted((int(each.name) for each in _listed(Path(f"/proc/{pid}/task"))), key=pid.__ne__)
    unmatched = [stack for stack in stacks if stack.tid not in tids]
    if pid not in by_tid and unmatched:
        by_tid[pid] = unmatched.pop(0)
    for tid in tids:
        thread = _thread(pid, tid, by_tid.get(tid, Stack()))
        if thread is not None and (tid == pid or thread.name != OURS):
            yield thread
    for number, stack in enumerate(unmatched, 1):
        if not stack.name.startswith(OURS):
            yield Thread(-number, stack=stack)


def _thread(pid: int, tid: int, stack: Stack) -> Thread | None:
    folder = f"/proc/{pid}/task/{tid}"
    name, fields = _stat(folder)
    if not fields:
        return None
    wakings = _WAKINGS.search(proc.read(f"{folder}/status"))
    call, arguments = _system_call(folder) if stack.frames else ("", [])
    descriptor = _being_read(call, arguments)
    file = "" if descriptor is None else _link(Path(f"/proc/{pid}/fd/{descriptor}"))
    return Thread(
        tid,
        name,
        fields[0],
        wait_channel=proc.read(f"{folder}/wchan").decode().strip("0"),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND,
        page_faults=int(fields[7]),
        io_bytes=sum(map(int, _MOVED.findall(proc.read(f"{folder}/io")))),
        wakings=int(wakings[1]) if wakings else 0,
        reads_input=descriptor == 0,
        reads_a_terminal=file.startswith(("/dev/tty", "/dev/pts/")),
        wakes_in_seconds=_wakes_in(pid, call, arguments),
        stack=stack,
    )


def _system_call(folder: str) -> tuple[str, list[int]]:
    number, *arguments = proc.read(f"{folder}/syscall").split() or [b""]
    name = _CALLS.get(int(number), "") if number.isdigit() else ""
    return name, [int(each, 16) for each in arguments]


def _being_read(call: str, arguments: Sequence[int]) -> int | None:
    if call == "read":
        return arguments[0]
    # GNU readline selects on standard input alone.
    return 0 if call == "select" and arguments[0] == 1 else None


def _wakes_in(pid: int, call: str, arguments: Sequence[int]) -> float | None:
    """Reads the time that the thread gave to the kernel. Python 3.10 sleeps in `select`."""
    is_select = call == "select" and arguments[0] == 0
    if call != "clock_nanosleep" and not is_select:
        return None
    with (
        suppress(OSError, OverflowError, struct.error),
        Path(f"/proc/{pid}/mem").open("rb", 0) as memory,
    ):
        address = arguments[4 if is_select else 2]
        seconds, _ = _TIME.unpack(os.pread(memory.fileno(), _TIME.size, address))
        is_deadline = not is_select and arguments[1] & 1
        return max(0.0, float(seconds) - (time.clock_gettime(arguments[0]) if is_deadline else 0))
    return 0.0


def _stat(folder: str) -> tuple[str, list[str]]:
    name, _, rest = proc.read(f"{folder}/stat").decode(errors="replace").rpartition(")")
    return name.partition("(")[2], rest.split()


def _words(file: Path) -> list[str]:
    return os.fsdecode(proc.read(str(file))).split("\0")


def _link(path: Path) -> str:
    try:
        return str(path.readlink())
    except OSError:
        return ""


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
