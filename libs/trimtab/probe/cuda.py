"""Times spans with CUDA events, and never waits for the device.

A span records two events on the current stream, and is read at the end of a later step, once
both have happened. Asking about an event, from any thread, breaks a CUDA graph that is being
captured, so nothing is recorded or read meanwhile.
"""

import ctypes
import logging
import sys
from collections import deque
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, NamedTuple

from trimtab.probe.spans import Label, Span, SpanBuffer
from trimtab_core import switches

log = logging.getLogger("trimtab")

# Ends the name of a collective that runs on a stream of its own, beside the step's kernels.
OVERLAPPED = " (overlapped)"
# The ids of the CUDA graphs that any thread is capturing. CUDA tells only of the caller's stream.
graphs_in_capture: set[int] = set()

_MAX_PENDING = 10_000
# An elapsed time is a 32-bit float of milliseconds, good to a microsecond for about this long.
_ANCHOR_VALID_NS = 8 * 10**9
# Without this flag, a stream waits for all that is queued on the default one.
_NON_BLOCKING = 1
_DEFAULT_STREAM = 0
# PyTorch raises the first for any CUDA error. The others come of a build that is not as we expect.
_FAILURES = (RuntimeError, ValueError, AttributeError, OSError)


class _Anchor(NamedTuple):
    """Ties the device's clock to the host's: an event on an idle stream happens at once."""

    event: Any
    host_ns: int


class _Begun(NamedTuple):
    label: Label
    step: int
    thread: int
    stream: Any
    anchor: _Anchor
    start: Any


def cuda_in_use() -> Any:
    """`torch.cuda` if the program has begun to use it. Never imports or initialises anything."""
    cuda: Any = sys.modules.get("torch.cuda")
    # A forked child inherits the flag, and cannot use CUDA.
    return cuda if getattr(cuda, "_initialized", False) and cuda.is_initialized() else None


def open_gpus() -> list[str]:
    """NVML's UUIDs of the GPUs on which this process has a context. Any thread may ask."""
    if graphs_in_capture or (cuda := cuda_in_use()) is None:
        return []
    try:
        devices = filter(_has_context, range(cuda.device_count()))
        return [f"GPU-{cuda.get_device_properties(each).uuid}" for each in devices]
    except _FAILURES:
        return []


def _has_context(device: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(device))


def _stream_of_our_own(cuda: Any) -> Any:
    """Makes a stream on the current device.

    `torch.cuda.Stream()` hands out the same 32 in turn, so NCCL or the job may be using any of
    them. The runtime's function is looked up among the libraries that PyTorch has loaded.
    """
    torch = sys.modules["torch"]
    runtime = ctypes.CDLL(torch._C.__file__)
    create = getattr(runtime, f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags")
    handle = ctypes.c_void_p()
    if status := create(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"no stream could be made: error {status}")
    return cuda.ExternalStream(handle.value)


class CudaTimer:
    def __init__(self, buffer: SpanBuffer, cuda: Any) -> None:
        self.buffer = buffer
        self._cuda = cuda
        # These three are by device. The step's stream is that of the last step or pass.
        self._idle_streams: dict[int, Any] = {}
        self._step_streams: dict[int, int] = {}
        self._anchors: dict[int, _Anchor] = {}
        self._pending: deque[tuple[_Begun, Any]] = deque()
        self._broken = False

    def span(self, label: Label) -> Span:
        """The host times it where an event would make a context on a GPU that the job leaves be."""
        try:
            if not self._broken and _has_context(self._cuda.current_device()):
                return _DeviceSpan(self, label)
        except _FAILURES as error:
            self._give_up(error)
        return Span(self.buffer, label)

    def begin(self, label: Label) -> _Begun | None:
        try:
            if self._is_capturing():
                return None
            device, stream = self._cuda.current_device(), self._cuda.current_stream()
            if label.switch != switches.COMMUNICATION:
                self._step_streams[device] = stream.cuda_stream
            elif stream.cuda_stream != self._step_streams.get(device, _DEFAULT_STREAM):
                label = label._replace(name=label.name + OVERLAPPED)
            step, anchor = self.buffer.step_number, self._anchor(device)
            return _Begun(label, step, get_native_id(), stream, anchor, self._event(stream))
        except _FAILURES as error:
            self._give_up(error)
            return None

    def end(self, begun: _Begun) -> None:
        try:
            if len(self._pending) >= _MAX_PENDING or self._is_capturing():
                self.buffer.dropped += 1
            else:
                self._pending.append((begun, self._event(begun.stream)))
        except _FAILURES as error:
            self._give_up(error)

    def collect(self) -> None:
        """Record the spans that the device has finished."""
        try:
            while self._pending and not self._is_capturing() and _has_happened(*self._pending[0]):
                (label, step, thread, _, anchor, start), end = self._pending.popleft()
                start_ns = anchor.host_ns + round(anchor.event.elapsed_time(start) * 1e6)
                duration_ns = max(0, round(start.elapsed_time(end) * 1e6))
                self.buffer.add((label._replace(device=True), step, start_ns, duration_ns, thread))
        except (*_FAILURES, IndexError) as error:
            self._give_up(error)

    def close(self) -> None:
        self.collect()
        self.buffer.dropped += len(self._pending)
        self._pending.clear()

    def _is_capturing(self) -> bool:
        return bool(graphs_in_capture or self._cuda.is_current_stream_capturing())

    def _event(self, stream: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def _anchor(self, device: int) -> _Anchor:
        anchor = self._anchors.get(device)
        if anchor is None or perf_counter_ns() - anchor.host_ns > _ANCHOR_VALID_NS:
            if device not in self._idle_streams:
                self._idle_streams[device] = _stream_of_our_own(self._cuda)
            anchor = _Anchor(self._event(self._idle_streams[device]), perf_counter_ns())
            self._anchors[device] = anchor
        return anchor

    def _give_up(self, error: Exception) -> None:
        log.warning("CUDA events failed, so spans are timed on the host from now on: %s", error)
        self._broken = True
        self.buffer.dropped += len(self._pending)
        self._pending.clear()


def _has_happened(begun: _Begun, end: Any) -> bool:
    return all(event.query() for event in (end, begun.start, begun.anchor.event))


class _DeviceSpan(Span):
    __slots__ = ("_begun", "_timer")

    def __init__(self, timer: CudaTimer, label: Label) -> None:
        super().__init__(timer.buffer, label)
        self._timer = timer

    def __enter__(self) -> None:
        self._begun = self._timer.begin(self._label)

    def __exit__(self, *exception: Any) -> None:
        if self._begun is not None:
            self._timer.end(self._begun)
