"""The units that programs print after a number, as far as two of them can be compared."""

import re
from functools import lru_cache
from typing import NamedTuple


class Unit(NamedTuple):
    text: str
    # The unit that all of this kind can be converted to: `s`, `B`, `B/s`, `/s`, or else itself.
    base: str
    size: float = 1.0


NO_UNIT = Unit("", "")
MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
MULTIPLES |= {"thousand": 1e3, "million": 1e6, "billion": 1e9}

_SECONDS = {
    name: size
    for names, size in (
        ("ps", 1e-12),
        ("ns nsec nanosec nanosecond", 1e-9),
        ("us \u00b5s \u03bcs usec microsec microsecond", 1e-6),
        ("ms msec millisec millisecond millis", 1e-3),
        ("s sec second", 1.0),
        ("min minute", 60.0),
        ("h hr hour", 3600.0),
        ("day", 86400.0),
    )
    for name in names.split()
}
_SIZE = re.compile(r"(?P<prefix>[KMGTP]?)(?P<binary>i?)(?P<what>B|Bytes?|bits?|)", re.IGNORECASE)
_COUNTED = re.compile(
    r"([kKMGTP]?)(?i:(?:tok|token|op|it|iter|iteration|step|req|request|query|querie|sample|img"
    r"|image|item|elem|row|msg|message|event|frame|flop|pixel|packet|hash|record|call)s?)"
)
_RATE = re.compile(r"([kKMGTP]?)(?i:flops|iops|qps|rps|tps|fps|pps|hz)")
_OPERATIONS = re.compile(r"([KMGTP])(?:F|FLOPs?)")
_OTHERS = ("%", "x", "\u00d7", "dB", "°C")
_POWER = re.compile(r"([mkM]?)(W|J|Wh)")
_IN_NAME = re.compile(r"(?:_(?!min$|h$|b$)([A-Za-z]+)|[(\[]([^()\[\]]+)[)\]])$")


@lru_cache(maxsize=1024)
def unit_of(text: str) -> Unit | None:
    """None for a word that is no unit."""
    amount, slash, per = text.replace(" per ", "/").partition("/")
    if not slash and (bits := re.fullmatch(r"(\w*[bB])ps", text)):
        amount, slash, per = bits[1], "/", "s"
    top = _simple(amount)
    if not slash:
        return top and top._replace(text=text)
    per, _, further = per.partition("/")
    if counted := _COUNTED.fullmatch(amount):
        top = Unit(amount, "", MULTIPLES.get(counted[1], 1.0))
    if (seconds := _seconds(per)) is None:
        # The time or size of one step, token or request is still a time or a size.
        return top._replace(text=text) if top and top.base else None
    if top and top.base == "s":
        return Unit(text, text)  # Simulated time, as in GROMACS's `ns/day`.
    top = top or Unit(amount, amount.lower().removesuffix("s"))
    return Unit(text, f"{top.base}/s" + (further and f"/{further.lower()}"), top.size / seconds)


def unit_in_name(name: str) -> Unit | None:
    """As in `p99_ms` or `Mean TTFT (ms)`."""
    match = _IN_NAME.search(name)
    return unit_of(match[1] or match[2]) if match else None


def converted(value: float, unit: Unit, to: Unit) -> float:
    """Without binary rounding's tail: 850 ms are 0.85 s."""
    return value if unit.size == to.size else float(f"{value * unit.size / to.size:.15g}")


def _seconds(text: str) -> float | None:
    text = text.lower() if len(text) > 2 else text
    return _SECONDS.get(text) or (_SECONDS.get(text.removesuffix("s")) if len(text) > 2 else None)


def _simple(text: str) -> Unit | None:
    if seconds := _seconds(text):
        return Unit(text, "s", seconds)
    if (size := _SIZE.fullmatch(text)) and _is_size(*size.groups()):
        power = " KMGTP".index(size["prefix"].upper() or " ")
        # `Mb` is a megabit, but whoever writes `mb` means megabytes.
        is_bits = "bit" in text.lower() or (size["what"] == "b" and not text.islower())
        return Unit(text, "B", (1024 if size["binary"] else 1000) ** power / (8 if is_bits else 1))
    for pattern, base in ((_OPERATIONS, "FLOP"), (_RATE, "/s")):
        if match := pattern.fullmatch(text):
            return Unit(text, "/s" if "FLOP" in text else base, MULTIPLES.get(match[1], 1.0))
    if match := _POWER.fullmatch(text):
        return Unit(text, match[2], {"m": 1e-3, **MULTIPLES}.get(match[1], 1.0))
    return Unit(text, text) if text in _OTHERS else None


def _is_size(prefix: str, binary: str, what: str) -> bool:
    if not prefix:
        return not binary and what not in ("", "b")
    return bool(what) or (prefix.isupper() and binary == "i")
