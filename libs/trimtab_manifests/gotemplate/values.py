"""Go's view of a template's values. A string is bytes there, and may be cut in mid-character."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

# None is both nil and a variable that is missing.
Value: TypeAlias = "bool | int | float | str | Sequence[str] | Mapping[str, Value] | None"

MAX_TEXT = 2**18


class Byte(int):
    """What `index` takes from a string."""


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def is_integer(value: Value) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def type_name(value: Value) -> str:
    names = {bool: "bool", Byte: "uint8", int: "int", float: "float64", str: "string"}
    if value is None:
        return "<nil>"
    if isinstance(value, Mapping):
        return "map[string]interface {}"
    return names.get(type(value), "[]string")


def size_of(value: Value) -> int:
    """Roughly the length of the value as text."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(len(key) + size_of(item) for key, item in value.items())
    return sum(len(item) + 1 for item in value) if isinstance(value, Sequence) else 1


def check_length(length: int) -> None:
    if length > MAX_TEXT:
        raise ValueError(f"the template expands to more than {MAX_TEXT:,} characters")
