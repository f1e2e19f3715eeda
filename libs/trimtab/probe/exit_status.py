"""How a Python with no launcher is ending. Its exit handlers are not told the exit status."""

import functools
import gc
import opcode
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from trimtab.probe import exits
from trimtab.probe.exits import Note

_fatal_exit: Note | None = None


class _Token:
    """Dies with its SystemExit. If no Python code is running then, that may have ended Python."""

    def __init__(self, note: Note) -> None:
        self._note, self._is_finalizing = note, sys.is_finalizing
        # Our own frames hold the exception, and would keep it alive in a cycle.
        callers = traceback.walk_stack(sys._getframe())
        self._calls = [(each, each.f_lasti) for each, _ in callers if _is_the_jobs(each)]

    def __del__(self) -> None:
        global _fatal_exit
        # One that the job has kept dies while the interpreter is taken apart.
        if self._is_finalizing() or sys._getframe().f_back is not None:
            return
        if all(_has_unwound(*each) for each in self._calls):
            _fatal_exit = self._note

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the exception, as in another process, has no token."""
        return tuple, ()


@functools.cache
def watch_exits() -> None:
    """Sees calls of `sys.exit` that look the name up after this, and a script's own SystemExit."""
    exits.Watched(sys, "exit", _exit)
    if threading.current_thread() is threading.main_thread():
        with suppress(AttributeError):
            _watch_the_last_flush(_outermost_frame())


def _watch_the_last_flush(script: FrameType) -> None:
    """Python flushes standard error as a script ends, while it still holds the SystemExit."""
    stream: Any = sys.stderr
    flush_through, main_thread = stream.flush, threading.get_ident()
    # The frame is let go of afterwards, so that the script's files are closed as they would be.
    running = [script]

    def flush() -> None:
        if running and threading.get_ident() == main_thread and _outermost_frame() not in running:
            with suppress(Exception):
                _find_the_exit(running.pop())
        flush_through()

    stream.flush = flush


def _find_the_exit(script: FrameType) -> None:
    global _fatal_exit
    if opcode.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
        return
    alive = [each for each in gc.get_objects() if issubclass(type(each), SystemExit)]
    for error in alive:
        # Only the interpreter holds the one that is on its way out. The job may have kept others.
        is_kept = any(each is not alive for each in gc.get_referrers(error))
        # A sample of this frame keeps the exception alive, so its token cannot be waited for.
        if not is_kept:
            stack = exits.chain_of(error)[0]["stack"]
            _fatal_exit = _note_of(error.code, error.__context__) | {"stack": stack}


def _outermost_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def how_it_is_ending() -> Note | None:
    """None unless the program is failing: then its `status`, `chain` of exceptions and `stack`."""
    error = exits.uncaught() or sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return _note_of(error.code, error.__context__) if error.code else None
    if error is not None:
        return {"status": 1, "chain": exits.chain_of(error), "stack": []}
    return _fatal_exit if _fatal_exit and _fatal_exit["status"] else None


def _is_the_jobs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") != __name__


def _has_unwound(frame: FrameType, position: int) -> bool:
    """Whether the frame let the exit through, and did not put another in its place."""
    code = frame.f_code
    has_cleaned_up = opcode.opname[code.co_code[frame.f_lasti]] == "RERAISE"
    return frame.f_lasti == position or (has_cleaned_up and "SystemExit" not in code.co_names)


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
