"""Tells whether a reply failed after its status was sent, as a model server's stream can."""

import json
import re
from typing import Any

ERROR = "error in the reply"
CUT_SHORT = "stream cut short"

_EVENTS, _LINES, _DOCUMENT = "server-sent events", "lines of JSON", "one document"
_FRAMING_OF = {
    "text/event-stream": _EVENTS,
    **dict.fromkeys(("application/x-ndjson", "application/ndjson"), _LINES),
    **dict.fromkeys(("application/jsonl", "application/x-jsonl", "application/jsonlines"), _LINES),
}
# Servers also send streams under these types. The last is what a missing type reads as.
_VAGUE_TYPES = ("application/json", "text/plain", "application/octet-stream")
_STARTS_WITH_EVENT = re.compile(rb"(?:event: ?[\w.-]{1,100}\r?\n)?data: ?\{")
_STARTS_WITH_LINES = re.compile(rb"\{[^\n]*\}\r?\n\s*\{")
_BATCH_BYTES = 2**16
# An event of more than this holds data, such as an image, and is passed over.
_MAX_EVENT_BYTES = 2**20
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Body:
    """Takes a reply's body in pieces of any size, and holds only a bounded part of it."""

    def __init__(self, content_type: str) -> None:
        self._content_type = content_type
        self._framing = ""
        self._unread = bytearray()
        self._batch_bytes = _BATCH_BYTES
        self._is_in_long_line = False
        # The data of the server-sent event that is being read.
        self._data = bytearray()
        self._data_lines = 0
        self._stream = _Stream()

    def read(self, chunk: bytes) -> None:
        if self._framing == _DOCUMENT:
            return
        self._unread += chunk
        if len(self._unread) > self._batch_bytes:
            self._read_whole_lines()
            if len(self._unread) > _MAX_EVENT_BYTES:
                self._stream.pass_over()
                self._unread, self._is_in_long_line = bytearray(), True
            self._batch_bytes = len(self._unread) + _BATCH_BYTES

    def failure(self) -> str:
        """The kind of error once the body has ended, or nothing for a success."""
        self._read_whole_lines()
        rest = bytes(self._unread)
        if self._framing == _DOCUMENT:
            is_suspect = self._content_type in _VAGUE_TYPES and b"error" in rest
            return ERROR if is_suspect and is_error(_parsed(rest)) else ""
        is_torn = False
        if rest.strip() and not self._is_in_long_line:
            self._read_line(rest)
            # Some servers leave out the last line break, so a whole value will do without one.
            value = rest.removeprefix(b"data:").strip()
            is_torn = not rest.endswith(b"\r") and value != b"[DONE]" and _parsed(value) is None
        is_torn |= self._data.startswith(b"{") and _parsed(self._data) is None
        self._end_event()
        if self._stream.has_failed:
            return ERROR
        return CUT_SHORT if is_torn or not self._stream.is_complete else ""

    def _read_whole_lines(self) -> None:
        if not self._framing:
            self._unread = self._unread.removeprefix(_BYTE_ORDER_MARK)
            self._framing = _framing(self._content_type, bytes(self._unread).lstrip())
        if self._framing == _DOCUMENT:
            return
        # A CR at the very end may be the first half of a CRLF.
        end = max(self._unread.rfind(b"\n"), self._unread.rfind(b"\r", 0, -1)) + 1
        lines = bytes(self._unread[:end]).splitlines()
        del self._unread[:end]
        for line in lines[self._is_in_long_line :]:
            self._read_line(line)
        self._is_in_long_line &= not lines

    def _read_line(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        if not line.strip():
            self._end_event()
        # An error may also come as bare JSON amid server-sent events.
        elif self._framing == _LINES or line.startswith(b"{"):
            self._stream.take(line)
        # llama.cpp has a field of its own for errors.
        elif field == b"error" or (field, value.strip()) == (b"event", b"error"):
            self._stream.has_failed = True
        elif field == b"data":
            # A server that leaves out the blank lines has a whole value in each line.
            if self._data_lines == 1 and isinstance(_parsed(self._data), dict):
                self._end_event()
            self._data_lines += 1
            if len(self._data) < _MAX_EVENT_BYTES:
                self._data += value.strip() + b"\n"

    def _end_event(self) -> None:
        if self._data:
            self._stream.take(bytes(self._data))
            self._data, self._data_lines = bytearray(), 0


class _Stream:
    """Follows a stream's messages. Where they are of a known API, it must end as that API does."""

    def __init__(self) -> None:
        self.has_failed = False
        self._has_message = False
        # Whether each answer has ended, by its number. Only OpenAI's API gives several.
        self._has_ended: dict[int, bool] = {}

    @property
    def is_complete(self) -> bool:
        return self._has_message and all(self._has_ended.values())

    def pass_over(self) -> None:
        """A message that is not read may have been the last."""
        self._has_message = True
        self._has_ended.clear()

    def take(self, text: bytes) -> None:
        if text.strip() == b"[DONE]":
            self.pass_over()
            return
        self._has_message, message = True, _parsed(text)
        self.has_failed |= is_error(message) or text.startswith(b"[ERROR]")
        match message:
            case {"choices": list(choices)}:
                for choice in choices:
                    if isinstance(choice, dict) and isinstance(n := choice.get("index", 0), int):
                        self._has_ended[n] = bool(
                            self._has_ended.get(n) or choice.get("finish_reason")
                        )
            # Ollama's two APIs, and llama.cpp's own.
            case (
                {"done": bool(is_last), "response": _}
                | {"done": bool(is_last), "message": dict()}
                | {"stop": bool(is_last), "content": _}
            ):
                self._has_ended[0] = is_last
            # TGI.
            case {"token": dict(), "generated_text": whole_text}:
                self._has_ended[0] = whole_text is not None
            # Anthropic's Messages and OpenAI's Responses.
            case {"type": "message_start" | "response.created"}:
                self._has_ended[0] = False
            case {"type": "message_stop" | "response.completed" | "response.incomplete"}:
                self._has_ended[0] = True
            case {"done": True} | {"stop": True}:
                self._has_ended[0] = True


def _framing(content_type: str, start: bytes) -> str:
    if content_type in _VAGUE_TYPES:
        if _STARTS_WITH_EVENT.match(start):
            return _EVENTS
        if _STARTS_WITH_LINES.match(start) and _parsed(start.partition(b"\n")[0]):
            return _LINES
    return _FRAMING_OF.get(content_type, _DOCUMENT)


def is_error(message: Any) -> bool:
    """Only the message's own fields count, and never the text or the figures that it carries."""
    match message:
        case {"error": str() | dict() | True as error} if error:
            return True
        case {"object": "error"} | {"status": "error"} | {"type": "error" | "response.failed"}:
            return True
        # GraphQL, and APIs like it.
        case {"errors": [{"message": str()}, *_]}:
            return True
        case {"choices": list(choices)}:
            return any(
                isinstance(choice, dict) and choice.get("finish_reason") in ("error", "abort")
                for choice in choices
            )
    return False


def _parsed(text: bytes | bytearray) -> Any:
    try:
        return json.loads(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
