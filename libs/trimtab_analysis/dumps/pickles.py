"""Reads a pickle of plain data, and nothing else.

`pickle.Unpickler` can be kept from importing, but a few bytes still make it allocate gigabytes
for its memo, or overflow the C stack in hashing a nested key. This knows only the opcodes that
build lists, dicts, text and numbers, so there is no call that a file could ask for.
"""

import pickle
import struct
from typing import Any

from trimtab_core.errors import InvalidInputError

_Table = dict[int, struct.Struct]


def _table(**formats: str) -> _Table:
    return {getattr(pickle, name)[0]: struct.Struct(each) for name, each in formats.items()}


# The opcodes that are followed by a number of a fixed size.
_GETS = _table(BINGET="<B", LONG_BINGET="<I")
_PUTS = _table(BINPUT="<B", LONG_BINPUT="<I")
_NUMBERS = _table(BININT1="<B", BININT2="<H", BININT="<i", BINFLOAT=">d")
_SIZED = _table(SHORT_BINUNICODE="<B", BINUNICODE="<I", LONG1="<B")
_SKIPPED = _table(PROTO="<B", FRAME="<Q")
_ARGUMENTS = _GETS | _PUTS | _NUMBERS | _SIZED | _SKIPPED

_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_EMPTY = {pickle.EMPTY_LIST[0]: list, pickle.EMPTY_TUPLE[0]: list, pickle.EMPTY_DICT[0]: dict}
_SHORT_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_MARK, _STOP, _MEMOIZE, _LONG = pickle.MARK + pickle.STOP + pickle.MEMOIZE + pickle.LONG1
_TUPLE, _APPEND, _APPENDS = pickle.TUPLE + pickle.APPEND + pickle.APPENDS
_SET_ITEM, _SET_ITEMS = pickle.SETITEM + pickle.SETITEMS


def load_plain(data: bytes, most_values: int) -> Any:
    """As in JSON, a tuple comes back as a list, and every key as text.

    Damage raises ValueError, TypeError, LookupError, AttributeError or `struct.error`.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    at = 0
    for _ in range(most_values):
        code = data[at]
        at += 1
        if argument := _ARGUMENTS.get(code):
            (number,) = argument.unpack_from(data, at)
            at += argument.size
            if code in _GETS:
                stack.append(memo[number])
            elif code in _NUMBERS:
                stack.append(number)
            elif code in _PUTS:
                memo[number] = stack[-1]
            elif code in _SIZED:
                stack.append(_decoded(code, data[at : at + number]))
                at += number
        elif code == _STOP:
            return stack.pop()
        elif code == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        else:
            _build(code, stack, marks)
    raise InvalidInputError(f"over {most_values:,} values; lower TORCH_FR_BUFFER_SIZE")


def _decoded(code: int, data: bytes) -> int | str:
    if code == _LONG:
        return int.from_bytes(data, "little", signed=True)
    return data.decode(errors="replace")


def _build(code: int, stack: list[Any], marks: list[int]) -> None:
    if code == _MARK:
        marks.append(len(stack))
    elif code in _EMPTY:
        stack.append(_EMPTY[code]())
    elif code in _CONSTANTS:
        stack.append(_CONSTANTS[code])
    elif code in (_APPENDS, _APPEND):
        items = _take(stack, marks.pop() if code == _APPENDS else -1)
        stack[-1].extend(items)
    elif code in (_SET_ITEMS, _SET_ITEM):
        items = _take(stack, marks.pop() if code == _SET_ITEMS else -2)
        stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
    elif code == _TUPLE or code in _SHORT_TUPLES:
        stack.append(_take(stack, marks.pop() if code == _TUPLE else -_SHORT_TUPLES[code]))
    else:
        raise InvalidInputError(
            "is a pickle of more than plain data, which could run code and was not loaded; "
            "give the dump as PyTorch wrote it"
        )


def _take(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items


def _key(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError("a key is neither text nor a number")
    return str(value)
