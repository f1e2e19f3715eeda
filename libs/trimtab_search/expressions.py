"""Expressions over parameters, such as `max_tokens >= 2 * max_seqs and cache <= 4Gi`.

Python's parser reads their structure, and nothing of them is ever executed. They are worked out on
intervals, so that one evaluation can rule a whole range of configurations in or out.
"""

import ast
import difflib
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import ROUND_FLOOR, Decimal
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_search.dimensions import Choices, Dimension, Values, magnitude

_MAX_CHARACTERS = 2000
_MAX_TOKENS = 200
_EXACT_EXPONENT = 64
_DIGITS = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_SECONDS_IN = {"ns": "1e-9", "us": "1e-6", "ms": "1e-3", "s": "1", "min": "60", "h": "3600"}
_TIME = re.compile(rf"(?:--?[A-Za-z][\w.-]*[= ])?({_DIGITS})({'|'.join(_SECONDS_IN)})")
_MILLI = re.compile(r"[0-9.]m$")
_TOKENS = (
    r"""(?P<text>"[^"]*"|'[^']*')"""
    rf"|(?P<number>{_DIGITS}(?:[eE][+-]?[0-9]+)?\w*)"
    r"|(?P<word>[^\W\d]\w*)"
    r"|(?P<sign>[<>=!]=|\*\*|//|[-+*/%<>()\[\],])"
    r"|(?P<other>&&|\|\||\S)"
)
_KEYWORDS = ("and", "or", "not", "in", "if", "else")
_MEANT = {"=": "==", "&&": "and", "&": "and", "||": "or", "|": "or", "!": "not", "^": "**"}
_OFF = ("", "false", "no", "off", "none")
# The text of a number that was worked out. No value has a NUL, so it equals none of them.
_NO_TEXT = "\0"


class Span(NamedTuple):
    """What a part of an expression may be, over one configuration or many."""

    # Its least and its greatest number. None if it is not a number, or may not be one.
    ends: tuple[Decimal, Decimal] | None
    # Its text if it has only one value, and else None.
    text: str | None


Spans = Mapping[str, Span]
_Formula = Callable[[Spans], Span]


def between(low: Decimal, high: Decimal) -> Span:
    return Span((low, high), _NO_TEXT if low == high else None)


UNKNOWN = Span(None, None)
# The result of 1 / 0, or of a sum with a word. Any comparison with it fails.
_UNDEFINED = Span(None, _NO_TEXT)
_TRUTHS = {
    False: between(Decimal(0), Decimal(0)),
    True: between(Decimal(1), Decimal(1)),
    None: between(Decimal(0), Decimal(1)),
}


def span_of(text: str) -> Span:
    """A value, with its number if it is one, a quantity such as `2Gi` or a time such as `5ms`."""
    if time := _TIME.fullmatch(text):
        number = Decimal(time[1]) * Decimal(_SECONDS_IN[time[2]])
    elif (size := magnitude(text)) is not None:
        number = Decimal(text if text.isdecimal() else repr(size))
    else:
        return Span(None, text)
    return Span((number, number), text)


class Expression:
    """Raises `InvalidInputError`, which names `field`, if the text is not a sound expression."""

    def __init__(self, text: str, dimensions: Mapping[str, Dimension], field: str) -> None:
        self.text = text
        self._field = field
        self._dimensions = dimensions
        # What each name in the parsed tree stands for: a parameter's name, or a constant.
        self._atoms: dict[str, str | Span] = {}
        if len(text) > _MAX_CHARACTERS:
            raise self._error(f"it has more than {_MAX_CHARACTERS:,} characters; split it")
        tokens = list(self._tokens())
        if len(tokens) > _MAX_TOKENS:
            raise self._error(f"it has more than {_MAX_TOKENS} words and signs; split it")
        try:
            self._tree = ast.parse(" ".join(tokens), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise self._not_understood() from None
        self._formula = self._compile(self._tree)
        self._check_units()

    def number(self, values: Values) -> float | None:
        """Its value for one configuration, or None if that is not a number."""
        ends = self._formula({name: span_of(values[name]) for name in self._names(self._tree)}).ends
        return float(ends[0]) if ends else None

    def conditions(self) -> list["Condition"]:
        """The parts that `and` joins, all of which must hold."""
        tree = self._tree
        is_joined = isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)
        parts = tree.values if isinstance(tree, ast.BoolOp) and is_joined else [tree]
        for part in parts:
            is_negation = isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not)
            is_test = is_negation or isinstance(part, ast.Compare | ast.BoolOp | ast.IfExp)
            if not (is_test or isinstance(self._atom(part), str)):
                raise self._error("it compares nothing; write a condition such as 'a * b <= 64'")
        return [
            Condition(self.text, self._names(part), self._compile(part), len([*ast.walk(part)]))
            for part in parts
        ]

    def _tokens(self) -> Iterator[str]:
        """The text with a plain name in place of each parameter and constant."""
        # A parameter's name may hold a dash or a dot, so the longest that fits is taken.
        longest_first = sorted(self._dimensions, key=len, reverse=True)
        names = "|".join(map(re.escape, longest_first)) or "(?!)"
        for match in re.finditer(rf"(?P<name>{names})(?![\w.])|{_TOKENS}", self.text):
            kind, token = match.lastgroup, match[0]
            is_call = token in _FUNCTIONS and self.text[match.end() :].lstrip().startswith("(")
            if kind == "sign" or token in _KEYWORDS or is_call:
                yield token
            else:
                self._atoms[key := f"_{len(self._atoms)}"] = self._meaning(kind, token)
                yield key

    def _meaning(self, kind: str | None, token: str) -> str | Span:
        if kind == "name":
            return token
        if kind == "text":
            return Span(None, token[1:-1])
        if kind == "number" and (span := span_of(token)).ends:
            return span
        if kind == "other":
            cure = f"write {_MEANT[token]}" if token in _MEANT else "remove it"
            if token in "{}$":
                cure = "write a parameter's bare name, and a list in round brackets"
            raise self._error(f"{token!r} has no meaning here; {cure}")
        # A shell often takes the quotes from around a value.
        is_truth = token.lower() in ("true", "false")
        for value in (token, token.lower(), token.title()) if is_truth else (token,):
            if any(each.find(value) == value for each in self._dimensions.values()):
                return Span(None, value)
        if kind == "number":
            raise self._error(f"{token} is not a number; write it like 8, 0.5, 4Gi, 8k or 20ms")
        close = difflib.get_close_matches(token, self._dimensions, 1)
        cure = f"did you mean {close[0]}?" if close else f"use {', '.join(self._dimensions)[:200]}"
        raise self._error(f"{token[:60]} is not a parameter; {cure}")

    def _compile(self, node: ast.expr) -> _Formula:
        match node:
            case ast.Name(key) if key in self._atoms:
                atom = self._atoms[key]
                return operator.itemgetter(atom) if isinstance(atom, str) else lambda _: atom
            case ast.BoolOp(op, parts):
                join = _all if isinstance(op, ast.And) else _any
                return _applied(join, [self._compile(part) for part in parts])
            case ast.UnaryOp(ast.Not(), operand):
                return _applied(_not, [self._compile(operand)])
            case ast.UnaryOp(ast.USub(), operand):
                return _applied(_negative, [self._numeric(operand)])
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _applied(_ARITHMETIC[type(op)], [self._numeric(left), self._numeric(right)])
            case ast.Compare(left, ops, rights):
                links = zip(ops, pairwise([left, *rights]), strict=True)
                return _applied(_all, [self._comparison(op, *sides) for op, sides in links])
            case ast.IfExp(test, body, orelse):
                return _applied(_either, [self._compile(each) for each in (test, body, orelse)])
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                if len(arguments) == 1 if name == "abs" else len(arguments) > 1:
                    return _applied(_FUNCTIONS[name], [*map(self._numeric, arguments)])
        raise self._not_understood()

    def _comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> _Formula:
        if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            sides = (left, right) if isinstance(op, ast.Lt | ast.LtE) else (right, left)
            below = operator.lt if isinstance(op, ast.Lt | ast.Gt) else operator.le
            return _applied(partial(_ordered, below), [*map(self._numeric, sides)])
        others = [right]
        if isinstance(op, ast.In | ast.NotIn):
            if isinstance(right, ast.Tuple | ast.List):
                others = right.elts
            elif isinstance(self._atom(right), str):
                raise self._error("`in` takes a list, as in \"dtype in ('fp16', 'bf16')\"")
        equalities = [
            _applied(_equal, [self._beside(left, other), self._beside(other, left)])
            for other in others
        ]
        equal = _applied(_any, equalities)
        return equal if isinstance(op, ast.Eq | ast.In) else _applied(_not, [equal])

    def _beside(self, node: ast.expr, other: ast.expr) -> _Formula:
        """One side of an equality. A misspelt value there would silently rule out nothing."""
        atom, name = self._atom(node), self._atom(other)
        if not (isinstance(atom, Span) and isinstance(name, str)):
            return self._compile(node)
        dimension, text = self._dimensions[name], atom.text or ""
        if atom.ends:
            return self._compile(node) if self._has_numbers(name) else self._only_text(name, text)
        return self._only_text(name, dimension.find(text) or text)

    def _only_text(self, name: str, text: str) -> _Formula:
        dimension = self._dimensions[name]
        if dimension.find(text) is None:
            listed = ", ".join(dimension.values) if isinstance(dimension, Choices) else "a number"
            raise self._error(f"{name} is never {text[:60]!r}; use {listed[:200]}")
        return lambda _: Span(None, text)

    def _numeric(self, node: ast.expr) -> _Formula:
        atom = self._atom(node)
        if isinstance(atom, str) and not self._has_numbers(atom):
            raise self._error(f"the values of {atom} are not numbers; compare it with ==, != or in")
        if isinstance(atom, Span) and not atom.ends:
            if not (span := span_of(atom.text or "")).ends:
                raise self._error(f"{atom.text!r} is not a number; compare it with ==, != or in")
            return lambda _: span
        return self._compile(node)

    def _has_numbers(self, name: str) -> bool:
        each = self._dimensions[name]
        return not isinstance(each, Choices) or any(span.ends for span in _samples(each))

    def _check_units(self) -> None:
        texts = [atom.text or "" for atom in self._atoms.values() if isinstance(atom, Span)]
        for name in self._names(self._tree):
            each = self._dimensions[name]
            texts += (
                [span.text or "" for span in _samples(each)] if isinstance(each, Choices) else ()
            )
        if any(map(_TIME.fullmatch, texts)) and (odd := next(filter(_MILLI.search, texts), None)):
            raise self._error(
                f"beside a time, {odd} could mean minutes or thousandths; give it in s, or bare"
            )

    def _atom(self, node: ast.AST) -> str | Span | None:
        return self._atoms.get(node.id) if isinstance(node, ast.Name) else None

    def _names(self, node: ast.expr) -> frozenset[str]:
        return frozenset(atom for atom in map(self._atom, ast.walk(node)) if isinstance(atom, str))

    def _not_understood(self) -> InvalidInputError:
        return self._error(
            "it is not a whole expression; use parameters, numbers, texts in quotes, + - * / // % "
            "**, comparisons, and, or, not, in, if and else, min(a, b), max(a, b) and abs(a)"
        )

    def _error(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"{self._field}: in {self.text[:100]!r}, {problem}")


class Condition(NamedTuple):
    # The text of the expression that it is a part of.
    rule: str
    names: frozenset[str]
    formula: _Formula
    # The work of one evaluation, in nodes of its tree.
    cost: int

    def holds(self, spans: Spans) -> bool | None:
        """Whether it holds everywhere in these spans, or nowhere. None if that is not known."""
        return _truth(self.formula(spans))


@lru_cache(maxsize=128)
def _samples(choices: Choices) -> Sequence[Span]:
    """One value of each kind in a list: a word, a time, thousandths, and any other number."""
    kinds = {
        (span.ends is None, bool(_TIME.fullmatch(text)), bool(_MILLI.search(text))): span
        for text in choices.values
        for span in [span_of(text)]
    }
    return list(kinds.values())


def _applied(function: Callable[..., Span], operands: Sequence[_Formula]) -> _Formula:
    return lambda spans: function(*[operand(spans) for operand in operands])


def _truth(span: Span) -> bool | None:
    if span.ends is None:
        return None if span.text is None else span.text.lower() not in (*_OFF, _NO_TEXT)
    low, high = span.ends
    return True if low > 0 or high < 0 else False if low == high else None


def _all(*spans: Span) -> Span:
    truths = [*map(_truth, spans)]
    return _TRUTHS[False if False in truths else None if None in truths else True]


def _any(*spans: Span) -> Span:
    truths = [*map(_truth, spans)]
    return _TRUTHS[True if True in truths else None if None in truths else False]


def _not(span: Span) -> Span:
    return _TRUTHS[None if (truth := _truth(span)) is None else not truth]


def _either(test: Span, body: Span, orelse: Span) -> Span:
    return UNKNOWN if (truth := _truth(test)) is None else body if truth else orelse


def _equal(a: Span, b: Span) -> Span:
    are_single = a.text is not None and b.text is not None
    if not (a.ends and b.ends):
        return _TRUTHS[a.text == b.text != _NO_TEXT if are_single else None]
    overlap = a.ends[0] <= b.ends[1] and b.ends[0] <= a.ends[1]
    return _TRUTHS[overlap if are_single or not overlap else None]


def _ordered(below: Callable[[Decimal, Decimal], bool], a: Span, b: Span) -> Span:
    if not (a.ends and b.ends):
        return _TRUTHS[None if UNKNOWN in (a, b) else False]
    if below(a.ends[1], b.ends[0]):
        return _TRUTHS[True]
    return _TRUTHS[None if below(a.ends[0], b.ends[1]) else False]


def _at_corners(function: Callable[[Decimal, Decimal], Decimal], a: Span, b: Span) -> Span:
    """Applies a function whose least and greatest results lie at the ends of its operands."""
    if not (a.ends and b.ends):
        return UNKNOWN if UNKNOWN in (a, b) else _UNDEFINED
    try:
        corners = [function(x, y) for x in a.ends for y in b.ends]
    except ArithmeticError:
        return UNKNOWN if None in (a.text, b.text) else _UNDEFINED
    return between(min(corners), max(corners))


_subtract = partial(_at_corners, operator.sub)
_multiply = partial(_at_corners, operator.mul)
_negative = partial(_subtract, _TRUTHS[False])


def _divide(a: Span, b: Span) -> Span:
    may_be_zero = b.ends and b.ends[0] < 0 < b.ends[1]
    return UNKNOWN if may_be_zero else _at_corners(operator.truediv, a, b)


def _floor_divide(a: Span, b: Span) -> Span:
    if not (quotient := _divide(a, b)).ends:
        return quotient
    return between(*(end.to_integral_value(ROUND_FLOOR) for end in quotient.ends))


def _power(a: Span, b: Span) -> Span:
    may_turn = a.ends and a.ends[0] <= 0 and None in (a.text, b.text)
    return UNKNOWN if may_turn else _at_corners(_raised, a, b)


def _raised(base: Decimal, exponent: Decimal) -> Decimal:
    """Decimal's own power is exact, and too slow unless the exponent is small and whole."""
    if abs(exponent) <= _EXACT_EXPONENT and exponent == int(exponent):
        result = base**exponent
    elif base < 0:
        raise ArithmeticError
    else:
        result = Decimal(repr(float(base) ** float(exponent)))
    if not result.is_finite():
        raise ArithmeticError
    return result


def _absolute(a: Span) -> Span:
    return _at_corners(max, _at_corners(max, a, _negative(a)), _TRUTHS[False])


_ARITHMETIC: dict[type[ast.operator], Callable[[Span, Span], Span]] = {
    ast.Add: partial(_at_corners, operator.add),
    ast.Sub: _subtract,
    ast.Mult: _multiply,
    ast.Div: _divide,
    ast.FloorDiv: _floor_divide,
    ast.Mod: lambda a, b: _subtract(a, _multiply(b, _floor_divide(a, b))),
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Span]] = {
    "min": lambda *spans: reduce(partial(_at_corners, min), spans),
    "max": lambda *spans: reduce(partial(_at_corners, max), spans),
    "abs": _absolute,
}
