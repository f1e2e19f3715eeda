"""Takes a torch.profiler trace of chosen steps, in the training thread."""

import gc
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from trimtab.probe.cuda import cuda_in_use, graphs_in_capture

_OWN_PROFILER = "the program is running a profiler of its own"


class Capture(NamedTuple):
    id: str
    first_step: int
    steps: int


class Captured(NamedTuple):
    capture_id: str
    # The trace, in a temporary file that the receiver deletes.
    file: str = ""
    error: str = ""
    too_late: bool = False


class Capturer:
    def __init__(self, deliver: Callable[[Captured], None]) -> None:
        self._deliver = deliver
        self._requested: Capture | None = None
        self._handled_id = ""
        self._running: Capture | None = None
        self._profiler: Any = None
        self._step_marker = ExitStack()
        self._giving_way = ExitStack()

    @property
    def is_busy(self) -> bool:
        requested = self._requested
        return self._running is not None or bool(requested and requested.id != self._handled_id)

    def request(self, capture: Capture) -> None:
        """From any thread. A new request replaces one that is waiting or under way."""
        self._requested = capture

    def at_boundary(self, step: int, step_ended: bool) -> None:
        if graphs_in_capture:
            return  # The profiler waits for the device to start or stop, which would break it.
        capture = self._running or self._requested
        try:
            if step_ended:
                self._after_step(step)
            else:
                self._before_step(step)
        except Exception as error:  # Whatever the profiler does, training goes on.
            if capture is not None:
                self._fail(capture, f"torch.profiler failed: {error!r}")

    def close(self) -> None:
        if self.is_busy and (capture := self._running or self._requested):
            self._fail(capture, "the job ended before the last of the steps")

    def _before_step(self, step: int) -> None:
        requested = self._requested
        if requested is not None and requested.id != self._handled_id:
            if self._running is not None:
                self._fail(self._running, "a newer capture replaced this one")
            if "torch" not in sys.modules:
                self._fail(requested, "the program does not use PyTorch")
            elif step > requested.first_step:
                self._fail(requested, f"step {requested.first_step} had passed", too_late=True)
            elif step == requested.first_step:
                self._start(requested)
        if self._running is not None:
            profiler = sys.modules["torch"].profiler
            self._step_marker.enter_context(profiler.record_function(f"ProfilerStep#{step}"))

    def _start(self, capture: Capture) -> None:
        torch = sys.modules["torch"]
        if torch.autograd._profiler_enabled() or _a_profiler_is_warming_up(torch):
            self._fail(capture, _OWN_PROFILER)
            return
        self._handled_id, self._running = capture.id, capture
        activities = set(torch.profiler.supported_activities())
        if cuda_in_use() is None:  # The profiler would take a GPU that the job does not use.
            activities.discard(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        self._profiler.start()
        self._give_way_to_the_next_profiler(torch.autograd.profiler.profile, capture)

    def _give_way_to_the_next_profiler(self, profiler_type: Any, capture: Capture) -> None:
        """PyTorch has one profiler underneath, and two users of it at once crash the process."""
        prepare = profiler_type._prepare_trace

        def stop_ours_first(theirs: Any) -> Any:
            self._fail(capture, _OWN_PROFILER)
            return prepare(theirs)

        profiler_type._prepare_trace = stop_ours_first
        self._giving_way.callback(setattr, profiler_type, "_prepare_trace", prepare)

    def _after_step(self, step: int) -> None:
        self._step_marker.close()
        capture = self._running
        if capture is None or step < capture.first_step + capture.steps - 1:
            return
        profiler, self._profiler = self._profiler, None
        self._giving_way.close()
        profiler.stop()
        with tempfile.NamedTemporaryFile(prefix="trimtab-", suffix=".json", delete=False) as file:
            profiler.export_chrome_trace(file.name)
        self._running = None
        self._deliver(Captured(capture.id, file.name))

    def _fail(self, capture: Capture, reason: str, *, too_late: bool = False) -> None:
        self._giving_way.close()
        with suppress(Exception):
            self._step_marker.close()
            if self._profiler is not None:
                self._profiler.stop()
        self._handled_id, self._running, self._profiler = capture.id, None, None
        self._deliver(Captured(capture.id, error=reason, too_late=too_late))


def _a_profiler_is_warming_up(torch: Any) -> bool:
    """A scheduled profiler is then in use and not yet enabled, and only its object says so."""
    profilers = (
        each for each in gc.get_objects() if issubclass(type(each), torch.profiler.profile)
    )
    warming_up = torch.profiler.ProfilerAction.WARMUP
    return any(getattr(each, "current_action", None) is warming_up for each in profilers)
