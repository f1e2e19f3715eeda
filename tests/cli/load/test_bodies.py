"""Replies whose status is 200, and which may have failed all the same."""

import gzip
import json
import tracemalloc

import pytest

from trimtab_cli.load.bodies import CUT_SHORT, ERROR, Body

SSE, NDJSON, JSON = "text/event-stream", "application/x-ndjson", "application/json"


def events(*messages):
    return "".join(f"data: {m if isinstance(m, str) else json.dumps(m)}\n\n" for m in messages)


def lines(*messages):
    return "".join(f"{json.dumps(message)}\n" for message in messages)


def chunk(finish=None, index=0, text="a"):
    return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish}]}


OLLAMA = {"response": "a", "done": False}
TGI = {"token": {"text": "a"}, "generated_text": None}
LLAMA = {"content": "a", "stop": False}
TRITON = {"model_name": "m", "text_output": "a"}
TALK = 'event: error\ndata: {"error": "x"}'
CASES = [
    (JSON, json.dumps({"status": "error", "message": "out of memory"}), ERROR),
    (JSON, json.dumps({"data": None, "errors": [{"message": "no model"}]}), ERROR),
    (JSON, json.dumps({"text": "a", "errors": []}), ""),
    (SSE, events("a", "[ERROR] out of memory"), ERROR),
    (SSE, events(chunk(), {"error": {"message": "oom", "code": 500}}, "[DONE]"), ERROR),
    (SSE, events(chunk(), {"object": "error", "message": "oom"}, "[DONE]"), ERROR),
    (SSE, events(chunk(), chunk("abort"), "[DONE]"), ERROR),
    (SSE, events(TGI, {"error": "overloaded", "error_type": "overloaded"}), ERROR),
    (SSE, events(TRITON, {"error": "no memory"}, TRITON), ERROR),
    (SSE, events(LLAMA) + 'error: {"code":500,"message":"context"}\n\n', ERROR),
    (SSE, events("a") + "event:error\ndata: it broke\n\n", ERROR),
    (SSE, 'data: {\ndata:  "error": "x"\ndata: }\n\n', ERROR),
    (SSE, 'data: {"a": 1}\ndata: {"error": "x"}\n', ERROR),
    (SSE, events(TRITON) + '{"error": "x"}', ERROR),
    (SSE, events({"type": "response.created"}, {"type": "response.failed"}), ERROR),
    (NDJSON, lines(OLLAMA, {"error": "the runner has stopped"}), ERROR),
    (JSON, lines(OLLAMA, {"error": "the runner has stopped"}), ERROR),
    ("text/plain", events(TRITON, {"error": "x"}), ERROR),
    (JSON, json.dumps({"error": {"message": "x"}}, indent=1), ERROR),
    (SSE, "", CUT_SHORT),
    (SSE, ": ping\n\n", CUT_SHORT),
    (SSE, events(chunk(), chunk()), CUT_SHORT),
    (SSE, events(chunk(index=1), chunk("stop")), CUT_SHORT),
    (SSE, events(TGI), CUT_SHORT),
    (SSE, events(LLAMA), CUT_SHORT),
    (SSE, events({"type": "message_start"}, {"type": "ping"}), CUT_SHORT),
    (SSE, events(TRITON, TRITON)[:-6], CUT_SHORT),
    (NDJSON, lines(OLLAMA, OLLAMA), CUT_SHORT),
    (NDJSON, lines(TRITON, TRITON)[:-6], CUT_SHORT),
    (SSE, events(chunk(text=TALK), chunk("length"), {"choices": [], "usage": {}}, "[DONE]"), ""),
    (SSE, events(chunk(), chunk("stop")), ""),
    (SSE, events(chunk()) + "data: [DONE]", ""),
    (SSE, events(TGI, TGI | {"generated_text": ""}), ""),
    (SSE, events(LLAMA, LLAMA | {"stop": True}), ""),
    (SSE, events({"type": "message_start"}, {"type": "message_stop"}), ""),
    (SSE, ": error\n\nevent: error_rate\n" + events("error: none", TRITON | {"error": None}), ""),
    (NDJSON, lines(OLLAMA | {"response": TALK}, OLLAMA | {"done": True}).rstrip(), ""),
    (NDJSON, lines({"task": "a", "done": False}, {"result": {"error": "typo"}}), ""),
    (JSON, json.dumps(OLLAMA), ""),
    (JSON, json.dumps({"error": 0.03, "label": "error"}), ""),
    (JSON, '{"found": [\n{"error": "typo"}\n]}', ""),
    ("text/plain", "error: is what a compiler prints\n" + TALK, ""),
    ("text/html", '{"error": "x"}', ""),
]


def failure(content_type, content, size):
    body = Body(content_type)
    for start in range(0, len(content), size):
        body.read(content[start : start + size])
    return body.failure()


@pytest.mark.parametrize(("content_type", "text", "expected"), CASES)
def test_a_body_is_judged_alike_however_it_arrives(content_type, text, expected):
    for line_end in ["\n", "\r\n", *["\r"] * (content_type == SSE)]:
        for size in (1, 1000):
            assert failure(content_type, text.replace("\n", line_end).encode(), size) == expected


@pytest.mark.parametrize(("end", "expected"), [("[DONE]", ""), ({"error": "x"}, ERROR)])
def test_a_long_stream_is_read_to_its_end_in_bounded_memory(end, expected):
    content = events(*[chunk()] * 2000, {"image": "x" * 2**24}, chunk(), end).encode()
    tracemalloc.start()
    try:
        assert failure(SSE, content, 4099) == expected
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.server
def test_failed_streams_count_as_errors_even_when_compressed(load, server):
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {SSE}; charset=utf-8\r\nContent-Encoding: gzip\r\n"
    bodies = [events(chunk(), end) for end in ("[DONE]", {"error": "x"}, chunk())]
    replies = [
        f"{head}Connection: close\r\n\r\n".encode() + gzip.compress(b.encode()) for b in bodies
    ]
    server.respond = lambda number: replies[number % 3]
    result = load(server.url, "--rate", 20, "--duration", "1s", "--json")
    assert set(result["errors"]) == {ERROR, CUT_SHORT}
    assert result["metrics"]["within_limit"] == 0
