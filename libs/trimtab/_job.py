"""`trimtab.init` and the `Job` that it returns."""

import atexit
import logging
import operator
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import TypeVar

from trimtab._probe import recorder as spans
from trimtab._probe.placement import Placement, check_arguments, find_placement
from trimtab._probe.recorder import OFF, Checkpoint, Label, Recorder, Span, Step
from trimtab._shared import switches
from trimtab._shared.switches import AUTO_TRACE_VARIABLE
from trimtab._uplink.agent import Agent
from trimtab.errors import InvalidInputError

log = logging.getLogger("trimtab")
_T = TypeVar("_T")

# Tells the processes that a rank starts which rank that was.
JOINED_VARIABLE = "TRIMTAB_JOINED_AS"

_FINISH_SECONDS = 5.0
_MAX_STEP = 2**53
_NO = ("0", "false", "no", "off")


class Job:
    """One rank of a running job. Get it from `trimtab.init`.

    Each method that returns a context manager is cheap, may be called from any thread, and lets
    exceptions through. Steps should come from one thread at a time.
    """

    def __init__(self, placement: Placement, *, enabled: bool, auto_trace: bool = False) -> None:
        self._placement = placement
        self._recorder = Recorder()
        self._agent: Agent | None = None
        self._active = enabled
        # The kinds of span that the program marks itself, which `trace_torch` then leaves to it.
        self._own_kinds: set[str] = set()
        if enabled:
            self._agent = Agent(
                self._recorder, placement.join_request(), placement.world_size, auto_trace
            )

    @property
    def name(self) -> str:
        """NAMESPACE/NAME"""
        return self._placement.job

    @property
    def run_id(self) -> str:
        return self._agent.reporter.run_id if self._agent else self._placement.run_id

    @property
    def rank(self) -> int:
        return self._placement.rank

    @property
    def dropped(self) -> int:
        """How many steps and spans did not fit the buffer."""
        return self._agent.dropped if self._agent else 0

    def step(self, number: int | None = None) -> AbstractContextManager[None]:
        """One training step. Its time is always reported; the switch Step adds a span.

        Steps count from 1. After a resume, give `number` once and counting goes on from there.
        The count never falls, so numbers that begin again with each epoch are passed over.
        """
        if number is not None and not 0 <= (number := operator.index(number)) < _MAX_STEP:
            raise InvalidInputError(f"number: {number} must be a step's number, from 0")
        self._own_kinds.add(spans.STEP.name)
        return Step(self._recorder, number) if self._active else OFF

    def forward(self) -> AbstractContextManager[None]:
        """A forward pass, traced while the switch FP is on."""
        self._recorder.activity += 1
        return self._own_span(spans.FORWARD) if self._recorder.forward_on else OFF

    def backward(self) -> AbstractContextManager[None]:
        """A backward pass, traced while the switch FP is on."""
        return self._own_span(spans.BACKWARD) if self._recorder.forward_on else OFF

    def communication(self, name: str) -> AbstractContextManager[None]:
        """A collective such as "all_reduce", traced while CommunicationOperator is on."""
        self._recorder.collectives += 1
        if self._recorder.communication_on:
            return self._own_span(_communication_label(str(name)))
        return OFF

    def checkpoint(self) -> AbstractContextManager[None]:
        """The saving of a checkpoint. Its time is always reported; SaveCheckpoint adds a span."""
        self._own_kinds.add(spans.CHECKPOINT.name)
        return Checkpoint(self._recorder) if self._active else OFF

    def iterate(self, loader: Iterable[_T]) -> Iterator[_T]:
        """Yield the loader's items, tracing the wait for each while DataLoader is on."""
        self._own_kinds.add(spans.DATA_LOADER.name)
        items = iter(loader)
        while True:
            span = self._data_loader()
            span.__enter__()
            try:
                item = next(items)
            except StopIteration:
                return
            span.__exit__(None, None, None)
            yield item
            del item  # Or this batch would stay in memory while the next one loads.

    def finish(self, *, failed: bool = False, timeout: float = _FINISH_SECONDS) -> None:
        """Send what is left, waiting about `timeout` seconds at most. Also runs at exit."""
        was_active, self._active = self._active, False
        if was_active and self._agent is not None:
            os.environ.pop(JOINED_VARIABLE, None)
            self._agent.stop(int(failed), timeout)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self.finish(failed=not is_clean)

    def _own_span(self, label: Label) -> Span:
        self._own_kinds.add(label.name)
        recorder = self._recorder
        return Span(recorder, label) if recorder.cuda is None else recorder.cuda.span(label)

    def _data_loader(self) -> AbstractContextManager[None]:
        """Callers leave it open at the loader's end, since no batch was waited for."""
        self._recorder.activity += 1
        return Span(self._recorder, spans.DATA_LOADER) if self._recorder.data_loader_on else OFF

    def _go_quiet(self) -> None:
        """In a forked child, which has our memory and not our thread."""
        self._active = False
        self._recorder.set_switches(frozenset())
        self._recorder.at_boundary = self._recorder.cuda = None
        self._recorder.on_slow_step = lambda: None


_lock = threading.RLock()
_current: Job | None = None
# A child keeps its parent's jobs alive: their finalizers would write to the parent's sockets.
_inherited: list[Job] = []


def init(
    name: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    auto_trace: bool = True,
) -> Job:
    """Join the run that this process belongs to. Returns at once, whatever the services' state.

    Whatever is not given comes from the environment, and under `trimtab run` the launcher's name
    wins. Until `finish`, every call in a process returns the same job. With `auto_trace=False`
    or TRIMTAB_AUTO_TRACE=off, Trimtab never turns tracing on by itself.
    """
    global _current
    check_arguments(name, rank, world_size)
    with _lock:
        if _current is None or not (_current._active or _current._agent is None):
            auto_trace &= os.environ.get(AUTO_TRACE_VARIABLE, "").lower() not in _NO
            _current = _start(name, rank, world_size, auto_trace)
        return _current


def is_disabled() -> bool:
    return os.environ.get("TRIMTAB_DISABLED", "").lower() not in ("", *_NO)


def current_job() -> Job | None:
    return _current


def _start(name: str | None, rank: int | None, world_size: int | None, auto_trace: bool) -> Job:
    try:
        placement = find_placement(name, rank, world_size)
        job = Job(placement, enabled=not is_disabled(), auto_trace=auto_trace)
    except (InvalidInputError, OSError, RuntimeError) as error:
        log.warning("trimtab: %s. Training goes on without Trimtab.", error)
        return Job(Placement(name or "", "", rank or 0, 1, is_owner=False), enabled=False)
    if job._active:
        os.environ[JOINED_VARIABLE] = str(job.rank)
    # A multiprocessing worker leaves without running atexit's functions.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _finish_at_exit, exitpriority=0)
    return job


@atexit.register
def _finish_at_exit() -> None:
    if _current is not None:
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        _current.finish(failed=crashed or isinstance(sys.exc_info()[1], Exception))


def _after_fork_in_child() -> None:
    global _current, _lock
    _lock = threading.RLock()
    if _current is not None:
        _current._go_quiet()
        _inherited.append(_current)
        _current = None


os.register_at_fork(after_in_child=_after_fork_in_child)


@lru_cache(maxsize=1024)
def _communication_label(name: str) -> Label:
    return Label(switches.COMMUNICATION, name[:100].encode(errors="replace").decode())
