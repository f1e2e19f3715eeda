"""Lets one user's speedups on one machine take turns, run by run.

Two runs at once would slow each other, and might want the same port or the same GPU.
"""

import asyncio
import hashlib
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from trimtab_core.home import Home

# Shorter than the time between two runs of one speedup, so that the other gets its turn.
_POLL_SECONDS = 0.01


@asynccontextmanager
async def turn(most_seconds: float, on_wait: Callable[[], None]) -> AsyncIterator[None]:
    """After `most_seconds` the block runs anyway, since the other may be suspended for good."""
    home = hashlib.sha256(os.fsencode(Home.find().root)).hexdigest()[:16]
    give_up_at = time.monotonic() + most_seconds
    # The kernel frees an abstract socket's name however its holder ends.
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < give_up_at:
            try:
                lock.bind(f"\0trimtab-turn-{os.getuid()}-{home}")
                break
            except OSError:
                on_wait()
                await asyncio.sleep(_POLL_SECONDS)
        yield
