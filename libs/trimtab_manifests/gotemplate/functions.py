"""The built-in functions. Refusals are `ValueError`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote_plus

from trimtab_manifests.gotemplate import values as go
from trimtab_manifests.gotemplate.printing import sprint, sprintf, sprintln
from trimtab_manifests.gotemplate.values import Value

NO_VALUE = "<no value>"
_HTML = str.maketrans(
    {"\0": "\ufffd", '"': "&#34;", "'": "&#39;", "&": "&amp;", "<": "&lt;", ">": "&gt;"}
)


class Function(NamedTuple):
    call: Callable[..., Value]
    fewest: int
    most: int | None = None


def _kind(value: Value) -> str:
    return "int" if go.is_integer(value) else go.type_name(value)


def _incomparable(left: Value, right: Value) -> ValueError:
    kinds = {_kind(left), _kind(right)}
    cure = '; an item\'s value is a string, so write "1" for 1' * (kinds == {"string", "int"})
    return ValueError(f"cannot compare {go.type_name(left)} with {go.type_name(right)}{cure}")


def _equal(first: Value, *others: Value) -> bool:
    for other in others:
        are_alike = _kind(first) == _kind(other) and isinstance(first, int | float | str)
        if not (are_alike or first is None or other is None):
            raise _incomparable(first, other)
        if first == other:
            return True
    return False


def _less(left: Any, right: Any) -> bool:
    if _kind(left) != _kind(right) or _kind(left) not in ("int", "float64", "string"):
        raise _incomparable(left, right)
    return bool(go.to_bytes(left) < go.to_bytes(right) if isinstance(left, str) else left < right)


def _length(value: Value) -> int:
    if not isinstance(value, Sequence | Mapping):
        raise ValueError(f"{go.type_name(value)} has no length")
    return len(go.to_bytes(value) if isinstance(value, str) else value)


def _position(index: Value, end: int) -> int:
    if not isinstance(index, int) or isinstance(index, bool):
        raise ValueError(f"an index must be a whole number, not {go.type_name(index)}")
    if not 0 <= index < end:
        raise ValueError(f"index {index} is out of range")
    return index


def _index(value: Value, *indexes: Value) -> Value:
    if value is None:
        raise ValueError("the value is missing; is there an item of that name?")
    for index in indexes:
        if isinstance(value, str):
            value = go.Byte(go.to_bytes(value)[_position(index, _length(value))])
        elif isinstance(value, Sequence):
            value = value[_position(index, len(value))]
        elif isinstance(value, Mapping) and isinstance(index, str):
            value = value.get(index)
        else:
            raise ValueError(f"cannot index {go.type_name(value)} with {go.type_name(index)}")
    return value


def _slice(value: Value, *indexes: Value) -> Value:
    if not isinstance(value, Sequence) or (isinstance(value, str) and len(indexes) > 2):
        raise ValueError(f"cannot slice {go.type_name(value)} with {len(indexes)} indexes")
    bounds = [_position(index, _length(value) + 1) for index in indexes]
    if bounds != sorted(bounds):
        raise ValueError("the indexes must not fall")
    part = slice(*[*bounds, None, None][:2])
    return go.from_bytes(go.to_bytes(value)[part]) if isinstance(value, str) else value[part]


def _text_of(values: Sequence[Value]) -> str:
    return sprint(*(NO_VALUE if value is None else value for value in values))


def _javascript(*values: Value) -> str:
    def escaped(character: str) -> str:
        if character in "\\'\"":
            return f"\\{character}"
        is_plain = character.isprintable() or character == "\x7f"
        return character if is_plain and character not in "<>&=" else f"\\u{ord(character):04X}"

    return "".join(map(escaped, _text_of(values)))


# `and` and `or` get only the arguments up to the one that decides, which is their result.
FUNCTIONS = {
    "and": Function(lambda *values: values[-1], 1),
    "or": Function(lambda *values: values[-1], 1),
    "not": Function(lambda value: not value, 1, 1),
    "eq": Function(_equal, 2),
    "ne": Function(lambda left, right: not _equal(left, right), 2, 2),
    "lt": Function(_less, 2, 2),
    "le": Function(lambda left, right: not _less(right, left), 2, 2),
    "gt": Function(lambda left, right: _less(right, left), 2, 2),
    "ge": Function(lambda left, right: not _less(left, right), 2, 2),
    "len": Function(_length, 1, 1),
    "index": Function(_index, 1),
    "slice": Function(_slice, 1, 4),
    "print": Function(sprint, 0),
    "println": Function(sprintln, 0),
    "printf": Function(sprintf, 1),
    "html": Function(lambda *values: _text_of(values).translate(_HTML), 0),
    "js": Function(_javascript, 0),
    "urlquery": Function(lambda *values: quote_plus(go.to_bytes(_text_of(values))), 0),
}
