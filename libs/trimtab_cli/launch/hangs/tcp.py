"""The bytes that each TCP socket has moved. /proc counts none that go by `send` or `recv`.

This is the query that `ss --info` makes; see sock_diag(7).
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_AND_DUMP = 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED, _CLOSE_WAIT, _LISTEN = 1, 8, 10
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
# Of `inet_diag_msg`: the state, the two ports, the bytes not yet read and the inode.
_SOCKET = struct.Struct("=xB2x2s2s48xI8xI")
_ATTRIBUTE = struct.Struct("=HH")
# Of `tcp_info`: the bytes acknowledged and received.
_TOTALS = struct.Struct("=120xQQ")


class Socket(NamedTuple):
    ports: tuple[int, int]
    is_listening: bool
    moved_bytes: int


def read_sockets() -> dict[int, Socket]:
    """By inode. Empty where the kernel does not tell."""
    found: dict[int, Socket] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):
            found.update(map(_parsed, _answers(family)))
    return found


def _answers(family: int) -> Iterator[bytes]:
    states = 1 << _ESTABLISHED | 1 << _CLOSE_WAIT | 1 << _LISTEN
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    header = _HEADER.pack(
        _HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_AND_DUMP, 0, 0
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(header + request)
        while data := kernel.recv(2**16):
            start = 0
            while start < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, start)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield data[start + _HEADER.size : start + length]
                start += _aligned(length)


def _parsed(answer: bytes) -> tuple[int, Socket]:
    state, ours, theirs, unread, inode = _SOCKET.unpack_from(answer)
    moved, start = 0, _SOCKET.size
    while start < len(answer):
        length, kind = _ATTRIBUTE.unpack_from(answer, start)
        if kind == _INET_DIAG_INFO and state != _LISTEN:
            # What the kernel holds for a process that does not read it has not moved.
            moved = sum(_TOTALS.unpack_from(answer, start + _ATTRIBUTE.size)) - unread
        start += _aligned(max(length, _ATTRIBUTE.size))
    return inode, Socket((int.from_bytes(ours), int.from_bytes(theirs)), state == _LISTEN, moved)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
