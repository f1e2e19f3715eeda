"""Figures, counts, shares and times as the CLI, the console and reports write them.

Sizes, durations and ranks are in `trimtab_core.units`, since the services write those too.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

from trimtab_core.units import format_seconds


def figure(value: float, digits: int = 4) -> str:
    """Rounds to `digits` significant digits, but keeps every digit of the whole part."""
    return f"{value:.0f}" if 10**digits - 0.5 <= abs(value) < 1e15 else f"{value:.{digits}g}"


def cores(value: float) -> str:
    text = f"{round(value, 2):g}"
    return f"{text} core{'' if text == '1' else 's'}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def change(share: float) -> str:
    return f"{share:+.1%}"


def ago(time: datetime | None) -> str:
    if time is None:
        return "-"
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length} {unit} ago"
    return f"{seconds} s ago"


def elapsed(start: datetime | None, end: datetime | None = None) -> str:
    """The time from `start` to `end`, or to the present if there is no end."""
    if start is None:
        return "-"
    return format_seconds(max(0.0, ((end or datetime.now(UTC)) - start).total_seconds()))


def sentence(text: str) -> str:
    """Gives a service's message its capital and full stop. A name at the start keeps its case."""
    first = text.partition(" ")[0]
    text = text[:1].upper() + text[1:] if first.isalpha() else text
    return text if not text or text.endswith((".", "?", "!")) else f"{text}."


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
