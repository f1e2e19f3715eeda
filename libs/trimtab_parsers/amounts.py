"""A number as programs spell it: in groups, in a library's wrapper, as a clock or with a unit."""

import re
from itertools import pairwise
from typing import NamedTuple

from trimtab_parsers.result import LARGEST
from trimtab_parsers.text import NUMBER, scaled
from trimtab_parsers.units import MULTIPLES, NO_UNIT, Unit, converted, unit_of

# No spelling is longer, so a reader need keep no more of the text after a name.
LONGEST = 160

_WRAPPER = (
    r"(?:(?:np|numpy|jnp|torch|tf|mx)\.)?"
    r"(?:[tT]ensor|[aA]rray|DeviceArray|MetaTensor|Decimal|Some|b?float[0-9]*+|u?int[0-9]*+)\("
)
# `tensor([0.42], device=...)`, `<tf.Tensor: ... numpy=0.42>` or `[0.42]`.
_WRAPPED = re.compile(
    rf"{_WRAPPER}[\[ ']*+({NUMBER})[\] ']*+(?:\)|, *+(?:\w++=|float|int))"
    rf"|<tf\.Tensor: [^>]*?numpy=(?:array\()?\[*+({NUMBER})[\]>]"
    rf"|\[++ *+({NUMBER}) *+\]"
)
# Apostrophes, underscores and narrow spaces between groups of digits.
_MARKS = "'\u2019_\u00a0\u202f\u2009"
_DIGITS = re.compile(
    rf"(?P<sign>[-+]?)(?P<digits>\.?[0-9]++(?:[.,{_MARKS}][0-9]++)*+(?:\.(?=[eE][-+0-9]))?)"
    r"(?:(?:[eE]|[dD](?=[-+])| ?[x\u00d7*] ?10\^)(?P<exponent>[-+]?[0-9]{1,4}+))?"
)
_COMMA_GROUPS = re.compile(
    r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]*+)?"
)
# Each form of digits, with its marks between groups and its decimal mark. The first that fits
# counts, so `7,272` is read as Python's `{:,}` means it.
_FORMS = [
    (re.compile(r"[0-9]*+\.?[0-9]*+"), "", "."),  # 0.42
    (_COMMA_GROUPS, ",", "."),  # 7,272.5 and 12,34,567
    (re.compile(rf"[0-9]{{1,3}}(?:[{_MARKS}][0-9]{{3}})++(?:[.,][0-9]*+)?"), _MARKS, ","),  # 1_024
    (re.compile(r"[1-9][0-9]{0,2}(?:\.[0-9]{3})++(?:,[0-9]++)?"), ".", ","),  # 9.876,5
    (re.compile(r"[0-9]++,[0-9]++"), "", ","),  # 12,5
]
# A time as `1 day, 0:03:04.6`, or in parts as `1m30s`.
_CLOCK = re.compile(
    r"(?:([0-9]++) days?, )?(?:([0-9]++):)?([0-9]++):([0-5][0-9](?:\.[0-9]++)?)(?![\w:])"
)
_PART = r"([0-9]++(?:\.[0-9]++)?) ?(ms|days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)"
_DURATION = re.compile(rf"(?:{_PART}(?![^\W\d])(?:,? and |,? )?){{2,4}}(?![=:])")
# `12 345` may be one number or two.
_SPACED_GROUPS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?: [0-9]{3})++(?![0-9/:%]| [A-Z]{2}\b)")
# A number that is only the first term of a fraction, a sum or a change.
_FIRST_TERM = re.compile(r" (?:[/+*]|of|out of) \.?[0-9]")
_FIRST_OF_A_CHANGE = re.compile(r" ?[^\W\d]{0,9}%? ?(?:--?>|→) ?[-+]?\.?[0-9]")
# What may follow a number, in this order: `± 0.1`, `k`, and a unit that is bare or in brackets.
_SPREAD = re.compile(rf" ?(?:±|\+/?-) ?{NUMBER}")
_MULTIPLE = re.compile(rf"( ?)({'|'.join(MULTIPLES)})(?![\w=:-]| +[0-9=])")
_WORD = re.compile(r"(\s{0,8})(%|[°\u00d7]?[^\W\d_]*+(?:(?:/| per )[^\W\d_]++){0,2})")
_IN_BRACKETS = re.compile(r" ?[(\[]([^()\[\]]{1,20})[)\]]")
# Where a value may end: at the line's end, a space, a drawn symbol or a mark of punctuation.
_END = re.compile(
    r"$|[`\u2190-\u21ff\u2500-\u27bf\u3001\u3002\uff0c\U0001f000-\U0001faff]"
    r"|[\s;|│)\]}>(\['\"\\!?&*<±]|[,.:](?![\w.])|,(?=[^\W\d])|\.\.\."
)
# Another process's `name=` may follow at once.
_NEXT_PAIR = re.compile(r"[^\W\d][\w./@-]*+ ?[=:]")
_NO_NUMBER = re.compile(
    r"(?i)[-+]?(?:nan|inf|infinity|null|none|nil|n/?a|undefined|unknown|unavailable|invalid|error"
    r"|fail|failed|timeout|timed out|diverged|crashed|oom)\b|--?\s*$"
)
_START = re.compile(rf"['\"\[]*+(?:[-+\u2212$€£]?\.?[0-9]|{_WRAPPER}|<tf\.Tensor)")


class Amount(NamedTuple):
    value: float
    unit: Unit = NO_UNIT
    # The number as it was printed.
    digits: str = ""

    def in_base_unit(self) -> float:
        return converted(self.value, self.unit, NO_UNIT)

    @property
    def has_decimal_comma(self) -> bool:
        return "," in self.digits and not _COMMA_GROUPS.fullmatch(self.digits)


def is_meant_as_number(text: str) -> bool:
    """Whether it begins as a number does, or with a word for the lack of one."""
    return bool(_START.match(text) or _NO_NUMBER.match(text.lstrip("'\"[")))


def amount_at(text: str) -> Amount | None:
    """The finite number that the text begins with. None if it has none, or has several readings."""
    text = text[:LONGEST].replace("\u2212", "-").lstrip().lstrip("\\'\"$€£")
    if wrapped := _WRAPPED.match(text):
        amount: Amount | None = Amount(float(wrapped[wrapped.lastindex or 0]))
    else:
        amount = _duration(text) or _number(text)
    return amount if amount and abs(amount.value) * amount.unit.size < LARGEST else None


def _duration(text: str) -> Amount | None:
    if clock := _CLOCK.match(text):
        parts = list(zip(clock.groups("0"), ("day", "h", "min", "s"), strict=True))
    elif duration := _DURATION.match(text):
        parts = re.findall(_PART, duration[0])
    else:
        return None
    units = [unit_of({"m": "min", "d": "day"}.get(name, name)) or NO_UNIT for _, name in parts]
    # Two times in a row, such as a mean and a maximum, are not one.
    if any(larger.size < 60 or larger.size <= unit.size for larger, unit in pairwise(units)):
        return None
    seconds = sum(float(part[0]) * unit.size for part, unit in zip(parts, units, strict=True))
    return Amount(float(f"{seconds:.15g}"), Unit("s", "s"))


def _number(text: str) -> Amount | None:
    match = _DIGITS.match(text)
    if match is None or _SPACED_GROUPS.match(text) or text.startswith("0x"):
        return None
    digits = match["digits"]
    if (plain := _without_groups(digits)) is None:
        return None
    value, rest = float(f"{match['sign']}{plain}e{match['exponent'] or 0}"), text[match.end() :]
    if _FIRST_TERM.match(rest) or _FIRST_OF_A_CHANGE.match(rest):
        return None
    if spread := _SPREAD.match(rest):
        rest = rest[spread.end() :]
    if multiple := _MULTIPLE.match(rest):
        value, rest = scaled(value, MULTIPLES[multiple[2]]), rest[multiple.end() :]
    unit = _unit(rest)
    return Amount(value, unit, digits) if unit else None


def _without_groups(digits: str) -> str | None:
    for form, group_marks, decimal_mark in _FORMS:
        if form.fullmatch(digits):
            return "".join(c for c in digits if c not in group_marks).replace(decimal_mark, ".")
    return None


def _unit(rest: str) -> Unit | None:
    """The unit that follows a number. None if it goes on in an unknown way, as `3/4` does."""
    if (bracketed := _IN_BRACKETS.match(rest)) and (unit := unit_of(bracketed[1])):
        return unit
    word = _WORD.match(rest)
    assert word is not None
    space, text, after = word[1], word[2], rest[word.end() :]
    unit = unit_of(text) if text else None
    # In `loss=0.3 min 0.2` and `n=3 s=4`, the word begins something else.
    is_a_name = space and re.match(r" ?=|:" + (r"| [0-9]" if text == "min" else ""), after)
    if unit and not is_a_name and (text == "%" or _END.match(after)):
        return unit
    return NO_UNIT if _END.match(rest) or _NEXT_PAIR.match(rest) else None
