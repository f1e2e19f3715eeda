"""Threads for the work on requests, so that the event loop stays free for trials and probes."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trimtab_core.errors import OverloadedError

_Result = TypeVar("_Result")


class Worker:
    """One thread, since more would only compete with the loop for the interpreter's lock."""

    def __init__(self, name: str, *, queue_length: int, seconds: float) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._places = threading.BoundedSemaphore(queue_length)
        self._seconds = seconds

    async def run(self, work: Callable[[Callable[[], bool]], _Result]) -> _Result:
        """`work` gets a function that says when to hurry: time is up, or the caller has left."""
        if not self._places.acquire(blocking=False):
            raise OverloadedError("too many requests for suggestions are waiting; try again")
        abandoned = threading.Event()
        deadline = time.monotonic() + self._seconds
        task = self._thread.submit(work, lambda: abandoned.is_set() or time.monotonic() > deadline)
        task.add_done_callback(lambda _: self._places.release())
        try:
            return await asyncio.wrap_future(task)
        finally:
            abandoned.set()

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
