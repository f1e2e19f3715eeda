"""What a function's bytecode says of the instruction at which a sample found it."""

import bisect
import dis
from types import CodeType

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")
# These stand at a call's own position, and are no part of what it calls.
_AROUND_A_CALL = ("PUSH_NULL", "KW_NAMES", "EXTENDED_ARG", "LOAD_CONST", "BUILD_", "LIST_", "DICT_")
# Reading holds the interpreter, for about a millisecond a kilobyte.
_MAX_BYTES = 30_000


class Bytecode:
    def __init__(self, code: CodeType) -> None:
        self._offsets: list[int] = []
        self._callees: list[str] = []
        self._loops: list[range] = []
        # The parts of `a.b.c(x)` all begin where the call does. Python 3.10 gives no positions.
        begun_at: dict[tuple[int, int], list[str]] = {}
        for each in dis.get_instructions(code) if len(code.co_code) <= _MAX_BYTES else ():
            if each.opcode in _JUMPS:
                self._loops.append(range(each.argval, each.offset + 1))
            position = getattr(each, "positions", None)
            names = begun_at.setdefault((position[0], position[2]), []) if position else []
            self._offsets.append(each.offset)
            self._callees.append(".".join(names) if each.opname in _CALLS else "")
            if each.opname.startswith(_NAMES) and isinstance(each.argval, str):
                names.append(each.argval)
            elif each.opname != "PRECALL" and not each.opname.startswith(_AROUND_A_CALL):
                names.clear()

    def callee(self, offset: int) -> str:
        """The name by which this instruction calls a function, which has no frame if compiled."""
        index = bisect.bisect_right(self._offsets, offset)
        return self._callees[index - 1] if index else ""

    def is_in_a_loop(self, offset: int) -> bool:
        return any(offset in loop for loop in self._loops)
