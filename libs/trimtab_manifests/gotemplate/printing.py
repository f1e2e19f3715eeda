"""Go's fmt package, as far as a template's values go. Refusals are `ValueError`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from trimtab_manifests.gotemplate.values import Value, check_length, to_bytes, type_name

_DIRECTIVE = re.compile(
    r"%(?P<flags>[-+# 0]*)(?P<width>\*|[0-9]*)(?:\.(?P<precision>\*|[0-9]*))?"
    r"(?:\[(?P<index>[0-9]{1,4})\])?(?P<verb>.?)",
    re.DOTALL,
)
_ESCAPES = dict(zip("\a\b\f\n\r\t\v\\", "abfnrtv\\", strict=True))
_MAX_WIDTH = 10_000


@dataclass(frozen=True)
class _Format:
    verb: str = "v"
    flags: str = ""
    width: int = 0
    precision: int | None = None

    def pad(self, text: str, sign: str = "") -> str:
        if "-" in self.flags:
            return (sign + text).ljust(self.width)
        if "0" in self.flags:
            return sign + text.rjust(self.width - len(sign), "0")
        return (sign + text).rjust(self.width)

    def sign(self, negative: bool) -> str:
        signs = " " if self.verb == "v" else "+ "
        return "-" if negative else next((sign for sign in signs if sign in self.flags), "")


def show(value: Value) -> str:
    return value if isinstance(value, str) else _format(value, _Format())


def sprint(*values: Value) -> str:
    """Puts a space between two values of which neither is a string."""
    parts = []
    for index, value in enumerate(values):
        spaced = index and not (isinstance(value, str) or isinstance(values[index - 1], str))
        parts.append(f" {show(value)}" if spaced else show(value))
    return "".join(parts)


def sprintln(*values: Value) -> str:
    return " ".join(map(show, values)) + "\n"


def sprintf(layout: Value, *values: Value) -> str:
    if not isinstance(layout, str):
        raise ValueError(f"the format must be a string, not {type_name(layout)}")
    printer = _Printer(values)
    text = _DIRECTIVE.sub(printer.fill, layout)
    if printer.reordered or not (extra := values[printer.position :]):
        return text
    return f"{text}%!(EXTRA {', '.join(map(_with_type, extra))})"


class _Printer:
    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values
        self._length = 0
        self.position = 0
        self.reordered = False

    def fill(self, directive: re.Match[str]) -> str:
        verb, flags = directive["verb"], directive["flags"]
        if verb in ("p", "[", "*") or ("#" in flags and verb not in "xXob"):
            raise ValueError(f"the format {directive[0][:40]} is not supported")
        width = self._number(directive["width"])
        precision = None if directive["precision"] is None else self._number(directive["precision"])
        if directive["index"]:
            self.position, self.reordered = int(directive["index"]) - 1, True
        if verb in ("%", ""):
            return verb or "%!(NOVERB)"
        if not 0 <= self.position < len(self._values):
            return f"%!{verb}({'BADINDEX' if directive['index'] else 'MISSING'})"
        how = _Format(verb, flags + "-" * (width < 0), abs(width), precision and abs(precision))
        text = _format(self._values[self.position], how)
        self.position += 1
        self._length += len(text)
        check_length(self._length)
        return text

    def _number(self, text: str) -> int:
        number: Value = int(text[:9] or 0) if text != "*" else None
        if text == "*" and 0 <= self.position < len(self._values):
            number = self._values[self.position]
            self.position += 1
        if not isinstance(number, int) or abs(number) > _MAX_WIDTH:
            raise ValueError(f"a width or precision must be a number up to {_MAX_WIDTH:,}")
        return number


def _format(value: Value, how: _Format) -> str:
    text: str | None
    if how.verb == "T":
        return how.pad(type_name(value)[: how.precision])
    if value is None:
        text = how.pad("<nil>") if how.verb == "v" else None
    elif isinstance(value, bool):
        text = how.pad(str(value).lower()) if how.verb in "tv" else None
    elif isinstance(value, int):
        text = _integer(value, how)
    elif isinstance(value, float):
        text = _float(value, how)
    elif isinstance(value, str):
        text = _string(value, how)
    else:
        check_length(len(value) * how.width)
        if isinstance(value, Mapping):
            pairs = (f"{_format(key, how)}:{_format(value[key], how)}" for key in sorted(value))
            return f"map[{' '.join(pairs)}]"
        return f"[{' '.join(_format(item, how) for item in value)}]"
    return f"%!{how.verb}({_with_type(value, how)})" if text is None else text


def _with_type(value: Value, how: _Format | None = None) -> str:
    shown = _format(value, replace(how or _Format(), verb="v"))
    return "<nil>" if value is None else f"{type_name(value)}={shown}"


def _integer(number: int, how: _Format) -> str | None:
    if how.verb in "cq":
        is_valid = 0 <= number < 0x110000 and not 0xD800 <= number < 0xE000
        character = chr(number) if is_valid else "\ufffd"
        return how.pad(character if how.verb == "c" else _quoted(character, "'", how))
    if how.verb == "U":
        return how.pad(f"U+{number % 2**64:04X}")
    if how.verb not in "vdboOxX":
        return None
    sign = how.sign(number < 0)
    digits = format(abs(number), "d" if how.verb == "v" else how.verb.replace("O", "o"))
    if how.precision is not None:
        digits = digits.lstrip("0").zfill(how.precision)
    elif "0" in how.flags and "-" not in how.flags:
        digits = digits.zfill(how.width - len(sign))
    if how.verb == "O" or ("#" in how.flags and how.verb != "o"):
        digits = f"0{how.verb.replace('O', 'o')}{digits}"
    elif "#" in how.flags and not digits.startswith("0"):
        digits = f"0{digits}"
    return replace(how, flags=how.flags.replace("0", "")).pad(digits, sign)


def _float(number: float, how: _Format) -> str | None:
    if how.verb in "bxX":
        raise ValueError(f"%{how.verb} of a float is not supported")
    if how.verb not in "veEfFgG":
        return None
    if how.verb in "eEfF" or how.precision is not None:
        precision = 6 if how.precision is None else how.precision
        text = format(abs(number), f".{precision}{how.verb.replace('v', 'g')}")
    else:
        shortest = Decimal(repr(abs(number))).normalize()
        if -4 <= shortest.adjusted() < 6:
            text = format(shortest, "f")
        else:
            digits = len(shortest.as_tuple().digits) - 1
            text = format(abs(number), f".{digits}{'E' if how.verb == 'G' else 'e'}")
    return how.pad(text, how.sign(str(number).startswith("-")))


def _string(text: str, how: _Format) -> str | None:
    if how.verb in "xX":
        data = to_bytes(text)[: how.precision]
        prefix = "0x" if data and "#" in how.flags else ""
        digits = prefix + (data.hex(" ") if " " in how.flags else data.hex())
        return how.pad(digits.upper() if how.verb == "X" else digits)
    if how.verb == "q":
        return how.pad(_quoted(text[: how.precision], '"', how))
    return how.pad(text[: how.precision]) if how.verb in "sv" else None


def _quoted(text: str, quote: str, how: _Format) -> str:
    def escaped(character: str) -> str:
        code = ord(character)
        if character == quote or character in _ESCAPES:
            return f"\\{_ESCAPES.get(character, quote)}"
        if character.isprintable() and (code < 128 or "+" not in how.flags):
            return character
        if code < 128 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code % 256:02x}"
        return f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"

    return quote + "".join(map(escaped, text)) + quote
