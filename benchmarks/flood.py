"""A gRPC client that keeps a number of unary calls in flight, at little cost to the machine.

A full client takes as much CPU as the servers that it measures. h2load does not, but it sends only
one body and does not read gRPC's status.
"""

import asyncio
import struct
import time
from collections.abc import Iterator
from typing import cast

import hpack

from trimtab_core.rpc.discovery import split_address

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FIRST_WINDOW = 2**16 - 1
_LARGE_WINDOW = 2**30
# The length's 24 bits with the type's 8, then the flags and the stream.
_FRAME = struct.Struct(">IBI")
_MESSAGE = struct.Struct(">BI")


class Flood:
    """Any answer but OK ends it with an error, unless calls `may_be_shed`, which are then counted.

    A body must fit one frame of 16 KiB.
    """

    def __init__(
        self,
        address: str,
        route: str,
        *,
        connections: int,
        in_flight: int,
        token: str = "",
        may_be_shed: bool = False,
    ) -> None:
        self.route, self.token, self.may_be_shed = route, token, may_be_shed
        self.shed = 0
        # What each answered call took.
        self.seconds: list[float] = []
        self._address = address
        self._shares = [len(range(first, in_flight, connections)) for first in range(connections)]

    async def send(self, bodies: Iterator[bytes]) -> None:
        async def call(share: int) -> None:
            caller = _Caller(self, bodies, share)
            where = split_address(self._address, "address")
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: caller, *where
            )
            try:
                await caller.finished
            finally:
                transport.close()

        await asyncio.gather(*map(call, filter(None, self._shares)))


class _Caller(asyncio.Protocol):
    def __init__(self, flood: Flood, bodies: Iterator[bytes], share: int) -> None:
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._bodies, self._share, self._flood = bodies, share, flood
        self._next_body = next(bodies, None)
        self._sent_at: dict[int, float] = {}
        self._next_stream = 1
        self._window = _FIRST_WINDOW
        self._unread = b""
        self._decoder = hpack.Decoder()
        # What grpcio sends. After the first call, all are in the server's table.
        headers = {
            ":path": flood.route,
            ":authority": "localhost",
            ":method": "POST",
            ":scheme": "http",
            "content-type": "application/grpc",
            "te": "trailers",
            "grpc-accept-encoding": "identity, deflate, gzip",
            "user-agent": "trimtab-benchmark",
            **({"authorization": f"Bearer {flood.token}"} if flood.token else {}),
        }
        encoder = hpack.Encoder()
        self._first_headers = encoder.encode(headers.items())
        self._later_headers = encoder.encode(headers.items())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        more_window = _frame(_WINDOW_UPDATE, 0, 0, _LARGE_WINDOW.to_bytes(4))
        self._transport.write(_PREFACE + _frame(_SETTINGS, 0, 0, b"") + more_window)
        self._fill()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the server closed the connection")

    def data_received(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while len(data) - at >= _FRAME.size:
            length_and_kind, flags, stream = _FRAME.unpack_from(data, at)
            end = at + _FRAME.size + (length_and_kind >> 8)
            if end > len(data):
                break
            self._read(length_and_kind & 255, flags, stream, data[at + _FRAME.size : end])
            at = end
        self._unread = data[at:]
        self._fill()

    def _read(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _HEADERS:
            headers = {each[0]: each[1] for each in self._decoder.decode(payload, raw=True)}
            if not flags & _END_STREAM:
                return
            sent_at = self._sent_at.pop(stream)
            if headers.get(b"grpc-status") == b"0":
                self._flood.seconds.append(time.perf_counter() - sent_at)
            elif self._flood.may_be_shed and headers[b"grpc-message"].startswith(b"overloaded"):
                self._flood.shed += 1
            else:
                self._fail(f"a call failed with {headers}")
        elif kind == _WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(payload)
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind == _GO_AWAY or (kind not in (_DATA, _WINDOW_UPDATE) and stream in self._sent_at):
            self._fail(f"the server sent a frame of type {kind}: {payload!r}")

    def _fill(self) -> None:
        frames = []
        while (body := self._next_body) is not None and len(self._sent_at) < self._share:
            message = _MESSAGE.pack(0, len(body)) + body
            if len(message) > self._window:
                break
            stream = self._next_stream
            headers = self._first_headers if stream == 1 else self._later_headers
            frames.append(_frame(_HEADERS, _END_HEADERS, stream, headers))
            frames.append(_frame(_DATA, _END_STREAM, stream, message))
            self._sent_at[stream] = time.perf_counter()
            self._window -= len(message)
            self._next_stream += 2
            self._next_body = next(self._bodies, None)
        self._transport.write(b"".join(frames))
        if self._next_body is None and not self._sent_at and not self.finished.done():
            self.finished.set_result(None)

    def _fail(self, reason: str) -> None:
        if not self.finished.done():
            self.finished.set_exception(ConnectionError(reason))


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload
