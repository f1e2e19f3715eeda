"""A probe's connection to its uplink: lines of JSON on a Unix socket in the abstract namespace."""

import json
import os
import select
import socket
import struct
from collections.abc import Iterator
from typing import Any

# The launcher's socket, where the command that it runs can find it.
UPLINK_VARIABLE = "TRIMTAB_UPLINK"

Message = dict[str, Any]
_CREDENTIALS = struct.Struct("iII")


def address_of(name: str) -> str:
    return f"\0trimtab-{name}"


def name_within(pid: int) -> str:
    """The name of the uplink that a rank without a launcher runs in a thread."""
    return f"{os.getuid()}-{pid}"


def is_trusted(peer: Any) -> bool:
    """An abstract socket has no permissions, so each end checks who the other is."""
    packed = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)[1] in (0, os.geteuid())


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def listen(name: str) -> socket.socket:
    return socket.create_server(address_of(name), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def connect(name: str) -> socket.socket | None:
    peer = socket.socket(socket.AF_UNIX)
    # A launcher that is stopped, with its queue full, must not hold the job up.
    peer.setblocking(False)
    if peer.connect_ex(address_of(name)) == 0 and is_trusted(peer):
        return peer
    peer.close()
    return None


class Channel:
    """Its methods raise OSError once the uplink has gone."""

    def __init__(self, peer: socket.socket) -> None:
        peer.setblocking(True)
        self._peer = peer
        self._poll = select.poll()
        self._poll.register(peer, select.POLLIN)
        self._received = b""

    def send(self, message: Message) -> None:
        self._peer.sendall(encode(message), socket.MSG_NOSIGNAL)

    def wait(self, seconds: float) -> bool:
        """Sleep, unless there is something to receive."""
        return bool(self._poll.poll(max(0.0, seconds) * 1000))

    def receive(self) -> Iterator[Message]:
        if not (data := self._peer.recv(2**16)):
            raise ConnectionResetError
        *lines, self._received = (self._received + data).split(b"\n")
        return map(json.loads, lines)

    def close(self) -> None:
        self._peer.close()
