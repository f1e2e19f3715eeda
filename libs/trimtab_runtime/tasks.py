"""Background tasks with a name, and an owner that notices when they end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from trimtab_core.errors import UnavailableError
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_failures = meter.create_counter("trimtab_task_failures", description="Background task failures.")

_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0
_WAVE = 32

Work = Callable[[], Awaitable[object]]


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def supervise(self, name: str, work: Work) -> asyncio.Task[None]:
        """Run `work` until it returns, starting it again whenever it raises."""
        return self.spawn(name, keep_trying(name, work))

    def spawn(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` once; a failure is logged."""
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def close(self) -> None:
        await cancel_until_ended(lambda: self._running)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _failures.add(1)
            log.error("%s failed", task.get_name(), exc_info=error)


async def cancel_until_ended(remaining: Callable[[], Collection[asyncio.Task[Any]]]) -> None:
    """Cancel tasks repeatedly, as `asyncio.wait_for` can swallow a cancellation."""
    while tasks := remaining():
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)


def is_being_cancelled() -> bool:
    """Whether this task was cancelled, and not merely something that it was awaiting."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def keep_trying(name: str, work: Work) -> None:
    """Call `work` until it returns, backing off. An outage is logged once, not at every try."""
    delay = _FIRST_DELAY_SECONDS
    last_complaint = ""
    while True:
        started = time.monotonic()
        try:
            # A task for each try, because a TaskGroup can leave its task counted as cancelled.
            await asyncio.ensure_future(work())
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled() and isinstance(error, asyncio.CancelledError):
                raise
            _failures.add(1)
            if time.monotonic() - started > 10 * _MAX_DELAY_SECONDS:
                delay, last_complaint = _FIRST_DELAY_SECONDS, ""
            if repr(error) != last_complaint:
                last_complaint = repr(error)
                if isinstance(error, UnavailableError):
                    log.warning("%s is waiting: %s", name, error)
                else:
                    log.exception("%s failed and will start again", name)
        else:
            return
        await asyncio.sleep(delay)
        delay = min(2 * delay, _MAX_DELAY_SECONDS)


async def in_waves(work: Iterable[Awaitable[None]]) -> None:
    """Await the work in batches, so that writes share commits. A failure leaves none running."""
    remaining = iter(work)
    while wave := list(islice(remaining, _WAVE)):
        for outcome in await asyncio.gather(*wave, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome


async def wait_for_signal(signal: asyncio.Event, seconds: float) -> None:
    """Wait until `signal` is set, or `seconds` at most, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await signal.wait()
    signal.clear()
