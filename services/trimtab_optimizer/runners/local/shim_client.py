"""The service's side of `shim.protocol`: it starts shims, and finds those of earlier services."""

import asyncio
import marshal
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from trimtab_core.running_trials import connected
from trimtab_optimizer.runners.local.shim import protocol

_FORK_SERVER = (sys.executable, "-P", "-S", "-m", "trimtab_optimizer.runners.local.shim")
# `struct ucred`, whose first field is the pid.
_PEER = struct.Struct("3i")
_TRIES = 3


class Connection:
    """A connection to a shim, or to the file of frames that it left. `pid` is 0 for a file."""

    def __init__(
        self, frames: asyncio.StreamReader, writer: asyncio.StreamWriter | None, pid: int
    ) -> None:
        self.pid = pid
        self._frames = frames
        self._writer = writer
        self._ahead: tuple[bytes, bytes] | None = None

    async def next_frame(self) -> tuple[bytes, bytes] | None:
        """The frame's kind and data, or None at the end."""
        frame, self._ahead = self._ahead, None
        if frame:
            return frame
        try:
            header = await self._frames.readexactly(protocol.HEADER_BYTES)
            return header[:1], await self._frames.readexactly(int.from_bytes(header[1:], "big"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def answers(self) -> bool:
        self._ahead = await self.next_frame()
        return self._ahead is not None

    def send(self, byte: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(byte)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class _ForkServer:
    """The process that forks the shims. It is started on demand, and again if it has died."""

    def __init__(self) -> None:
        self._requests: socket.socket | None = None

    async def new_shim(self) -> tuple[int, socket.socket]:
        """Returns the pid of a shim that waits for its request, and the socket to it."""
        for _ in range(_TRIES):
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    self._hand_over(theirs)
                ours.setblocking(False)
                said = await asyncio.get_running_loop().sock_recv(ours, protocol.PID_BYTES)
                if (pid := int.from_bytes(said, "big", signed=True)) > 0:
                    return pid, ours.dup()
                if pid < 0:
                    raise OSError(-pid, os.strerror(-pid))
        raise OSError(f"`{' '.join(_FORK_SERVER)}` ends as soon as it is started")

    def _hand_over(self, connection: socket.socket) -> None:
        if self._requests:
            with suppress(OSError):
                socket.send_fds(self._requests, [b"."], [connection.fileno()])
                return
            self._requests.close()
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(False)
        with theirs:
            socket.send_fds(self._requests, [b"."], [connection.fileno()])
            _spawn(theirs)


_fork_server = _ForkServer()


async def start(request: dict[str, object]) -> Connection:
    """Raises `OSError` if no process can be started."""
    pid, ours = await _fork_server.new_shim()
    frames, writer = await asyncio.open_unix_connection(sock=ours)
    data = marshal.dumps(request)
    writer.write(len(data).to_bytes(4, "big") + data)
    return Connection(frames, writer, pid)


async def find(path: Path) -> Connection | None:
    """Take a command over from whichever service was attached. None if it was given up."""
    if shim := await _connect(path, protocol.ATTACH):
        if await shim.answers():
            return shim
        shim.close()
    if not path.is_file():
        return None
    frames = asyncio.StreamReader()
    frames.feed_data(await asyncio.to_thread(path.read_bytes))
    frames.feed_eof()
    return Connection(frames, None, 0)


async def give_up(path: Path) -> None:
    """Returns when none of the command's processes is left."""
    if shim := await _connect(path, protocol.GIVE_UP):
        try:
            await shim.next_frame()
        finally:
            shim.close()


def is_running(path: Path) -> bool:
    with suppress(OSError), connected(path):
        return True
    return False


async def is_recoverable(path: Path) -> bool:
    """Whether the command runs, or left all its frames: a loss of power can cut the file short."""
    if is_running(path):
        return True
    shim, kind = await find(path), b""
    while shim and (frame := await shim.next_frame()):
        kind = frame[0]
    return kind == protocol.ENDED


def _spawn(requests: socket.socket) -> None:
    """The event loop must not own the process, or it would kill it or wait for it at a stop."""
    process = subprocess.Popen(
        _FORK_SERVER,
        stdin=requests.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"LC_CTYPE": "C.UTF-8", "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()


async def _connect(path: Path, first_byte: bytes) -> Connection | None:
    try:
        with connected(path) as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
            connection.send(first_byte)
            ours = connection.dup()
    except OSError:
        return None
    return Connection(*await asyncio.open_unix_connection(sock=ours), _PEER.unpack(peer)[0])
