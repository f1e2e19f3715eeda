"""Opens text that may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trimtab.errors import InvalidInputError

# What comes of using JSON that has not the shape it should.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_HEAD_CHARACTERS = 4096


@contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    """Whatever goes wrong in reading becomes an error that names the file."""
    try:
        if file.exists() and not file.is_file():
            raise InvalidInputError(f"{file}: is not a plain file; save the trace to one")
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            is_wide = stream.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
            yield io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InvalidInputError(f"{file}: is cut short or damaged; fetch it again") from None
    except OSError as error:
        raise InvalidInputError(f"{file}: cannot be read: {error.strerror}") from None


def head(file: Path) -> str:
    with open_text(file) as text:
        return text.read(_HEAD_CHARACTERS).lstrip()
