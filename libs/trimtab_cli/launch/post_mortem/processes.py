"""Follows each Python of the job from its start to its end. `probe/last_words.py` is their side."""

import ast
import fcntl
import os
import resource
import selectors
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from trimtab.probe import channel
from trimtab.probe.exits import Note
from trimtab.probe.last_words import MAX_NOTE_BYTES, RING_BYTES, address_of
from trimtab_core import proc

# The variables that tell a rank from the process that started it.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID"),
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"),
)
_ENDINGS = ("uncaught", "printed", "thread", "exit", "finalizing")
_MAX_ENDED = 300
_MAX_VARIABLES = 20_000
# A process that is followed takes three of our descriptors, and the uplink needs some too.
_DESCRIPTORS_EACH = 5
_PF_EXITING = 0x4
_SO_PEERPIDFD = 77
# The ioctl PIDFD_GET_INFO, with its flag for the exit status and its structure's two ends.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


@dataclass(eq=False)
class Python:
    pid: int
    # The nearest of its ancestors that is followed too.
    parent: "Python | None" = None
    variables: dict[str, str] = field(default_factory=dict)
    # The latest value of each key of its notes. A key that tells of an ending has its whole note.
    notes: Note = field(default_factory=dict)
    output: bytes = b""
    is_cut: bool = False
    started_ns: int = 0
    ended_ns: int | None = None
    # As `subprocess` gives it: negative after a signal. None if the kernel did not tell.
    status: int | None = None
    # Whether it ran on as another program, or closed our socket.
    has_moved_on: bool = False

    @property
    def left_ns(self) -> int | None:
        """When it began to end. Its own word is better than ours, since we may look late."""
        notes = (self.notes[key] for key in ("uncaught", "finalizing", "exit") if key in self.notes)
        return max((note["time_ns"] for note in notes), default=self.ended_ns)


class Processes:
    def __init__(self, name: str) -> None:
        # Every variable that any of the processes had, for the secrets among them.
        self.variables: set[tuple[str, str]] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(address_of(name))
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._changed = threading.Condition()
        self._living: dict[int, Python] = {}
        self._ended: list[Python] = []
        # Each living process's copy of its error output and, if it has one, its pidfd.
        self._descriptors: dict[Python, list[int]] = {}
        self._most = 0

    def start(self) -> None:
        """Call this once the command has started, which must not inherit our higher limit."""
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        self._most = limit // _DESCRIPTORS_EACH
        threading.Thread(target=self._follow, daemon=True).start()

    def finish(self, is_awaited: Callable[[Python], bool], seconds: float) -> list[Python]:
        """All the processes, once those that are awaited have ended or the time has passed."""
        with self._changed:
            while self._take_events():
                pass
            self._changed.wait_for(lambda: not any(map(is_awaited, self._descriptors)), seconds)
            for python, descriptors in self._descriptors.items():
                _read_output(python, descriptors)
                # A large process takes a while to die.
                process = proc.read_process(python.pid)
                if process is not None and process.is_killed:
                    python.status, python.ended_ns = -signal.SIGKILL, time.perf_counter_ns()
            self._most = -1
            return self.all()

    def all(self) -> list[Python]:
        with self._changed:
            return [*self._ended, *self._descriptors]

    def living(self) -> list[Python]:
        with self._changed:
            return list(self._living.values())

    def _follow(self) -> None:
        while self._selector.select():
            with self._changed:
                if self._most < 0:
                    return
                self._take_events()
                self._changed.notify_all()

    def _take_events(self) -> bool:
        events = self._selector.select(0)
        for key, _ in events:
            assert isinstance(key.fileobj, socket.socket)
            self._accept() if key.data is None else self._receive(key.fileobj, key.data)
        return bool(events)

    def _accept(self) -> None:
        line = self._listener.accept()[0]
        if not channel.is_trusted(line) or len(self._descriptors) >= self._most:
            line.close()
            return
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        python = Python(struct.unpack("iII", credentials)[0])
        line.setblocking(False)
        self._living[python.pid], self._descriptors[python] = python, []
        self._selector.register(line, selectors.EVENT_READ, python)
        self._receive(line, python)

    def _receive(self, line: socket.socket, python: Python) -> None:
        with suppress(BlockingIOError):
            while (received := socket.recv_fds(line, MAX_NOTE_BYTES, 2))[0]:
                self._descriptors[python] += received[1]
                if len(received[1]) == 1:  # Its Python, like Conda's, cannot open a pidfd.
                    with suppress(OSError):
                        pidfd = line.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
                        self._descriptors[python].append(pidfd)
                with suppress(ValueError, SyntaxError):  # The note was too long.
                    self._take_note(python, ast.literal_eval(received[0].decode()))
            self._selector.unregister(line)
            line.close()
            self._end(python)

    def _take_note(self, python: Python, note: Note) -> None:
        environment = note.pop("environment", {})
        if len(self.variables) < _MAX_VARIABLES:
            self.variables.update(environment.items())
        if "parent" in note:
            python.parent = self._ancestor(note["parent"])
            python.variables = {n: environment[n] for n in _RANK_VARIABLES if n in environment}
            python.started_ns = note["time_ns"]
        python.notes |= note | {key: note for key in _ENDINGS if key in note}

    def _ancestor(self, pid: int) -> Python | None:
        while pid not in self._living and pid != os.getpid():
            if (process := proc.read_process(pid)) is None:
                return next((each for each in reversed(self._ended) if each.pid == pid), None)
            pid = process.parent
        return self._living.get(pid)

    def _end(self, python: Python) -> None:
        descriptors = self._descriptors.pop(python)
        python.ended_ns = time.perf_counter_ns()
        _read_status(python, descriptors)
        _read_output(python, descriptors)
        for each in descriptors:
            os.close(each)
        if self._living.get(python.pid) is python:
            del self._living[python.pid]
        self._ended.append(python)
        if len(self._ended) > _MAX_ENDED:
            self._ended.remove(min(self._ended[: _MAX_ENDED // 2], key=_interest))


def _interest(python: Python) -> tuple[bool, bool, bool]:
    return "stepping" in python.notes, bool(python.status), bool(python.output)


def _read_status(python: Python, descriptors: list[int]) -> None:
    """It is not our child. /proc has its status until it is reaped, and Linux 6.15 afterwards."""
    fields = proc.read(f"/proc/{python.pid}/stat").rpartition(b")")[2].split()
    # A sandbox such as gVisor leaves the flags and the status at 0.
    if fields and int(fields[6]) & _PF_EXITING:
        python.status = os.waitstatus_to_exitcode(int(fields[49]))
    elif fields and fields[0] != b"Z":
        python.has_moved_on = True
        return
    with suppress(OSError, IndexError):
        mask, status = _INFO.unpack(
            fcntl.ioctl(descriptors[1], _GET_INFO, _INFO.pack(_INFO_EXIT, 0))
        )
        if mask & _INFO_EXIT:
            python.status = os.waitstatus_to_exitcode(status)


def _read_output(python: Python, descriptors: list[int]) -> None:
    """The file is a ring, and we share the writer's position in it."""
    with suppress(OSError, IndexError):
        ring = descriptors[0]
        position = os.lseek(ring, 0, os.SEEK_CUR)
        data = os.pread(ring, 8 * RING_BYTES, 0)
        python.output = (data[position:] + data[:position])[-2 * RING_BYTES :]
        python.is_cut = len(data) >= RING_BYTES
