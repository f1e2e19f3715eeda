"""Reads the frames of other threads, safely.

In Python 3.11 asking for a frame makes an object, which may start a garbage collection. That runs
Python, so the frame's own thread may go on and free it meanwhile, and the process crashes. So there
the collector is off while frames are made, within one call that no other thread can interrupt.
"""

import gc
import itertools
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")


def top_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame, by its id. Without the GIL none can be read safely."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return {}
    return _without_collecting(sys._current_frames)


def frames_from(top: FrameType | None, most: int) -> list[FrameType]:
    """The frame and its callers, innermost first."""
    callers: Any = itertools.accumulate(itertools.repeat("f_back", most - 1), getattr, initial=top)
    return _without_collecting(partial(list, itertools.takewhile(bool, callers)))


def _without_collecting(compiled: Callable[[], _T]) -> _T:
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        calls: Any = (gc.disable, compiled, gc.enable)
        results: list[_T] = list(map(operator.call, calls))
        return results[1]
    return compiled()
