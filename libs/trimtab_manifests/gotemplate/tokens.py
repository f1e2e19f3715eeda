"""Cuts a template into text and the words of its actions."""

import codecs
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_manifests.gotemplate.values import from_bytes, to_bytes

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_CLOSE = re.compile(r"([ \t\r\n]-)?\}\}")
_WORD = re.compile(
    r"""
      (?P<space>[ \t\r\n])
    | (?P<number>[+-]?\.?[0-9](?:[eEpP][+-]|[\w.])*)
    | (?P<field>\.\w+)
    | (?P<variable>\$\w*)
    | (?P<name>\w+)
    | (?P<string>"(?:[^"\\\n]|\\.)*"|`[^`]*`)
    | (?P<character>'(?:[^'\\\n]|\\.)+')
    | (?P<sign>:=|[.|(),=])
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")


class TemplateError(InvalidInputError):
    def __init__(self, source: str, at: int, problem: str) -> None:
        line, column = source.count("\n", 0, at) + 1, at - source.rfind("\n", 0, at)
        super().__init__(f"line {line}, column {column}: {problem}")


class Token(NamedTuple):
    # "text", "{{", "}}", "eof", a sign, or the name of a group in _WORD.
    kind: str
    text: str
    at: int
    # Whether it touches the token before it, as `.b` does in `.a.b`.
    joined: bool = False


def tokenize(source: str) -> Iterator[Token]:
    position, trim = 0, False
    while True:
        opening = _OPEN.search(source, position)
        text = source[position : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trim else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield Token("text", text, position)
        if opening is None:
            yield Token("eof", "the end", len(source))
            return
        if source.startswith("/*", opening.end()):
            comment = _COMMENT.match(source, opening.end())
            closing = _CLOSE.match(source, comment.end()) if comment else None
            if closing is None:
                raise TemplateError(source, opening.start(), "a comment must end with */}}")
        else:
            yield Token("{{", "{{", opening.start())
            position, joined = opening.end(), False
            while not (closing := _CLOSE.match(source, position)):
                word = _word(source, position, opening.start())
                if (kind := str(word.lastgroup)) != "space":
                    yield Token(word[0] if kind == "sign" else kind, word[0], position, joined)
                position, joined = word.end(), kind != "space"
            yield Token("}}", "}}", position)
        position, trim = closing.end(), bool(closing[1])


def _word(source: str, position: int, opened_at: int) -> re.Match[str]:
    if word := _WORD.match(source, position):
        return word
    if source.find("}}", position) < 0:
        raise TemplateError(source, opened_at, "this {{ is never closed")
    character = source[position]
    problem = "this quote is never closed" if character in "\"'`" else f"unexpected {character!r}"
    if character == "-" and source[position - 1].isalnum():
        problem += '; read a name that holds a dash with {{ index . "a-b" }}'
    raise TemplateError(source, position, problem)


def constant_of(token: Token) -> str | int | float:
    """The value of a string, a character or a number. Raises `ValueError`."""
    if token.kind == "number":
        return _number(token.text)
    quote, body = token.text[0], token.text[1:-1]
    if quote == "`":
        return body.replace("\r", "")
    text = from_bytes(to_bytes(_ESCAPE.sub(lambda match: _unescaped(match[0], quote), body)))
    if quote == '"':
        return text
    if len(text) != 1:
        raise ValueError("single quotes hold one character; use double quotes for text")
    return to_bytes(text)[0] if "\udc80" <= text <= "\udcff" else ord(text)


def _unescaped(escape: str, quote: str) -> str:
    if len(escape) == 2 and escape[1] not in f"abfnrtv\\{quote}":
        raise ValueError(f"{escape} is not an escape")
    character = codecs.decode(escape, "unicode_escape")
    if escape[1] in "x0123":
        return from_bytes(bytes([ord(character)]))
    return character.encode().decode()


def _number(text: str) -> int | float:
    if text.endswith("i"):
        raise ValueError("complex numbers are not supported")
    number: int | float
    try:
        if re.fullmatch(r"[+-]?0[0-9_]+", text):
            number = int(text, 8)
        elif re.match(r"[+-]?0[xX].*[pP]", text):
            number = float.fromhex(text)
        elif re.fullmatch(r"[+-]?[0-9_]*[.eE].*", text):
            number = float(text)
        else:
            number = int(text, 0)
    except (ValueError, OverflowError):
        raise ValueError(f"{text[:40]} is not a number") from None
    if not (-(2**63) <= number < 2**63 if isinstance(number, int) else math.isfinite(number)):
        raise ValueError(f"{text[:40]} is too large")
    return number
