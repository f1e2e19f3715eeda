"""Streams as each server writes them. Piece `n` arrives at second `n`, counting from 1."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.load.llm.streams import DONE, counts, delta, event, text, usage
from trimtab_cli.load.bodies import CUT_SHORT, ERROR
from trimtab_cli.load.llm.reply import MALFORMED, NO_TOKENS, NOT_A_STREAM, EventReader, Reply

A, B, C = (delta(content=word) for word in ("a", "é", "c"))
ROLE = delta(role="assistant", content="")


def call(**function):
    return delta(tool_calls=[{"index": 0, "function": function}])


def read(*pieces):
    reader = EventReader(reply := Reply(due=0))
    for now, piece in enumerate(pieces, 1):
        reader.read(piece, now)
    reader.close(len(pieces))
    return reply


THREE_TOKENS = {
    "vLLM": [ROLE, A, B, delta("length", content="c"), usage(3), DONE],
    "vLLM reasons": [ROLE, delta(reasoning="a"), B, C + delta("stop"), usage(3), DONE],
    "vLLM goes on past the end": [ROLE, A, delta(content=""), delta(content=""), usage(3), DONE],
    "SGLang": [ROLE, delta(content=None, reasoning_content="a"), B, C + delta("stop"), DONE],
    "llama.cpp": [delta(role="assistant", content=None), A, B, C + delta("length"), usage(3), DONE],
    "llama.cpp completes": [
        b"",
        text("a"),
        text("b"),
        text("c") + text("", "length", usage=counts(3)),
    ],
    "transformers": [delta(role="assistant"), A, B, C + delta("stop"), usage(3)],
    "a tool call": [ROLE, call(name="f"), call(arguments="{"), call(arguments="}"), DONE],
    "running usage": [ROLE, *(text("a", usage=counts(n)) for n in (1, 2, 3)), DONE],
    "keep-alives": [b": ping\n\n", A, b"event: ping\ndata: ping\n\n" + B, C, b":\n\n", DONE],
    "no space": [b"\xef\xbb\xbf" + ROLE, A.replace(b"data: ", b"data:"), B, C, b"data:[DONE]"],
    "several lines": [ROLE, A.replace(b"[", b"[\ndata: "), B, C, DONE],
    "half a character": [ROLE, A, B.replace(b"\xa9", b""), C, DONE],
}


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("server", THREE_TOKENS)
def test_tokens_are_timed_as_each_server_sends_them(server, ending):
    reply = read(*(piece.replace(b"\n", ending) for piece in THREE_TOKENS[server]))
    assert (reply.error, reply.tokens) == ("", 3)
    assert reply.latencies(now=99) == {"ttft": 2, "itl": 1, "e2e": 4}


@settings(deadline=None)
@given(st.sampled_from(list(THREE_TOKENS)), st.integers(1, 200))
def test_it_does_not_matter_where_the_network_cuts(server, size):
    body = b"".join(THREE_TOKENS[server]).replace(b"\n", b"\r\n")
    reply = read(*(body[at : at + size] for at in range(0, len(body), size)))
    assert (reply.error, reply.tokens) == ("", 3)


@pytest.mark.parametrize("first", [1, 4])
def test_several_tokens_in_a_chunk_share_its_time(first):
    four = delta(content=" abc" * 4)
    reply = read(delta(content=" abc" * first), four, four, usage(first + 8), DONE)
    assert reply.tokens == first + 8
    assert reply.latencies(now=9)["itl"] == 0.25


def test_a_stall_shows_as_the_longest_pause():
    assert read(A, B, b"", b"", C, DONE).longest_pause == 3


def test_a_reply_of_one_chunk_has_no_time_between_tokens():
    assert "itl" not in read(ROLE, A, usage(5), DONE).latencies(now=9)


@pytest.mark.parametrize(
    ("pieces", "error", "detail"),
    [
        ([A, event(error={"message": "no room"}), DONE], ERROR, "no room"),
        ([A, event(error="no room")], ERROR, "no room"),
        ([event(object="error", message="no room"), DONE], ERROR, "no room"),
        ([A, b'error: {"message": "no room"}\n\n', DONE], ERROR, "no room"),
        ([b'{"error": {"message": "no room"}}'], ERROR, "no room"),
        ([A, b"event: error\ndata: {}\n\n", DONE], ERROR, None),
        ([A, delta("abort"), usage(1), DONE], ERROR, None),
        ([ROLE, A, B], CUT_SHORT, None),
        ([A, usage(1)], CUT_SHORT, None),
        ([A, B[:20]], CUT_SHORT, None),
        ([A, B[:20] + b"\n\n", DONE], MALFORMED, None),
        ([event(choices=[1]), DONE], MALFORMED, None),
        ([A, event(usage={"completion_tokens": "many"}), DONE], MALFORMED, None),
        ([b"data: " + b"x" * 2**23], MALFORMED, None),
        ([ROLE, DONE], NO_TOKENS, None),
        ([b'{"choices": [{"message": {"content": "a"}}]}'], NOT_A_STREAM, None),
        ([b"<html></html>"], NOT_A_STREAM, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_that_errs_or_ends_early_fails(pieces, error, detail):
    reply = read(*pieces)
    assert reply.error == error
    assert detail in (None, reply.detail)


def test_text_about_errors_is_no_error():
    assert not read(delta(content='data: {"error": "x"}\n\n[DONE]\u2028'), delta("stop")).error
