"""An OpenAI-compatible chat server that runs no model, and sends each token at a known time.

Token `n` leaves `ttft + n * itl` after the request arrived, so a late timer does not add up.
"""

import argparse
import asyncio
import json
import re
from typing import Any, cast

import uvloop

_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _message(**fields: Any) -> bytes:
    head = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1}
    return _chunk(json.dumps({**head, "model": "timed", **fields}))


def _delta(finish_reason: str | None = None, **delta: str) -> bytes:
    return _message(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


_ROLE, _TOKEN = _delta(role="assistant", content=""), _delta(content=" word")
_FINISH = _delta("length")


class _Connection(asyncio.Protocol):
    tokens_sent = 0

    def __init__(self, ttft: float, itl: float) -> None:
        self._ttft, self._itl = ttft, itl
        self._loop = asyncio.get_running_loop()
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        head, has_head, body = self._unread.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if not has_head or (length and len(body) < int(length[1])):
            return
        self._unread = b""
        if not length:
            # The benchmark reads this counter from llama.cpp too.
            text = b"llamacpp:tokens_predicted_total %d\n" % _Connection.tokens_sent
            self._transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text)
            )
            return
        first = self._loop.time() + self._ttft
        request = json.loads(body)
        tokens = request.get("max_tokens") or request["max_completion_tokens"]
        words = len(request["messages"][0]["content"].split())
        usage = {
            "prompt_tokens": words,
            "completion_tokens": tokens,
            "total_tokens": words + tokens,
        }
        ending = _FINISH + _message(choices=[], usage=usage) + _chunk("[DONE]") + b"0\r\n\r\n"
        self._transport.write(_STREAM + _ROLE)
        self._loop.call_at(first, self._send, first, tokens, ending)

    def _send(self, due: float, left: int, ending: bytes) -> None:
        if self._transport.is_closing():
            return
        _Connection.tokens_sent += 1
        self._transport.write(_TOKEN if left > 1 else _TOKEN + ending)
        if left > 1:
            self._loop.call_at(due + self._itl, self._send, due + self._itl, left - 1, ending)


async def _serve(port: int, ttft: float, itl: float) -> None:
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(ttft, itl), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("ttft", type=float, help="seconds to the first token")
    parser.add_argument("itl", type=float, help="seconds between tokens")
    uvloop.run(_serve(**vars(parser.parse_args())))
