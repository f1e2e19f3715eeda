"""What a rank tells the collector for the sake of diagnosis, beside its steps and spans."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple

from trimtab.probe.recorder import Recorder, StepRecord
from trimtab.probe.stall import StallWatch

# A report goes early after so many steps in a row that are this much slower, which is about when
# the collector has enough to judge by. The judging is all the collector's.
_SLOW_RATIO = 1.07
_SLOW_STEPS = 8
_SLOW_NS = 10**9
_STEPS_TO_GO_BY = 32
_OVERDUE_NS = 10**9
_SURELY_OVERDUE_NS = 15 * 10**9
_OVERDUE_STEPS = 3
_MAX_UNSENT_READINGS = 100


class TracedSteps(NamedTuple):
    """Has the fields of the message TracedSteps."""

    first: int
    last: int
    start_ns: int
    end_ns: int
    finished: bool


class Heartbeat:
    def __init__(self, recorder: Recorder, auto_trace: bool, hurry: Callable[[], None]) -> None:
        self.auto_trace = auto_trace
        self._recorder = recorder
        self._hurry = hurry
        self._traced: TracedSteps | None = None
        self.scheduling: deque[tuple[int, int, int]] = deque(maxlen=_MAX_UNSENT_READINGS)
        self._latest_steps: deque[StepRecord] = deque(maxlen=_STEPS_TO_GO_BY)
        self._usual_ns = 0
        self._slow_steps = self._last_slow_step = 0
        self._stall = StallWatch(recorder)
        recorder.on_slow_step = self._on_slow_step

    @property
    def is_tracing(self) -> bool:
        return self._traced is not None and not self._traced.finished

    def note_tracing(self, all_on: bool, *, step_ended: bool) -> None:
        traced, step = self._traced, self._recorder.step_number
        if all_on == self.is_tracing:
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
        starts = [start for _, start, *_ in self._latest_steps]
        if periods := sorted(map(int.__sub__, starts[1:], starts)):
            self._usual_ns = max(1, periods[len(periods) // 2])
            self._recorder.slow_ns = round(_SLOW_RATIO * self._usual_ns)

    def traced_steps(self) -> TracedSteps | None:
        traced = self._traced
        if traced is None or traced.finished:
            return traced
        self._read_scheduling()
        return traced._replace(last=self._recorder.step_number - 1, end_ns=perf_counter_ns())

    def stall(self) -> dict[str, Any] | None:
        """The fields of a Stall message, if a step is overdue."""
        if not self._latest_steps:
            return None
        _, start, duration, _ = self._latest_steps[-1]
        now, ended = perf_counter_ns(), start + duration
        allowed = min(max(_OVERDUE_NS, _OVERDUE_STEPS * self._usual_ns), _SURELY_OVERDUE_NS)
        is_overdue = now - ended > allowed
        return self._stall.describe(ended, now) if is_overdue else None

    def _on_slow_step(self) -> None:
        step = self._recorder.step_number
        self._slow_steps = self._slow_steps + 1 if step == self._last_slow_step + 1 else 1
        self._last_slow_step = step
        if self._slow_steps == max(_SLOW_STEPS, _SLOW_NS // self._usual_ns):
            self._hurry()

    def _read_scheduling(self) -> None:
        if any(totals := self._recorder.account.read_scheduling()):
            self.scheduling.append((perf_counter_ns(), *totals))
