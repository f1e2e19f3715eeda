"""Two shortcuts through grpclib and h2, which together halve what they spend on a small call.

Both rest on those libraries' insides, so this is the module to check when either is upgraded.
Whatever is out of the ordinary is left to them.
"""

import asyncio
import struct
from collections.abc import Iterable
from typing import Any

import hpack
from grpclib.protocol import Connection, H2Protocol
from grpclib.server import Server, Stream
from h2.connection import ConnectionState
from h2.stream import StreamInputs, StreamState

# A frame's length in 24 bits with its type in 8, its flags and its stream.
_FRAME = struct.Struct(">IBI")
_DATA, _HEADERS = 0, 1
_END_STREAM, _END_HEADERS = 1, 4
# Whether a message is compressed, and its length.
_MESSAGE = struct.Struct(">?I")
_REPLY_INPUTS = (
    StreamInputs.SEND_HEADERS,
    StreamInputs.SEND_DATA,
    StreamInputs.SEND_HEADERS,
    StreamInputs.SEND_END_STREAM,
)


def _constant_block(headers: dict[str, str]) -> bytes:
    """One that neither uses nor changes a connection's table of headers."""
    never_indexed = [hpack.NeverIndexedHeaderTuple(*header) for header in headers.items()]
    return hpack.Encoder().encode(never_indexed, huffman=False)


_OPENING = _constant_block({":status": "200", "content-type": "application/grpc+proto"})
_SUCCESS = _constant_block({"grpc-status": "0"})


class UnaryCall:
    """All that a generated unary method needs of its stream. It sends a reply in one piece."""

    def __init__(self, stream: Stream[Any, Any]) -> None:
        self._call = stream
        self._stream = stream._stream
        self.recv_message = stream.recv_message

    async def send_message(self, message: Any) -> None:
        call = self._call
        body = call._codec.encode(message, call._send_type)
        if self._send_whole(_MESSAGE.pack(False, len(body)) + body):
            call._send_trailing_metadata_done = True
        else:
            await call.send_message(body)

    def _send_whole(self, data: bytes) -> bool:
        stream, connection = self._stream, self._stream._h2_connection
        state = connection.streams.get(stream.id or 0)
        if (
            state is None
            or state.state_machine.state is not StreamState.HALF_CLOSED_REMOTE
            or connection.state_machine.state is not ConnectionState.SERVER_OPEN
            or connection.encoder.header_table.resized
            or len(data) > connection.max_outbound_frame_size
            or len(data) > connection.local_flow_control_window(state.stream_id)
            or not stream.connection.write_ready.is_set()
            or stream.connection.is_closing()
        ):
            return False
        for each in _REPLY_INPUTS:
            state.state_machine.process_input(each)
        connection.outbound_flow_control_window -= len(data)
        number = state.stream_id
        frames = (
            _FRAME.pack(len(_OPENING) << 8 | _HEADERS, _END_HEADERS, number),
            _OPENING,
            _FRAME.pack(len(data) << 8 | _DATA, 0, number),
            data,
            _FRAME.pack(len(_SUCCESS) << 8 | _HEADERS, _END_HEADERS | _END_STREAM, number),
            _SUCCESS,
        )
        # Behind whatever h2 has to send. Replies that are ready together then share one write.
        connection._data_to_send += b"".join(frames)
        asyncio.get_running_loop().call_soon(_flush, stream.connection)
        return True


def _flush(connection: Connection) -> None:
    if not connection.is_closing():
        connection.flush()


class QuickServer(Server):
    """Does not decode a call's headers again if they are those of the call before."""

    def _protocol_factory(self) -> H2Protocol:
        usual = super()._protocol_factory()
        return _Protocol(usual.handler, usual.config, usual.h2_config)


class _Protocol(H2Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        connection = self.connection._connection
        connection.decoder = _RememberingDecoder(connection.decoder.max_header_list_size)


class _RememberingDecoder(hpack.Decoder):
    _last: tuple[bytes, Iterable[hpack.HeaderTuple]] | None = None

    def decode(self, data: bytes, raw: bool = False) -> Iterable[hpack.HeaderTuple]:
        if self._last is not None and self._last[0] == data:
            return self._last[1]
        headers = super().decode(data, raw)
        # Each such byte refers to a whole entry of the table, and so leaves the table as it is.
        self._last = (data, headers) if all(0x80 < byte < 0xFF for byte in data) else None
        return headers
