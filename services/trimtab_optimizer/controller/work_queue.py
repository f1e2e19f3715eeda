"""A queue of names to reconcile. Each is in it once, and is handled by one task at a time."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from trimtab_core.errors import TrimtabError
from trimtab_runtime.tasks import Tasks, wait_for_signal

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
_IDLE_SECONDS = 60.0


class WorkQueue:
    """A name for which `reconcile` raises is tried again, after a pause that keeps doubling."""

    def __init__(self, noun: str, reconcile: Callable[[str], Awaitable[None]], width: int) -> None:
        self._noun = noun
        self._reconcile = reconcile
        self._width = width
        self._due: dict[str, float] = {}
        self._busy: set[str] = set()
        self._retry_seconds: dict[str, float] = {}
        self._wake = asyncio.Event()

    def add(self, name: str, after_seconds: float = 0) -> None:
        self._due[name] = min(self._due.get(name, math.inf), time.monotonic() + after_seconds)
        self._wake.set()

    async def run(self) -> None:
        tasks = Tasks()
        try:
            while True:
                wait = _IDLE_SECONDS
                for name in sorted(self._due.keys() - self._busy, key=self._due.__getitem__):
                    if len(self._busy) == self._width:
                        break
                    if (left := self._due[name] - time.monotonic()) > 0:
                        wait = left
                        break
                    del self._due[name]
                    self._busy.add(name)
                    tasks.spawn(f"{self._noun} {name}", self._handle(name))
                await wait_for_signal(self._wake, wait)
        finally:
            for name in self._busy:
                self.add(name)
            await tasks.close()
            self._busy.clear()

    async def _handle(self, name: str) -> None:
        try:
            await self._reconcile(name)
        except Exception as error:
            if name not in self._retry_seconds:
                cause = None if isinstance(error, TrimtabError) else error
                log.warning(
                    "%s %s will be tried again: %s", self._noun, name, error, exc_info=cause
                )
            seconds = self._retry_seconds.get(name, _FIRST_RETRY_SECONDS)
            self._retry_seconds[name] = min(2 * seconds, _LONGEST_RETRY_SECONDS)
            self.add(name, seconds)
        else:
            self._retry_seconds.pop(name, None)
        finally:
            self._busy.discard(name)
            self._wake.set()
