"""How a Python with no launcher is ending. Its exit handlers are not told the exit status."""

import functools
import sys
from typing import Any, NoReturn

from trimtab.probe import exits
from trimtab.probe.exits import Note

_fatal_exit: Note | None = None


class _Token:
    """Dies with its SystemExit. If no Python code is running then, none has caught it."""

    def __init__(self, note: Note) -> None:
        self._note, self._frame = note, sys._getframe

    def __del__(self) -> None:
        global _fatal_exit
        if self._frame().f_back is None:
            _fatal_exit = self._note

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the exception, as in another process, has no token."""
        return tuple, ()


@functools.cache
def watch_exits() -> None:
    """Only calls of `sys.exit` that look the name up after this are seen."""
    exits.Watched(sys, "exit", _exit)


def how_it_is_ending() -> Note | None:
    """None unless the program is failing: then its `status`, `chain` of exceptions and `stack`."""
    error = exits.uncaught() or sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return _note_of(error.code, error.__context__) if error.code else None
    if error is not None:
        return {"status": 1, "chain": exits.chain_of(error), "stack": []}
    return _fatal_exit if _fatal_exit and _fatal_exit["status"] else None


def _exit(code: Any = None, /) -> NoReturn:
    # The exception is never bound to a name here, which would keep it alive in a cycle.
    raise _with_token(SystemExit(code) if code is not None else SystemExit())


def _with_token(error: SystemExit) -> SystemExit:
    vars(error)["_trimtab"] = _Token(_note_of(error.code, sys.exc_info()[1]))
    return error


def _note_of(code: object, handled: BaseException | None) -> Note:
    return {
        "status": exits.status_of(code),
        "chain": exits.chain_of(handled) if handled else [],
        "stack": exits.stack_from(sys._getframe()),
    }
