"""The shortcuts keep to HTTP/2, as judged by h2's own client, which checks every frame."""

import asyncio

import h2.connection
import h2.events
import pytest
from grpclib.const import Cardinality, Handler
from h2.settings import SettingCodes

from tests.support.stack import free_port
from trimtab_runtime.servers.http2 import QuickServer, UnaryCall

FIRST_WINDOW = 65_535


class Bytes:
    __content_subtype__ = "proto"

    def encode(self, message, message_type):
        return message

    decode = encode


class Repeater:
    """Answers with its `word` header, as many times as the request says."""

    def __mapping__(self):
        return {"/test/Repeat": Handler(self.repeat, Cardinality.UNARY_UNARY, bytes, bytes)}

    async def repeat(self, stream):
        call = UnaryCall(stream)
        await call.send_message(stream.metadata["word"].encode() * int(await call.recv_message()))


class Caller:
    """Opens its window only once that is used up, and fails if the server overruns it."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.http = h2.connection.H2Connection()
        self.http.initiate_connection()

    async def call(self, word, times, *, end=True):
        stream, request = self.http.get_next_available_stream_id(), b"%d" % times
        headers = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": "/test/Repeat"}
        headers |= {"content-type": "application/grpc", "te": "trailers", "word": word}
        self.http.send_headers(stream, headers.items())
        self.http.send_data(stream, len(request).to_bytes(5) + request, end_stream=end)
        reply = b""
        while True:
            self.writer.write(self.http.data_to_send())
            received = await asyncio.wait_for(self.reader.read(2**16), 30)
            assert received
            for event in self.http.receive_data(received):
                if isinstance(event, h2.events.ResponseReceived):
                    assert dict(event.headers)[b":status"] == b"200"
                elif isinstance(event, h2.events.DataReceived):
                    reply += event.data
                elif isinstance(event, h2.events.TrailersReceived):
                    assert event.headers == [(b"grpc-status", b"0")]
                    assert event.stream_ended
                    assert int.from_bytes(reply[:5]) == len(reply) - 5
                    return reply[5:].decode()
            if self.http.remote_flow_control_window(stream) == 0:
                self.http.increment_flow_control_window(FIRST_WINDOW)
                self.http.increment_flow_control_window(FIRST_WINDOW, stream)


@pytest.fixture
async def caller():
    server, port = QuickServer([Repeater()], codec=Bytes()), free_port()
    await server.start("127.0.0.1", port)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    yield Caller(reader, writer)
    writer.close()
    server.close()
    await server.wait_closed()


async def test_replies_of_any_size_keep_within_frames_and_windows(caller):
    # More calls than may be open at once, so that a stream that was left open would show.
    for size in [0, 1, *[1000] * 150, 16_379, 16_380, 200_000, 1]:
        assert await caller.call("a", size) == "a" * size


async def test_a_block_of_headers_is_read_again_when_the_table_has_changed(caller):
    # The second "a" and the second "b" are the same bytes: the table's newest entry.
    for word in "aaabbbaab":
        assert await caller.call(word, 1) == word


async def test_a_smaller_table_of_headers_is_confirmed_in_the_next_reply(caller):
    assert await caller.call("a", 1) == "a"
    caller.http.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    assert [await caller.call("a", 1) for _ in range(3)] == ["a"] * 3


async def test_a_request_that_is_left_open_is_answered(caller):
    assert await caller.call("a", 1, end=False) == "a"
    assert await caller.call("b", 1) == "b"
