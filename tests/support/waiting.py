"""Waiting for a condition, never for a fixed time."""

import asyncio
import time

PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.05


def wait_for(condition, *, ignoring=(), seconds=PATIENCE_SECONDS, pause=_POLL_SECONDS):
    """Return `condition()` once it is true. Errors of the types in `ignoring` count as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if last := condition():
                return last
        except ignoring as error:
            last = error
        assert time.monotonic() < deadline, f"still {last!r} after {seconds} s"
        time.sleep(pause)


async def eventually(condition, *, ignoring=(), seconds=PATIENCE_SECONDS):
    """`wait_for` with an async condition."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if last := await condition():
                return last
        except ignoring as error:
            last = error
        assert time.monotonic() < deadline, f"still {last!r} after {seconds} s"
        await asyncio.sleep(_POLL_SECONDS)
