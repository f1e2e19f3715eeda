"""Figures, times and addresses as a page writes them."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from trimtab_core.units import format_seconds

_STATES = {"oom_killed": "out of memory"}
_TONES = {
    **dict.fromkeys(("succeeded", "healthy", "recovered", "faster"), "good"),
    **dict.fromkeys(("failed", "oom_killed", "lost", "slower", "down"), "bad"),
    **dict.fromkeys(("paused", "stopping", "slow"), "warn"),
    "running": "live",
}


def url(path: str, /, **query: object) -> str:
    """Names go in the query: a browser would rewrite one such as `..` in a path."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, safe='/', quote_via=quote)}" if given else path


def figure(value: float, digits: int = 4) -> str:
    if not math.isfinite(value) or not 1e-4 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    text = f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def seconds(value: float) -> str:
    if 0 < value < 0.001:
        return f"{figure(value * 1e6, 3)} µs"
    return format_seconds(value).removesuffix(" 0 s").removesuffix(" 0 min").removesuffix(" 0 h")


def cores(value: float) -> str:
    text = figure(round(value, 2), 3)
    return f"{text} core{'' if text == '1' else 's'}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ago(time: datetime) -> str:
    elapsed = (datetime.now(UTC) - time).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if elapsed >= length:
            return f"{elapsed // length:.0f} {unit} ago"
    return "just now"


def elapsed(start: datetime | None, end: datetime | None) -> str:
    if start is None:
        return ""
    length = max(0.0, ((end or datetime.now(UTC)) - start).total_seconds())
    return seconds(round(length) if length >= 10 else length)


def sentence(text: str) -> str:
    """The services' messages start in lower case and have no full stop. A name keeps its case."""
    first = text.partition(" ")[0]
    text = text[:1].upper() + text[1:] if first.isalpha() else text
    return text if not text or text.endswith((".", "?", "!")) else f"{text}."


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def change(share: float) -> str:
    return f"{share:+.1%}".replace("-", "\N{MINUS SIGN}")


def span_of(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}\N{EN DASH}{last:,}"


def state_name(state: str) -> str:
    return _STATES.get(state, state)


def tone(state: str) -> str:
    return _TONES.get(state, "quiet")
