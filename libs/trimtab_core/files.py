"""Reads the files that users bring: never past a limit, and as text however they were saved."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_bytes

MAX_MANIFEST_BYTES = 2**20
# One rank's profiler trace before it is gzipped, and how much of it goes into one chunk.
MAX_CAPTURE_BYTES = 2**31
CAPTURE_CHUNK_BYTES = 2**21
CAPTURE_TOO_LARGE = f"has a trace of over {format_bytes(MAX_CAPTURE_BYTES)}; capture fewer steps"
# Where an exported timeline holds the run's Profile messages, each in base64.
PROFILES_KEY = "trimtabProfiles"
SPEEDSCOPE_SUFFIX = ".speedscope.json"
_MAX_SECRET_BYTES = 2**16


def read_bytes(file: str | os.PathLike[str], field: str, most_bytes: int, cure: str) -> bytes:
    """Read a file, or for `-` standard input. `cure` is the advice for one that is too large."""
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            content = stream.read(most_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"{field}: cannot read {file}: {error.strerror}") from None
    if len(content) > most_bytes:
        raise InvalidInputError(f"{field}: {file} is over {format_bytes(most_bytes)}; {cure}")
    return content


def encoding_of(start: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it. The codec named drops any byte order mark."""
    return json.detect_encoding(start)


def exact_text(content: bytes, field: str) -> str:
    """Decode a file in which every character counts, and refuse one with a bad byte."""
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"line {line}: not UTF-8 text; save {field} as UTF-8") from None


def read_secret(file: str | os.PathLike[str], field: str) -> str:
    """Read a file that holds only a token or a URL."""
    content = read_bytes(Path(file), field, _MAX_SECRET_BYTES, "it must hold only the secret")
    return exact_text(content, field).strip()
