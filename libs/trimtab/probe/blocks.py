"""The `with` blocks that a job hands out. Each may also be entered and left by hand."""

from threading import get_ident
from time import perf_counter_ns
from typing import Any

from trimtab.probe.account import Account
from trimtab.probe.recorder import Recorder
from trimtab.probe.spans import Span


class Block:
    """Accounts for the time inside it, and leaves a span while its switch is on."""

    __slots__ = ("_is_accounted", "_name", "_recorder", "_span")

    def __init__(self, recorder: Recorder, name: str, span: Span | None = None) -> None:
        self._recorder = recorder
        self._name = name
        self._span = span
        self._is_accounted = False

    def __enter__(self) -> None:
        account = self._recorder.account
        if get_ident() == account.thread:
            self._is_accounted = account.enter(self._name)
            if not self._is_accounted:
                self._span = None
        if self._span is not None:
            self._span.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._span is not None:
            self._span.__exit__()
            self._span = None
        if self._is_accounted:
            self._is_accounted = False
            self._recorder.account.leave(self._name)

    def detach(self) -> None:
        """The thread goes on with other things. The span stays open until the block is left."""
        if self._is_accounted:
            self._is_accounted = False
            self._recorder.account.leave(self._name)

    def discard(self) -> None:
        """Leave no span."""
        self._span = None


class Checkpoint(Block):
    """A save, whose time is always reported, since a short trace would seldom meet one."""

    __slots__ = ("_start", "_step")

    def __enter__(self) -> None:
        super().__enter__()
        self._step, self._start = self._recorder.step_number, perf_counter_ns()

    def __exit__(self, *exception: Any) -> None:
        # A save in the background is not accounted for, and holds nothing up.
        if self._is_accounted and self._recorder.last_start:
            duration = perf_counter_ns() - self._start
            self._recorder.checkpoints.append((self._step, self._start, duration))
        super().__exit__()


class Mark(Block):
    """Marks a script's own pass while that is not traced. It reads no clock, and is reused."""

    __slots__ = ("_account",)

    def __init__(self, recorder: Recorder, name: str) -> None:
        super().__init__(recorder, name)
        self._account: Account = recorder.account

    def __enter__(self) -> None:
        self._account.mark = self._name

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        self._account.mark = ""


class _Off(Block):
    __slots__ = ()

    def __init__(self) -> None:
        self._span, self._is_accounted = None, False

    def __enter__(self) -> None:
        pass


OFF = _Off()
