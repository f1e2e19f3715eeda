"""Quantities and durations, as people type them and as they like to read them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from trimtab_core.errors import InvalidInputError

_NUMBER = r"(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})"
_QUANTITY = re.compile(
    rf"([+-]?{_NUMBER}(?:[eE][+-]?0{{0,20}}[0-9]{{1,2}})?) ?([num]|(?:[kKMGTPE]i?)?B?)"
)
_FRACTIONS = {"n": -9, "u": -6, "m": -3, "": 0}
_DURATION_PART = re.compile(rf"({_NUMBER})(ms|s|m|h|d)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_BYTES = 2**63 - 1


def parse_quantity(text: str, field: str) -> Decimal:
    """A Kubernetes quantity such as `500m`, `-2e3` or `1.5Gi`; a trailing `B` is allowed."""
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        raise InvalidInputError(
            f"{field}: {text!r} is not a quantity; write it like 2, 500m, 512Mi or 4Gi"
        )
    number, suffix = Decimal(match[1]), match[2].removesuffix("B")
    if suffix in _FRACTIONS:
        return number.scaleb(_FRACTIONS[suffix])
    base = Decimal(1024 if suffix.endswith("i") else 1000)
    return number * base ** ("KMGTPE".index(suffix[0].upper()) + 1)


def parse_cores(text: str, field: str) -> float:
    cores = float(parse_quantity(text, field))
    if not 0 < cores < 10**6:
        raise InvalidInputError(f"{field}: {text!r} is not a number of cores, such as 2 or 500m")
    return cores


def parse_bytes(text: str, field: str) -> int:
    size = math.ceil(parse_quantity(text, field))
    # `512m` is half a byte and `512` is 512 bytes: both are slips for `512Mi`.
    if not 2**20 <= size <= _MAX_BYTES:
        raise InvalidInputError(
            f"{field}: {text!r} means {size} bytes; give a size with its unit, such as 512Mi or 4Gi"
        )
    return size


def parse_seconds(text: str, field: str) -> float:
    """A positive duration such as `90s`, `5m` or `1h30m`; a bare number is seconds."""
    compact = text.replace(" ", "")
    if re.fullmatch(_NUMBER, compact):
        compact += "s"
    parts = _DURATION_PART.findall(compact)
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    if "".join(map("".join, parts)) != compact or seconds <= 0:
        raise InvalidInputError(f"{field}: {text!r} is not a duration; write it like 90s, 5m or 2h")
    return seconds


def format_bytes(size: float) -> str:
    unit, *larger = ("B", "KiB", "MiB", "GiB", "TiB")
    while larger and abs(size) >= 1024:
        size, unit = size / 1024, larger.pop(0)
    return f"{size:.0f} {unit}" if abs(size) >= 100 else f"{size:.3g} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def format_ranks(ranks: Sequence[int]) -> str:
    """Writes sorted ranks as "rank 3" or "ranks 0-2, 7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    listed = ", ".join("-".join(map(str, run)) for run in runs)
    return f"rank{'' if len(ranks) == 1 else 's'} {listed}"
