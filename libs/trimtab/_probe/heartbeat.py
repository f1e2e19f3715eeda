"""What a rank tells the collector for the sake of diagnosis, beside its steps and spans."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter_ns
from typing import NamedTuple

from trimtab._probe.recorder import Recorder, StepRecord
from trimtab._probe.stall import StallWatch
from trimtab._shared.messages import NativeMessage

# A report goes early after so many steps in a row that are this much slower, which is about when
# the collector has enough to judge by. The judging is all the collector's.
_SLOW_RATIO = 1.07
_SLOW_STEPS = 8
_SLOW_NS = 10**9
_STEPS_TO_GO_BY = 32
_OVERDUE_NS = 10**9
_OVERDUE_STEPS = 3
_MAX_UNSENT_READINGS = 100


class TracedSteps(NamedTuple):
    """As the message."""

    first: int
    last: int
    start_ns: int
    end_ns: int
    finished: bool


class Vitals:
    def __init__(self, recorder: Recorder, auto_trace: bool, hurry: Callable[[], None]) -> None:
        self.auto_trace = auto_trace
        self._recorder = recorder
        self._hurry = hurry
        self._thread = threading.get_ident()
        self._traced: TracedSteps | None = None
        self._sent: TracedSteps | None = None
        self._scheduling: deque[tuple[int, int, int]] = deque(maxlen=_MAX_UNSENT_READINGS)
        self._latest_steps: deque[StepRecord] = deque(maxlen=_STEPS_TO_GO_BY)
        self._usual_ns = 0
        self._slow_steps = self._last_slow_step = 0
        self._stall = StallWatch(recorder)
        recorder.on_slow_step = self._on_slow_step

    def note_stepping_thread(self) -> None:
        self._thread = threading.get_ident()
        self._recorder.stepping_thread = threading.get_native_id()

    def note_tracing(self, all_on: bool, *, step_ended: bool) -> None:
        traced, step = self._traced, self._recorder.step_number
        if all_on == (traced is not None and not traced.finished):
            return
        self._read_scheduling()
        now = perf_counter_ns()
        if all_on:
            self._traced = TracedSteps(step + 1, step, now, now, finished=False)
        elif traced is not None:
            self._traced = traced._replace(last=step - (not step_ended), end_ns=now, finished=True)
            if step_ended:
                self._hurry()

    def note_steps(self, steps: Sequence[StepRecord]) -> None:
        self._latest_steps.extend(steps[-_STEPS_TO_GO_BY:])
        starts = [start for _, start, _ in self._latest_steps]
        if periods := sorted(map(int.__sub__, starts[1:], starts)):
            self._usual_ns = max(1, periods[len(periods) // 2])
            self._recorder.slow_ns = round(_SLOW_RATIO * self._usual_ns)

    def traced_steps(self) -> TracedSteps | None:
        traced = self._traced
        if traced is None or traced.finished:
            return traced
        self._read_scheduling()
        return traced._replace(last=self._recorder.step_number - 1, end_ns=perf_counter_ns())

    def fill(self, report: NativeMessage, traced: TracedSteps | None) -> None:
        """Add to a ReportRequest."""
        vitals, saves, scheduling = report.vitals, report.batch.checkpoints, report.batch.scheduling
        vitals.no_auto_trace = not self.auto_trace
        _move(self._recorder.checkpoints, saves.number, saves.start_ns, saves.duration_ns)
        _move(self._scheduling, scheduling.time_ns, scheduling.running_ns, scheduling.waiting_ns)
        if traced is not None and traced != self._sent and traced.first <= traced.last:
            self._sent = traced
            for name, value in traced._asdict().items():
                setattr(vitals.traced, name, value)
        if self._latest_steps:
            _, start, duration = self._latest_steps[-1]
            now, ended = perf_counter_ns(), start + duration
            if now - ended > max(_OVERDUE_NS, _OVERDUE_STEPS * self._usual_ns):
                self._stall.describe(vitals.stall, self._thread, ended, now)

    def _on_slow_step(self) -> None:
        step = self._recorder.step_number
        self._slow_steps = self._slow_steps + 1 if step == self._last_slow_step + 1 else 1
        self._last_slow_step = step
        if self._slow_steps == max(_SLOW_STEPS, _SLOW_NS // self._usual_ns):
            self._hurry()

    def _read_scheduling(self) -> None:
        with suppress(OSError, ValueError):
            thread = self._recorder.stepping_thread or os.getpid()
            # Not `open`, whose extra system calls each hand the interpreter over.
            file = os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)
            try:
                running, waiting, _ = map(int, os.read(file, 100).split())
            finally:
                os.close(file)
            self._scheduling.append((perf_counter_ns(), running, waiting))


def _move(rows: deque[tuple[int, int, int]], *columns: NativeMessage) -> None:
    for _ in range(len(rows)):
        for column, value in zip(columns, rows.popleft(), strict=True):
            column.append(value)
