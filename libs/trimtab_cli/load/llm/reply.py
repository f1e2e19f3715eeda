"""Reads a streamed reply of OpenAI's chat or completions API, and times its tokens."""

from dataclasses import dataclass
from typing import Any

import rapidjson

from trimtab_cli.load.bodies import CUT_SHORT, ERROR, is_error

MALFORMED = "malformed reply"
NO_TOKENS = "no tokens in the reply"
NOT_A_STREAM = "reply is not a stream"
_MAX_EVENT_BYTES = 2**22
# vLLM has renamed `reasoning_content` to `reasoning`, and some versions send both.
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")


@dataclass(slots=True, eq=False)
class Reply:
    """What is known of a request so far. Times are readings of one clock, in seconds."""

    # When the request was due, which is where its latencies start.
    due: float
    sent: float = 0.0
    first_token: float | None = None
    last_token: float = 0.0
    ended: float | None = None
    longest_pause: float = 0.0
    # The messages that carried text. Each holds one token or more.
    chunks: int = 0
    # A special token, or a part of a character, comes as a message with empty text.
    blanks: int = 0
    characters: int = 0
    first_characters: int = 0
    # The server's own counts, where it gives them.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    # The kind of failure, and the server's words for it.
    error: str = ""
    detail: str = ""
    status: int = 0

    @property
    def tokens(self) -> int:
        return self.completion_tokens or self.chunks

    @property
    def progress(self) -> int:
        """The messages so far that stood for tokens. Unlike usage, it grows as they arrive."""
        return self.chunks + self.blanks

    def latencies(self, now: float) -> dict[str, float]:
        """The latencies by name. For a request under way, the least that they can turn out."""
        end = now if self.ended is None else self.ended
        first = end if self.first_token is None else self.first_token
        found = {"ttft": first - self.due, "e2e": end - self.due}
        if self.ended is not None and self.last_token > first:
            found["itl"] = (self.last_token - first) / max(self.tokens - self._first_tokens, 1)
        return found

    @property
    def _first_tokens(self) -> int:
        """The tokens of the first chunk, which took no part of the time after it."""
        by_length = round(self.tokens * self.first_characters / max(self.characters, 1))
        return max(1, min(by_length, self.tokens - self.progress + 1))


class EventReader:
    """Takes server-sent events in pieces of any size, and fills in a `Reply`."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._unread = b""
        # The lines so far of an event whose JSON takes several.
        self._data = b""
        self._has_events = False
        self._finished: float | None = None
        self.is_done = False

    def read(self, piece: bytes, now: float) -> None:
        lines = (self._unread + piece).splitlines(keepends=True)
        # A CR at the very end may be the first half of a CRLF.
        self._unread = b"" if not lines or lines[-1].endswith(b"\n") else lines.pop()
        for line in lines:
            if line.startswith(b"data:"):
                self._read_data(line[5:], now)
            elif self._data or not line.isspace():
                self._read_other(line, now)
        if len(self._unread) + len(self._data) > _MAX_EVENT_BYTES:
            self._fail(MALFORMED)

    def close(self, now: float) -> None:
        """The body has ended. Some servers leave out `[DONE]`, and others `finish_reason`."""
        reply = self._reply
        if self._unread:
            self.read(b"\n", now)
        if not self._has_events:
            self._fail(NOT_A_STREAM)
        elif self._data or (self._finished is None and not self.is_done):
            self._fail(CUT_SHORT)
        elif not reply.tokens:
            self._fail(NO_TOKENS)
        reply.ended = now if reply.error else max(self._finished or 0, reply.last_token) or now

    def _read_other(self, line: bytes, now: float) -> None:
        field, _, value = line.partition(b":")
        if line.isspace():
            self._fail(MALFORMED)
        elif field == b"\xef\xbb\xbfdata":
            self._read_data(value, now)
        # Older versions of llama.cpp have a field of their own for errors.
        elif field == b"error" or (field, value.strip()) == (b"event", b"error"):
            self._fail(ERROR, value)
        elif line.startswith(b"{") and is_error(parsed(line)):
            self._fail(ERROR, line)

    def _read_data(self, data: bytes, now: float) -> None:
        self._has_events = True
        data, self._data = self._data + data, b""
        message = parsed(data)
        if isinstance(message, dict):
            if is_error(message):
                self._fail(ERROR, data)
            else:
                self._read_message(message, now)
        elif data.strip() == b"[DONE]":
            self.is_done = True
        elif data.lstrip().startswith(b"[ERROR]"):
            self._fail(ERROR, data)
        elif data.lstrip().startswith(b"{"):
            self._data = data

    def _read_message(self, message: dict[str, Any], now: float) -> None:
        try:
            for choice in message.get("choices") or ():
                text = _text(choice)
                if choice.get("finish_reason"):
                    self._finished = now
                if text:
                    self._add_text(len(text), now)
                elif text == "" and self._reply.chunks and self._finished is None:
                    self._reply.blanks += 1
                    self._reply.last_token = now
            if usage := message.get("usage"):
                self._read_usage(usage)
        except (AttributeError, TypeError, ValueError, OverflowError):
            self._fail(MALFORMED)

    def _add_text(self, characters: int, now: float) -> None:
        reply = self._reply
        if reply.first_token is None:
            reply.first_token, reply.first_characters = now, characters
        elif now - reply.last_token > reply.longest_pause:
            reply.longest_pause = now - reply.last_token
        reply.last_token = now
        reply.chunks += 1
        reply.characters += characters

    def _read_usage(self, usage: dict[str, Any]) -> None:
        """A server that reports usage in every chunk gives running totals."""
        reply = self._reply
        reply.prompt_tokens = max(reply.prompt_tokens, int(usage.get("prompt_tokens") or 0))
        counted = int(usage.get("completion_tokens") or 0)
        reply.completion_tokens = max(reply.completion_tokens, counted)
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            reply.cached_tokens = int(cached)

    def _fail(self, error: str, body: bytes = b"") -> None:
        if not self._reply.error:
            self._reply.error, self._reply.detail = error, error_message(body)


def _text(choice: dict[str, Any]) -> str | None:
    """What a chunk adds to the reply, be it the answer, reasoning or a call to a tool."""
    if (delta := choice.get("delta")) is None:
        return choice.get("text")
    for name in _TEXT_FIELDS:
        if text := delta.get(name):
            return str(text)
    if calls := delta.get("tool_calls"):
        functions = [call.get("function") or {} for call in calls]
        return "".join(f"{f.get('name') or ''}{f.get('arguments') or ''}" for f in functions)
    return "" if delta.get("content") == "" else None


def error_message(body: bytes) -> str:
    """The words in an error's body, wherever this server puts them."""
    match parsed(body):
        case (
            {"error": {"message": str(text)}}
            | {"message": str(text)}
            | {"error": str(text)}
            | {"detail": str(text)}
        ):
            return text
    return body.decode(errors="replace").strip()


def parsed(data: bytes) -> Any:
    try:
        # A token may end in the middle of a character.
        return rapidjson.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
