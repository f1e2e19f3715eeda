"""Gives back the memory that finished searches and exports leave behind.

Studies and SQL sessions are cycles that outlive the young collections, and a full one is rare,
since it waits for a count of objects and not for their size. What they free lies in the C heap
of whichever thread made them, where glibc keeps it.
"""

import ctypes
import gc
import os

from trimtab_core import proc

CHECK_SECONDS = 1

_GROWTH_BYTES = 4 * 2**20
_M_ARENA_MAX = -8


class Heap:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        # Another C library may have neither.
        self._trim = getattr(libc, "malloc_trim", lambda _: 0)
        # The threads take turns at the interpreter, and so gain nothing from a heap each.
        getattr(libc, "mallopt", lambda *_: 0)(_M_ARENA_MAX, 1)
        self._tidy_bytes = _resident_bytes()

    async def tidy(self) -> None:
        """Collect and trim only if memory has grown, as that blocks for tens of milliseconds."""
        if _resident_bytes() > self._tidy_bytes + _GROWTH_BYTES:
            gc.collect()
            self._trim(0)
            self._tidy_bytes = _resident_bytes()


def _resident_bytes() -> int:
    ours = proc.read_process(os.getpid())
    return ours.resident_bytes if ours else 0
