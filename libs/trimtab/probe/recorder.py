"""The hot path: what runs in the training thread at every step and span. It takes no lock."""

from collections import deque
from collections.abc import Callable
from threading import get_ident, get_native_id
from time import perf_counter_ns
from typing import Any

from trimtab.probe.account import Account
from trimtab.probe.cuda import CudaTimer
from trimtab.probe.memory import GpuMemory, HolderSearch
from trimtab.probe.spans import MAX_UNDRAINED, STEP, Label, Span, SpanBuffer
from trimtab_core import phases, switches

_MAX_UNSENT_CHECKPOINTS = 1000

# Number, start, duration, work.
StepRecord = tuple[int, int, int, float]


class Recorder(SpanBuffer):
    def __init__(self) -> None:
        super().__init__()
        self.account = Account()
        self.step_on = self.forward_on = self.communication_on = False
        self.data_loader_on = self.checkpoint_on = False
        self.steps: deque[StepRecord] = deque()
        self.cuda: CudaTimer | None = None
        self.gpu_memory = GpuMemory()
        self.holders = HolderSearch()
        # Set only while something waits for the start (False) or the end (True) of a step.
        self.at_boundary: Callable[[bool], None] | None = None
        self.open_step: Step | None = None
        # The work of the step under way, or between steps of the next one.
        self.work = 0.0
        self.on_first_step: Callable[[], None] = lambda: None
        # Step, start, duration.
        self.checkpoints: deque[tuple[int, int, int]] = deque(maxlen=_MAX_UNSENT_CHECKPOINTS)
        # Batches and passes, which show that a rank that makes no steps is still at work.
        self.activity = 0
        # Counted whatever the switches say: in a hang, the rank with the fewest is the one awaited.
        self.collectives = 0
        # A step that starts later than this after the one before calls `on_slow_step`.
        self.slow_ns = 2**62
        self.on_slow_step: Callable[[], None] = lambda: None
        self.last_start = 0

    def set_switches(self, on: frozenset[str]) -> None:
        self.step_on = switches.STEP in on
        self.forward_on = switches.FORWARD in on
        self.communication_on = switches.COMMUNICATION in on
        self.data_loader_on = switches.DATA_LOADER in on
        self.checkpoint_on = switches.CHECKPOINT in on

    def compute_span(self, label: Label) -> Span:
        """A span of work that runs on the GPU if there is one."""
        return Span(self, label) if self.cuda is None else self.cuda.span(label)


class Step:
    __slots__ = ("_level", "_number", "_on_device", "_recorder", "_start", "_traced", "_work")

    def __init__(
        self, recorder: Recorder, number: int | None, work: float | None = None, level: int = 0
    ) -> None:
        """A step inside another is no step, unless it comes from a higher `level`."""
        self._recorder = recorder
        self._number = number
        self._work = work
        self._level = level

    def __enter__(self) -> None:
        recorder = self._recorder
        if recorder.open_step is not None and recorder.open_step._level >= self._level:
            return
        recorder.open_step = self
        if self._number is not None and (
            self._number > recorder.step_number or not recorder.last_start
        ):
            recorder.step_number = self._number
        if get_ident() != recorder.account.thread:
            recorder.account.follow_this_thread()
        if (at_boundary := recorder.at_boundary) is not None:
            at_boundary(False)
        self._traced = recorder.step_on
        self._on_device = None
        if self._traced and recorder.cuda is not None:
            self._on_device = recorder.cuda.span(STEP)
            self._on_device.__enter__()
        recorder.account.enter(phases.STEP)
        self._start = perf_counter_ns()

    def discard(self) -> None:
        """What was begun turned out to be no step, so it is left now and not counted."""
        recorder = self._recorder
        if recorder.open_step is self:
            recorder.open_step, recorder.work = None, 0.0
            recorder.account.leave(phases.STEP)

    def __exit__(self, *exception: Any) -> None:
        recorder = self._recorder
        if recorder.open_step is not self:
            return
        recorder.open_step = None
        number, start, now = recorder.step_number, self._start, perf_counter_ns()
        work = recorder.work if self._work is None else self._work
        recorder.work = 0.0
        recorder.account.leave(phases.STEP)
        recorder.account.end_step(number, work, now)
        if self._on_device is not None:
            self._on_device.__exit__()
        elif self._traced:
            recorder.add((STEP, number, start, now - start, get_native_id()))
        if len(recorder.steps) < MAX_UNDRAINED:
            recorder.steps.append((number, start, now - start, work))
        else:
            recorder.dropped += 1
        if not recorder.last_start:
            recorder.on_first_step()
        elif start - recorder.last_start > recorder.slow_ns:
            recorder.on_slow_step()
        recorder.last_start = start
        if (at_boundary := recorder.at_boundary) is not None:
            at_boundary(True)
        recorder.step_number += 1
        if recorder.holders.risen_bytes:
            recorder.holders.take_census()
        if recorder.cuda is not None:
            recorder.cuda.collect()
            recorder.gpu_memory.read_if_due(now)
