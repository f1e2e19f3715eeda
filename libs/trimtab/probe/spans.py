"""Spans, and the bounded buffer in which they wait for the probe's thread."""

from collections import deque
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, NamedTuple

from trimtab_core import switches

# Reached only if the probe's thread is stuck, or by a loop of empty spans.
MAX_UNDRAINED = 200_000


class Label(NamedTuple):
    """Has the fields of the message SpanLabel."""

    switch: str
    name: str
    device: bool = False
    group: str = ""
    data_type: str = ""
    elements: int = 0


STEP = Label(switches.STEP, "step")
FORWARD = Label(switches.FORWARD, "forward")
BACKWARD = Label(switches.FORWARD, "backward")
DATA_LOADER = Label(switches.DATA_LOADER, "dataloader")
CHECKPOINT = Label(switches.CHECKPOINT, "save_checkpoint")

# Label, step, start, duration, thread.
SpanRecord = tuple[Label, int, int, int, int]


class SpanBuffer:
    def __init__(self) -> None:
        self.spans: deque[SpanRecord] = deque()
        self.dropped = 0
        # The step under way, or between steps the next one.
        self.step_number = 1

    def add(self, record: SpanRecord) -> None:
        if len(self.spans) < MAX_UNDRAINED:
            self.spans.append(record)
        else:
            self.dropped += 1


class Span:
    __slots__ = ("_buffer", "_label", "_start", "_step", "_thread")

    def __init__(self, buffer: SpanBuffer, label: Label) -> None:
        self._buffer = buffer
        self._label = label

    def __enter__(self) -> None:
        self._step = self._buffer.step_number
        self._thread = get_native_id()
        self._start = perf_counter_ns()

    def __exit__(self, *exception: Any) -> None:
        duration = perf_counter_ns() - self._start
        spans = self._buffer.spans
        if len(spans) < MAX_UNDRAINED:
            spans.append((self._label, self._step, self._start, duration, self._thread))
        else:
            self._buffer.dropped += 1
