"""The service's end of the line to a `keeper`: one that it starts, or one that it finds."""

import asyncio
import marshal
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trimtab_core.running_trials import connected
from trimtab_optimizer.runners.local import shim

_SCRIPT = (sys.executable, "-I", "-S", shim.__file__)
_PEER = struct.Struct("3i")
_TRIES = 3


class Line:
    """`pid` is the keeper's, or 0 if only its record is left."""

    def __init__(
        self, frames: asyncio.StreamReader, orders: asyncio.StreamWriter | None, pid: int
    ) -> None:
        self.pid = pid
        self._frames = frames
        self._orders = orders
        self._ahead: tuple[bytes, bytes] | None = None

    async def next_frame(self) -> tuple[bytes, bytes] | None:
        """Its kind and its data, or None at the end."""
        frame, self._ahead = self._ahead, None
        if frame:
            return frame
        try:
            header = await self._frames.readexactly(shim.HEADER_BYTES)
            return header[:1], await self._frames.readexactly(int.from_bytes(header[1:], "big"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def answers(self) -> bool:
        self._ahead = await self.next_frame()
        return self._ahead is not None

    def say(self, order: bytes) -> None:
        if self._orders and not self._orders.is_closing():
            self._orders.write(order)

    def close(self) -> None:
        if self._orders:
            self._orders.close()


class _Forker:
    """The script that forks the keepers. It is started on demand, and again if it has died."""

    def __init__(self) -> None:
        self._requests: socket.socket | None = None

    async def new_line(self) -> tuple[int, socket.socket]:
        """The pid of a keeper that waits for its order, and the socket to it."""
        for _ in range(_TRIES):
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    self._hand_over(theirs)
                ours.setblocking(False)
                said = await asyncio.get_running_loop().sock_recv(ours, shim.PID_BYTES)
                if (pid := int.from_bytes(said, "big", signed=True)) > 0:
                    return pid, ours.dup()
                if pid < 0:
                    raise OSError(-pid, os.strerror(-pid))
        raise OSError(f"`{' '.join(_SCRIPT)}` ends as soon as it is started")

    def _hand_over(self, line: socket.socket) -> None:
        if self._requests:
            with suppress(OSError):
                socket.send_fds(self._requests, [b"."], [line.fileno()])
                return
            self._requests.close()
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(False)
        with theirs:
            socket.send_fds(self._requests, [b"."], [line.fileno()])
            _spawn(theirs)


_forker = _Forker()


async def start(order: Mapping[str, object]) -> Line:
    """Raises `OSError` if no process can be started."""
    pid, line = await _forker.new_line()
    frames, orders = await asyncio.open_unix_connection(sock=line)
    data = marshal.dumps({**order, "import_path": sys.path})
    orders.write(len(data).to_bytes(4, "big") + data)
    return Line(frames, orders, pid)


async def find(place: Path) -> Line | None:
    """Takes over from whichever service was attached. None if the command was given up."""
    if line := await _call(place, shim.ATTACH):
        if await line.answers():
            return line
        line.close()
    if not place.is_file():
        return None
    frames = asyncio.StreamReader()
    frames.feed_data(await asyncio.to_thread(place.read_bytes))
    frames.feed_eof()
    return Line(frames, None, 0)


async def give_up(place: Path) -> None:
    """Returns when none of the command's processes is left."""
    if line := await _call(place, shim.GIVE_UP):
        try:
            await line.next_frame()
        finally:
            line.close()


def is_running(place: Path) -> bool:
    with suppress(OSError), connected(place):
        return True
    return False


async def is_retained(place: Path) -> bool:
    """Whether the command runs, or has a whole record: a loss of power can cut one short."""
    if is_running(place):
        return True
    line, kind = await find(place), b""
    while line and (frame := await line.next_frame()):
        kind = frame[0]
    return kind == shim.ENDED


def _spawn(requests: socket.socket) -> None:
    """Not through the loop, which would kill it or wait for it as the service stops."""
    process = subprocess.Popen(
        _SCRIPT,
        stdin=requests.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"LC_CTYPE": "C.UTF-8"},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()


async def _call(place: Path, first_word: bytes) -> Line | None:
    try:
        with connected(place) as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
            connection.send(first_word)
            ours = connection.dup()
    except OSError:
        return None
    return Line(*await asyncio.open_unix_connection(sock=ours), _PEER.unpack(peer)[0])
