"""Odd values, and every way to put one of them into a message or a document."""

import copy
import enum
import functools
import math
import os
import random

from google.protobuf.descriptor import FieldDescriptor as Type

# Whatever took one of the texts below for a shell's syntax would leave this file behind.
CANARY = "canary"
TEXTS = (
    *("", " ", ".", "..", "../../up", "a.b", "$set", "a.$b", "*", ">", "a.*.>", "a b", "a/b/c"),
    *("a\nb", "a\r\nb: c", "a\tb", "a\0b", "\x1b]0;title\x07\x1b[2J", "\x9b2J", "\u202eright"),
    *("训练-é", "مرحبا", "😀", "e\u0301", "İß", "²", "٣", "-rf", "--help", "=1+1", "@a", "a,b;c"),
    *(f"$(touch {CANARY})", f"`touch {CANARY}`", f"'; touch {CANARY}; '", f'"; touch {CANARY}; "'),
    *('a"b\\', "<script>1</script>", "[/bold]", "%s%n%2F", "{x}{", "{{.x}}", '{"$ne": 1}', "(["),
    *("NaN", "inf", "-1", "1e999", "1e-999", "9" * 30, "9" * 5000, "x" * 253, "é" * 9000),
)
DOUBLES = (
    math.nan,
    math.inf,
    -math.inf,
    1.7e308,
    -1.7e308,
    3e38,
    5e-324,
    1e-12,
    2.0**53,
    -1.0,
    0.0,
)
_INT32 = (-(2**31), 2**31 - 1, 2**20, -1, 0)
INTEGERS = (-(2**63), 2**63 - 1, 2**62, -(2**62), 2**53, 2**37, -(2**35), -1, 0)
_VALUES = {
    Type.TYPE_STRING: TEXTS,
    Type.TYPE_BYTES: (b"", b"\xff\xfe", b"\0", b"=", b"a=\0", b"../..", b"{", b"\x1f\x8b"),
    Type.TYPE_DOUBLE: DOUBLES,
    Type.TYPE_FLOAT: DOUBLES,
    Type.TYPE_INT32: _INT32,
    Type.TYPE_INT64: INTEGERS,
    Type.TYPE_UINT32: (2**32 - 1, 0),
    Type.TYPE_UINT64: (2**64 - 1, 2**63, 0),
    Type.TYPE_ENUM: (-1, 0, 1, 2, 3, 4, 99),
    Type.TYPE_BOOL: (True, False),
}
JSON_VALUES = (
    *TEXTS,
    *DOUBLES,
    *(2**63, -(2**63) - 1, 10**400, None, True, [], {}, [[]], [None], {"$ne": {}}, "\ud800"),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "0001-01-01T00:00:00Z"),
)
# In place of a value: the field is unset, or a list's first item comes twice.
ABSENT, TWICE = enum.Enum("Change", ["ABSENT", "TWICE"])


def scaled(count):
    """ODD_CASES=10 makes a search ten times as long."""
    return round(count * float(os.environ.get("ODD_CASES", "1")))


def seeded():
    return random.Random(os.environ.get("ODD_SEED", "0"))


def sample(cases, count):
    cases = list(cases)
    return seeded().sample(cases, min(len(cases), scaled(count)))


@functools.cache
def fields_of(descriptor, path=()):
    """Each field's path, and the odd values that it can be given."""
    found = {}
    for field in descriptor.fields:
        here = (*path, field.name)
        found[here] = (ABSENT, *[TWICE] * field.is_repeated, *_VALUES.get(field.type, ()))
        if field.message_type is not None:
            found |= fields_of(field.message_type, here)
    return found


def change(message, path, value):
    """Of a list or a map, the first item is changed."""
    name, *rest = path
    field, held = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if not rest and value is ABSENT:
        message.ClearField(name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        _change_map(held, field.message_type, rest, value)
    elif not rest and value is TWICE:
        held.extend(held[:1])
    elif rest:
        change((held[0] if held else held.add()) if field.is_repeated else held, rest, value)
    elif field.is_repeated:
        held[:1] = [value]
    else:
        setattr(message, name, value)


def _change_map(held, entry, path, value):
    holds_messages = entry.fields_by_name["value"].message_type is not None
    key = min(held, default="key")
    if value is TWICE or (value is ABSENT and len(path) == 1):
        return
    if path[0] == "value" and holds_messages:
        change(held[key], path[1:], value)
    elif path[0] == "value":
        held[key] = value
    elif holds_messages:
        held[value].MergeFrom(held[key])
    else:
        held[value] = held[key]
        del held[key]


def documents_like(document, only=lambda path: True):
    """The document with each part, and each key, changed to each odd value in turn."""
    for path in filter(only, _paths(document)):
        for value in (*JSON_VALUES, ABSENT):
            yield _Changed(document, path, value)
        if isinstance(path[-1], str):
            yield from (_Changed(document, path, key, is_key=True) for key in TEXTS[::4])


class _Changed:
    def __init__(self, document, path, value, *, is_key=False):
        self._original, self._path, self._value, self._is_key = document, path, value, is_key

    def __str__(self):
        return f"{self._path}{' key' * self._is_key} = {self._value!r:.50}"

    @property
    def document(self):
        parent = document = copy.deepcopy(self._original)
        *steps, last = self._path
        for step in steps:
            parent = parent[step]
        if self._is_key:
            parent[self._value] = parent.pop(last)
        elif self._value is ABSENT:
            del parent[last]
        else:
            parent[last] = self._value
        return document


def _paths(node, path=()):
    if isinstance(node, dict | list):
        for step in node if isinstance(node, dict) else range(len(node))[:1]:
            yield (*path, step)
            yield from _paths(node[step], (*path, step))
