"""Reads a command's two streams in order, and keeps them for a later service."""

import ctypes
import fcntl
import os
import signal
from itertools import groupby

from trimtab_optimizer.runners.local.shim.protocol import CHUNK_BYTES, GAP, frame_of, read_some

# The first is queued for each write to a pipe, and Linux sends the second if the queue is full.
WRITE_SIGNALS = (signal.SIGRTMIN, signal.SIGIO)
# Where the descriptor is in each `signalfd_siginfo`, and the size of one, counted in ints.
_FD_IN_SIGINFO, _SIGINFO_INTS = 5, 32
# Of a long output, a later service is sent this much of the start, and as much of the end or more.
_KEPT_BYTES = 8 * 2**20
_libc = ctypes.CDLL(None)


class Transcript:
    """The frames so far. Of a long output, a `GAP` stands for the middle."""

    def __init__(self) -> None:
        self._head, self._older, self._newer = bytearray(), bytearray(), bytearray()
        self._gap = b""

    def add(self, frame: bytes) -> None:
        if len(self._head) < _KEPT_BYTES:
            self._head += frame
            return
        if len(self._newer) >= _KEPT_BYTES:
            self._gap = frame_of(GAP, b"") if self._older else b""
            self._older, self._newer = self._newer, bytearray()
        self._newer += frame

    def frames(self) -> bytes:
        return b"".join([self._head, self._gap, self._older, self._newer])


class Output:
    """The command's two streams, read in the order in which they were written.

    One pipe for both would keep that order too, but would let a write to one stream cut a line of
    the other. So each has a pipe, and Linux queues a signal that names the pipe for every write.
    """

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, WRITE_SIGNALS)
        mask = (ctypes.c_uint64 * 16)(1 << (signal.SIGRTMIN - 1))
        self.signals: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        # The kind of frame for each pipe that is still open.
        self.pipes: dict[int, bytes] = {}
        self._writes: list[int] = []

    def open(self, kind: bytes) -> int:
        """Make a pipe for frames of this kind, and return the end to write to."""
        reading, writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGRTMIN)
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        self.pipes[reading] = kind
        return writing

    def note_writes(self) -> None:
        if queued := read_some(self.signals, 4 * CHUNK_BYTES):
            self._writes += memoryview(queued).cast("i")[_FD_IN_SIGINFO::_SIGINFO_INTS]
            if len(queued) == 4 * CHUNK_BYTES:
                self.note_writes()

    def read(self) -> list[tuple[bytes, bytes]]:
        """Read until both pipes are empty at once. Returns each piece after its frame kind."""
        kinds = dict(self.pipes)
        found = {pipe: bytearray() for pipe in kinds}
        size, before = 0, -1
        while before < size < 4 * CHUNK_BYTES:
            self.note_writes()
            for pipe in list(self.pipes):
                if (data := read_some(pipe)) == b"":
                    del self.pipes[pipe]
                found[pipe] += data or b""
            size, before = sum(map(len, found.values())), size
        writes, self._writes = self._writes, []
        pieces = interleaved({pipe: bytes(data) for pipe, data in found.items() if data}, writes)
        return [(kinds[pipe], data) for pipe, data in pieces]


def interleaved(output: dict[int, bytes], writes: list[int]) -> list[tuple[int, bytes]]:
    """Order the `output` of the pipes by `writes`, which has each write's pipe but not its size.

    Each turn that a stream took is given one line, from the end backwards. The further lines are
    shared by the turns' further writes, and the first turn has what is left.
    """
    if len(output) < 2:
        return list(output.items())
    turns = [(pipe, len(list(run))) for pipe, run in groupby(writes)]
    placed = []
    for pipe, data in output.items():
        lines = data.splitlines(keepends=True)
        own = [(turn, count - 1) for turn, (each, count) in enumerate(turns) if each == pipe]
        own = own or [(len(turns), 0)]
        further = sum(count for _, count in own)
        share = min(1, max(0, len(lines) - len(own)) / (further or 1))
        end, later = len(lines), 0
        for taken, (turn, count) in enumerate(reversed(own), 1):
            later += count
            start = max(0, len(lines) - taken - round(later * share)) if taken < len(own) else 0
            placed.append((turn, pipe, b"".join(lines[start:end])))
            end = start
    return [(pipe, data) for _, pipe, data in sorted(placed) if data]
