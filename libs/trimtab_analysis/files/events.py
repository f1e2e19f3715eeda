"""Streams the events of a file in the Trace Event format, so that none has to be kept."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import rapidjson

from trimtab_analysis.opening import MALFORMED, fault_in, open_text
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_bytes

Event = dict[str, Any]
_Sink = TypeVar("_Sink", bound=Callable[[Event], None])

_MOST_BYTES = 2**32
_MOST_EVENTS = 30_000_000
# One event, or what lies between two, is held in memory whole. Values are commas and brackets.
_MOST_BYTES_AT_ONCE = 2**28
_MOST_VALUES_AT_ONCE = 2_000_000
_PIECE = 2**18
_LONGEST_ESCAPE = len(r"\ud83d\ude00")

# What PyTorch has written that is not JSON: control characters in names, the backslashes of
# Windows paths, and values that are missing or are bare words.
_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_BACKSLASH = re.compile(
    rb'(\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    rb"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))|\\"
)
_NO_VALUE = re.compile(rb'": (?:-?inf|-?nan|N/A|)(?= *[,}])')


def read(file: Path, new_sink: Callable[[], _Sink]) -> tuple[_Sink, dict[str, Any]]:
    """Gives each event to a new sink. Returns that, and the keys beside `traceEvents`."""
    if file.stat().st_size > _MOST_BYTES:
        raise _too_large(file, f"{format_bytes(_MOST_BYTES)} of text")
    try:
        return _parse(file, new_sink(), mends=False)
    except rapidjson.JSONDecodeError:
        pass  # Mending would slow every sound file, so only one that needs it is read again.
    try:
        return _parse(file, new_sink(), mends=True)
    except rapidjson.JSONDecodeError as error:
        raise InvalidInputError(
            f"{file}: is not whole JSON ({error}); fetch it or trace it again"
        ) from None


def _parse(file: Path, sink: _Sink, *, mends: bool) -> tuple[_Sink, dict[str, Any]]:
    count = 0

    class Decoder(rapidjson.Decoder):
        def end_object(self, found: Event) -> Event | None:
            """What this returns takes the object's place in the document."""
            nonlocal count
            if "ph" not in found:
                return found
            count += 1
            try:
                sink(found)
            except InvalidInputError:
                raise
            except MALFORMED as error:
                raise InvalidInputError(f"{file}, event {count}: {_fault(found, error)}") from None
            return None

    decode = Decoder(
        number_mode=rapidjson.NM_NATIVE | rapidjson.NM_NAN,
        parse_mode=rapidjson.PM_TRAILING_COMMAS,
    )
    with open_text(file) as text:
        source: Any = _Source(file, text, lambda: count, mends=mends)
        try:
            document = decode(source, chunk_size=_PIECE)
        except RecursionError:
            raise InvalidInputError(f"{file}: is nested too deep to be a trace") from None
    if isinstance(document, list):
        document = {"traceEvents": document}
    if not isinstance(left := document.pop("traceEvents", None), list):
        raise InvalidInputError(
            f"{file}: has no traceEvents; give a file from `trimtab trace export` or torch.profiler"
        )
    for other in filter(None, left):
        if fault := fault_in(other):
            raise InvalidInputError(f"{file}, event {left.index(other) + 1}: {fault}")
    return sink, document


def _fault(event: Event, error: Exception) -> str:
    # Some profilers quote their times, to keep every digit.
    for name in ("ts", "dur"):
        if re.fullmatch(r"-?\d+(\.\d*)?", str(event.get(name))):
            event[name] = float(event[name])
    return fault_in(event, texts=["name"], numbers=["ts", "dur"]) or f"is malformed: {error!r:.200}"


def _too_large(file: Path, limit: str) -> InvalidInputError:
    return InvalidInputError(f"{file}: over {limit}; trace fewer steps")


class _Source:
    """Hands the parser UTF-8, a piece at a time, and stops it at the limits."""

    def __init__(
        self, file: Path, text: IO[str], events: Callable[[], int], *, mends: bool
    ) -> None:
        self._file, self._text, self._events, self._mends = file, text, events, mends
        self._piece = b""
        self._bytes = self._events_before = self._bytes_held = self._values_held = 0

    def read(self, size: int) -> bytes:
        self._check_limits()
        text = self._text.read(size)
        if not self._mends:
            self._piece = text.encode()
            return self._piece
        # What is mended must not be cut in two.
        text += self._text.readline(size)
        while "\\" in text[-_LONGEST_ESCAPE:] and len(text) < 3 * size:
            if not (more := self._text.read(_LONGEST_ESCAPE)):
                break
            text += more
        piece = _BACKSLASH.sub(lambda found: found[1] or b"/", text.encode().translate(_CONTROLS))
        self._piece = _NO_VALUE.sub(b'": null', piece)
        return self._piece

    def _check_limits(self) -> None:
        """Counts the piece that the parser has just been through."""
        self._bytes += len(self._piece)
        if (events := self._events()) > self._events_before:
            self._events_before, self._bytes_held, self._values_held = events, 0, 0
        else:
            self._bytes_held += len(self._piece)
            self._values_held += sum(map(self._piece.count, b",[{"))
        if self._bytes > _MOST_BYTES:
            raise _too_large(self._file, f"{format_bytes(_MOST_BYTES)} of text")
        if events > _MOST_EVENTS:
            raise _too_large(self._file, f"{_MOST_EVENTS:,} events")
        if self._bytes_held > _MOST_BYTES_AT_ONCE or self._values_held > _MOST_VALUES_AT_ONCE:
            raise InvalidInputError(
                f"{self._file}: over {format_bytes(_MOST_BYTES_AT_ONCE)} or "
                f"{_MOST_VALUES_AT_ONCE:,} values with no event; give a trace"
            )
