"""Finds each name and the text of its value in a line of whatever a program prints."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trimtab_parsers.amounts import LONGEST, is_meant_as_number
from trimtab_parsers.units import Unit, unit_of

# The four kinds of token in a line. The first is the key of a JSON or Python object: `"loss": `.
_KEY = r"""(?P<quote>["'])(?P<key>[^"'\\]{1,100}+)\\?(?P=quote) *+: *+(?P<opens>[\[{])?"""
# What follows a wanted name: perhaps ` (ms)`, perhaps ` on the test set`, and a sign such as
# `=`, `:`, `->`, a table's rule, ` is` or only a space.
_AFTER_LABEL = (
    r"(?: ?[(\[](?P<unit>[^()\[\]]{1,20}+)[)\]])?"
    r"(?P<phrase> (?:on|at|after|over|of the) [\w ,-]{1,60}+(?=:))?"
    r"(?P<sign>[ \t]*+(?:[-=]>|:?=(?!=)|\.*+:(?!:)|\.{3,}+|[│|≈→\uff1a])|['\"],"
    r"|(?: is| was| of)?[ \t])[ \t]*+~?"
)
# Any other name needs `=` or `: `.
_OTHER_NAME = r"(?<![\w./@-])(?P<name>[^\W\d][\w./@-]{0,99}+)(?P<mark> *+=(?!=)|: )[ \t]*+"
_BRACKET = r"(?P<bracket>[\[\](){}])"

# A program's echo of its options, such as `config: {...}` or `Namespace(...)`.
_SETTINGS = r"(?i:args|arguments|cfg|config|configuration|flags|h?params|options|opts|settings)"
_OPENS_SETTINGS = re.compile(
    rf"(?:\b{_SETTINGS} ?[:=]? ?|Namespace|[a-z](?:Args|Arguments|Config))$"
)
_AFTER_A_NUMBER = re.compile(r"[=:] *+[-+]?[0-9.]++(?:[eE][-+]?[0-9]++)?%?$")
# Up to two words before a name belong to its label, unless they are a level of logging.
_WORDS_BEFORE = re.compile(r"(?<![^\s\[(|:,])(?:(?:[A-Za-z][A-Za-z-]*+|[pP][0-9]{2,3}) ){1,2}$")
_LEVELS = ("debug", "info", "warn", "warning", "error", "notice")
# A bare word and number, as in `loss 0.42`, are a pair only if no sentence or table goes on.
_ALONE = re.compile(
    r"[0-9]++:[0-9]{2}:[0-9]{2}"
    r"|[-+]?[0-9]*+\.[0-9]++(?:[eE][-+]?[0-9]++)?+(?![a-z%]*+\s++[-+.0-9])"
    r"|[-+]?[0-9][0-9,]*+(?![eE][-+0-9]) ?(?P<unit>[^\s,;|]*+)\s*+(?:$|[,;|])"
    r"|(?i:nan|inf)\s*+(?:$|[,;|.!]|at |after )|[0-9][eE][-+]?[0-9]|[\w.]++\("
    r"|\[[-+0-9.eE]++\]"
)
# Words after a name, as in `accuracy on the test set: 0.9`, make it another figure unless they or
# the words before say that it is the run's result or its latest.
_SAYS_WHEN = re.compile(
    r"(?i)\b(?:final|test|val|validation|eval|held.?out|(?:at|after) (?:step|epoch))\b"
)
_REST_OF_NAME = re.compile(r"[0-9.]++ ?[:=]")
_ROW_END = re.compile(r"([^│|]*+)[│|]\s*+$")
_DEEPEST = 32


class Print(NamedTuple):
    name: str
    # What follows the name, of which the value is the start.
    text: str
    # The name and the value as they were printed.
    shown: str
    is_assignment: bool = False
    # What stands before the name in a longer label or path: `Mean` in `Mean latency: 3`.
    qualifier: str = ""
    # A unit between the name and the value: `latency (ms): 3`.
    unit: Unit | None = None
    # Whether it is among the options that a program echoes, as in `Namespace(qps=10)`.
    is_setting: bool = False
    # The start of its line.
    lead: str = ""


class Scanner:
    """`wanted` names may be any label or path, and are found in more spellings than others."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted = wanted
        labels = "|".join(map(re.escape, sorted(wanted, key=len, reverse=True))) or "(?!)"
        self._tokens = re.compile(
            f"{_KEY}|(?P<label>{labels}){_AFTER_LABEL}|{_OTHER_NAME}|{_BRACKET}"
        )
        # The key or word before each open bracket. An object may go on over indented lines.
        self._open: list[str] = []

    def prints(self, line: str) -> Iterator[Print]:
        if not line[:1].isspace():
            self._open.clear()
        for token in self._tokens.finditer(line):
            start, text = token.start(), line[token.end() : token.end() + LONGEST]
            before = line[max(0, start - 60) : start]
            if token["bracket"]:
                self._follow_bracket(
                    token["bracket"], "config" if _OPENS_SETTINGS.search(before) else ""
                )
                continue
            if token["key"]:
                found = self._keyed(token, text)
            elif token["label"]:
                found = _labelled(token, before, text)
            else:
                found = Print(token["name"], text, token[0], "=" in token["mark"])
            if found:
                is_setting = any(re.fullmatch(_SETTINGS, key) for key in self._open if key)
                yield found._replace(is_setting=is_setting, lead=line[: min(start, LONGEST)])
            if token["opens"]:
                self._follow_bracket(token["opens"], token["key"])

    def _follow_bracket(self, bracket: str, name: str) -> None:
        if bracket in ")]}":
            del self._open[-1:]
        elif len(self._open) < _DEEPEST:
            self._open.append(name)

    def _keyed(self, token: re.Match[str], text: str) -> Print | None:
        if token["opens"] == "{":
            return None
        path = ".".join([*filter(None, self._open), token["key"]])
        ends = [name for name in self._wanted if f".{path}".endswith(f".{name}")]
        name = max(ends, key=len, default=path)
        qualifier = path.removesuffix(name)
        return Print(name, (token["opens"] or "") + text, f"{path}: ", qualifier=qualifier)


def _labelled(token: re.Match[str], before: str, text: str) -> Print | None:
    """The print of a wanted name, or None if the name only occurs in other text."""
    # It is the end of a longer word, unless another process's number came just before it.
    if re.search(r"[\w./@-]$", before[-1:]) and not _AFTER_A_NUMBER.search(before):
        return None
    name, sign = token["label"], token["sign"].strip()
    unit = unit_of(token["unit"]) if token["unit"] else None
    after = token["phrase"] or (token["unit"] if token["unit"] and not unit else "")
    if after and not _SAYS_WHEN.search(f"{before[-12:]} {after}"):
        return None
    # The name is only the start of a longer one, as `mAP@0.5` is of `mAP@0.5:0.95`.
    if token[0] == f"{name}:" and name[-1].isdigit() and _REST_OF_NAME.match(text):
        return None
    if sign == "=":
        return Print(name, text, token[0], is_assignment=True, unit=unit)
    if not is_meant_as_number(text):
        return None
    if sign in ("|", "│"):
        if not before.rstrip().endswith(sign):
            return None
        # Of a row with several values we cannot tell which is meant, so it is made unreadable.
        cell = _ROW_END.match(text)
        return Print(name, cell[1] if cell else f"{sign} {text}", f"{name} ", unit=unit)
    if sign in ("", "is", "was", "of"):
        alone = _ALONE.match(text)
        if not alone or (alone["unit"] and not unit_of(alone["unit"])):
            return None
    words = found[0].split() if (found := _WORDS_BEFORE.search(before)) else []
    qualifier = "".join(f"{w} " for w in words if w.lower() not in _LEVELS and not unit_of(w))
    return Print(name, text, qualifier + token[0], qualifier=qualifier, unit=unit)
