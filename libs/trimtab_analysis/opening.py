"""Opens a file that may be gzipped, measures it before any is kept, and checks its records."""

import gzip
import io
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import encoding_of
from trimtab_core.units import format_bytes

_HEAD_CHARACTERS = 4096
_PIECE_BYTES = 2**20
# The errors that code raises when it is given JSON of the wrong shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class Limits(NamedTuple):
    """The most that a file may hold once it is unpacked."""

    bytes: int
    lines: int
    # Commas and opening brackets, which decide the memory that parsing JSON takes.
    values: int
    cure: str


def measure(file: Path, most: Limits) -> int:
    """The file's size unpacked. Raises if it is past a limit."""
    size = lines = values = 0
    with _unpacked(file) as stream:
        while piece := stream.read(_PIECE_BYTES):
            size += len(piece)
            lines += max(map(piece.count, b"\r\n"))
            values += sum(map(piece.count, b",[{"))
            for is_over, limit in (
                (size > most.bytes, f"{format_bytes(most.bytes)} of text"),
                (lines > most.lines, f"{most.lines:,} lines"),
                (values > most.values, f"{most.values:,} values"),
            ):
                if is_over:
                    raise InvalidInputError(f"{file}: over {limit}; {most.cure}")
    return size


@contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    with _unpacked(file) as stream:
        yield io.TextIOWrapper(stream, encoding_of(stream.peek(4)), "replace")


def content(file: Path, most: int) -> bytes:
    with _unpacked(file) as stream:
        return stream.read(most)


def head(file: Path) -> str:
    with open_text(file) as text:
        return text.read(_HEAD_CHARACTERS).lstrip()


@contextmanager
def _unpacked(file: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """Whatever goes wrong in reading becomes an error that names the file."""
    try:
        if file.exists() and not file.is_file():
            raise InvalidInputError(f"{file}: is not a plain file; save the trace to one")
        with file.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InvalidInputError(f"{file}: is cut short or damaged; fetch it again") from None
    except OSError as error:
        raise InvalidInputError(f"{file}: cannot be read: {error.strerror}") from None


def fault_in(record: Any, *, texts: Iterable[str] = (), numbers: Iterable[str] = ()) -> str:
    """Says what is wrong with a record. Empty if nothing is."""
    if not isinstance(record, dict):
        return f"{record!r:.40} must be an object"
    for name in numbers:
        value = record.get(name)
        if not isinstance(value, int | float) or not -math.inf < value < math.inf:
            return _wanted(record, name, "a finite number")
    for name in texts:
        if not isinstance(record.get(name), str):
            return _wanted(record, name, "text")
    return ""


def _wanted(record: dict[str, Any], name: str, kind: str) -> str:
    if record.get(name) is None:
        return f"{name} is missing"
    return f"{name} is {record[name]!r:.40}, and must be {kind}"
