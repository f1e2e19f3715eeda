"""Times spans with CUDA events, and never waits for the device.

A span records two events on the current stream, and is read at the end of a later step, once
both have happened. That is done in the training thread, because asking about an event from
another thread would break a CUDA graph that is being captured.
"""

import logging
import sys
from collections import deque
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, NamedTuple

from trimtab.probe.spans import Label, Span, SpanBuffer

log = logging.getLogger("trimtab")

_MAX_PENDING = 10_000
# An elapsed time is a 32-bit float of milliseconds, good to a microsecond for about this long.
_ANCHOR_VALID_NS = 8 * 10**9


class _Anchor(NamedTuple):
    """Ties the device's clock to the host's: an event on an idle stream happens at once."""

    event: Any
    host_ns: int


class _Pending(NamedTuple):
    label: Label
    step: int
    thread: int
    anchor: _Anchor
    start: Any
    end: Any


def cuda_in_use() -> Any:
    """`torch.cuda` if the program has begun to use it. Never imports or initialises anything."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "_initialized", False) else None


class CudaTimer:
    def __init__(self, buffer: SpanBuffer, cuda: Any) -> None:
        self.buffer = buffer
        self._cuda = cuda
        self._idle_streams: dict[int, Any] = {}
        self._anchors: dict[int, _Anchor] = {}
        self._pending: deque[_Pending] = deque()
        self._broken = False

    def span(self, label: Label) -> Span:
        return Span(self.buffer, label) if self._broken else _DeviceSpan(self, label)

    def begin(self) -> tuple[_Anchor, Any] | None:
        try:
            if not self._cuda.is_current_stream_capturing():
                return self._anchor(), self._event()
        except RuntimeError as error:
            self._give_up(error)
        return None

    def end(self, label: Label, step: int, thread: int, anchor: _Anchor, start: Any) -> None:
        try:
            if len(self._pending) >= _MAX_PENDING or self._cuda.is_current_stream_capturing():
                self.buffer.dropped += 1
            else:
                self._pending.append(_Pending(label, step, thread, anchor, start, self._event()))
        except RuntimeError as error:
            self._give_up(error)

    def collect(self) -> None:
        """Record the spans that the device has finished."""
        try:
            if not self._pending or self._cuda.is_current_stream_capturing():
                return
            while self._pending and _has_happened(self._pending[0]):
                label, step, thread, anchor, start, end = self._pending.popleft()
                start_ns = anchor.host_ns + round(anchor.event.elapsed_time(start) * 1e6)
                duration_ns = max(0, round(start.elapsed_time(end) * 1e6))
                self.buffer.add((label._replace(device=True), step, start_ns, duration_ns, thread))
        except (RuntimeError, ValueError, IndexError) as error:
            self._give_up(error)

    def close(self) -> None:
        self.collect()
        self.buffer.dropped += len(self._pending)
        self._pending.clear()

    def _event(self, stream: Any = None) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def _anchor(self) -> _Anchor:
        device = self._cuda.current_device()
        anchor = self._anchors.get(device)
        if anchor is None or perf_counter_ns() - anchor.host_ns > _ANCHOR_VALID_NS:
            if device not in self._idle_streams:
                self._idle_streams[device] = self._cuda.Stream()
            anchor = _Anchor(self._event(self._idle_streams[device]), perf_counter_ns())
            self._anchors[device] = anchor
        return anchor

    def _give_up(self, error: Exception) -> None:
        log.warning("CUDA events failed, so spans are timed on the host from now on: %s", error)
        self._broken = True
        self.buffer.dropped += len(self._pending)
        self._pending.clear()


def _has_happened(span: _Pending) -> bool:
    return all(event.query() for event in (span.end, span.start, span.anchor.event))


class _DeviceSpan(Span):
    __slots__ = ("_begun", "_timer")

    def __init__(self, timer: CudaTimer, label: Label) -> None:
        super().__init__(timer.buffer, label)
        self._timer = timer

    def __enter__(self) -> None:
        self._step = self._buffer.step_number
        self._thread = get_native_id()
        self._begun = self._timer.begin()

    def __exit__(self, *exception: Any) -> None:
        if self._begun is not None:
            self._timer.end(self._label, self._step, self._thread, *self._begun)
