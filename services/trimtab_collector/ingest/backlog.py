"""Bounds the reports that are served at once, so that each one that is begun is also finished.

Without a bound, an overloaded collector works a little on every report until all of them pass
their deadlines. Waiting here costs nothing, and nor does a refusal, which comes before any work.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from trimtab_core.errors import OverloadedError
from trimtab_runtime.telemetry import meter

_refused = meter.create_counter("trimtab_reports_shed", description="Reports refused for overload.")

# Half of our clients' deadline, which leaves the other half for the work.
_LONGEST_WAIT_SECONDS = 5.0


class Backlog:
    def __init__(self, at_once: int, max_waiting: int) -> None:
        self._places = asyncio.Semaphore(at_once)
        self._room = max_waiting

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await (self._wait() if self._places.locked() else self._places.acquire())
        try:
            yield
        finally:
            self._places.release()

    async def _wait(self) -> None:
        if not self._room:
            raise _refusal()
        self._room -= 1
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await self._places.acquire()
        except TimeoutError:
            raise _refusal() from None
        finally:
            self._room += 1


def _refusal() -> OverloadedError:
    _refused.add(1)
    return OverloadedError(
        "the collector has more reports than it can serve in time; try again, or add a replica"
    )
