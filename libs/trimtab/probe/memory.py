"""What only a job's own process can say of its memory: how much is in tensors, and what holds it.

The launcher decides whether memory grows. A process whose memory is steady only reads a counter.
"""

import logging
import time
from collections import deque
from typing import TYPE_CHECKING

from trimtab.probe.cuda import cuda_in_use
from trimtab_core import proc

if TYPE_CHECKING:
    from trimtab.probe.containers import Census
    from trimtab_core.growth.holder import Holder

log = logging.getLogger("trimtab")

_GPU_EVERY_NS = 500_000_000
_MAX_UNSENT = 1000
# Looks are close together at first, since a fast leak may kill the job within seconds.
_LOOK_SECONDS = (0.2, 2.0)
_SLOWER = 1.02
# A rise is this much, and this share of all the rises before it, so a lifetime has a few dozen.
_LEAST_RISE_BYTES = 8 * 2**20
_LEAST_RISE_SHARE = 0.2
_WARM_UP_STEPS = 5
# The first evaluation and the first save may each bring one.
_RISES_BEFORE_A_CENSUS = 3


class GpuMemory:
    """Reads PyTorch's allocator at the end of a step, when no activations are left.

    The thread that makes the steps does so: another could be held up by the allocator's lock.
    """

    def __init__(self) -> None:
        # When, the device's capacity, and what tensors take now and have taken at most.
        self.readings: deque[tuple[int, int, int, int]] = deque(maxlen=_MAX_UNSENT)
        self.held_bytes = 0
        self._due_ns: float = 0

    def read_if_due(self, now_ns: int) -> None:
        if now_ns < self._due_ns:
            return
        self._due_ns = now_ns + _GPU_EVERY_NS
        try:
            cuda = cuda_in_use()
            device = cuda.current_device()
            figures = cuda.memory_stats(device)
            capacity = cuda.get_device_properties(device).total_memory
            held, peak = (figures[f"allocated_bytes.all.{each}"] for each in ("current", "peak"))
        except Exception as error:  # As with an allocator of the user's own, which keeps no count.
            log.debug("the GPU's allocator is not read: %r", error)
            self._due_ns = float("inf")
            return
        if peak:
            self.held_bytes = held
            self.readings.append((now_ns, capacity, held, peak))


class HolderSearch:
    """Counts the user's containers each time that memory has risen, to see which one gained it."""

    def __init__(self) -> None:
        self.found: deque[Holder] = deque(maxlen=1)
        # A rise that awaits its census, or 0.
        self.risen_bytes = 0
        self._pause, self._due = _LOOK_SECONDS[0], 0.0
        self._first_step: int | None = None
        self._first_bytes = self._last_bytes = self._rises = 0
        self._census: Census | None = None

    def look_if_due(self, step: int | None, gpu_bytes: int = 0) -> None:
        """For our own thread. `step` is None in a process that makes no steps."""
        if (now := time.monotonic()) < self._due:
            return
        self._pause = min(self._pause * _SLOWER, _LOOK_SECONDS[1])
        self._due = now + self._pause
        if self._first_step is None:
            self._first_step = step
        if step is not None and step < (self._first_step or 0) + _WARM_UP_STEPS:
            return
        held = _anonymous_bytes() + gpu_bytes
        if not self._first_bytes:
            self._first_bytes = self._last_bytes = held
        risen, so_far = held - self._last_bytes, self._last_bytes - self._first_bytes
        if risen >= max(_LEAST_RISE_BYTES, _LEAST_RISE_SHARE * so_far):
            self._last_bytes, self._rises = held, self._rises + 1
            self.risen_bytes += risen * (self._rises >= _RISES_BEFORE_A_CENSUS)

    def look_now(self) -> "Holder | None":
        """For the main thread of a process that makes no steps, when its launcher asks."""
        held = _anonymous_bytes()
        if held - self._last_bytes >= _LEAST_RISE_BYTES:
            self.risen_bytes, self._last_bytes = held - self._last_bytes, held
            self.take_census()
        return self.found.pop() if self.found else None

    def take_census(self, *, in_worker: bool = False) -> None:
        """A rank calls this from its own loop, between two steps. A worker may from any thread."""
        risen, self.risen_bytes = self.risen_bytes, 0
        try:
            from trimtab.probe import containers

            roots = containers.of_worker() if in_worker else containers.of_callers()
            earlier, self._census = self._census, containers.Census(roots)
            if earlier and (holder := self._census.holder_of(risen, earlier)):
                self.found.append(holder)
        except Exception as error:  # Other threads change the job's objects meanwhile.
            log.debug("cannot tell what holds the memory: %r", error)


def _anonymous_bytes() -> int:
    _, resident, mapped, *_ = proc.read("/proc/self/statm").split() or [b"0"] * 3
    return (int(resident) - int(mapped)) * proc.PAGE_BYTES
