"""The uplink of a rank that has no launcher."""

import asyncio
import logging
import os
import selectors
import socket
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from trimtab._probe import channel
from trimtab._probe.probe import start_thread
from trimtab._shared.reporter import collector_link
from trimtab._uplink.server import Uplink

log = logging.getLogger("trimtab")

# A forked child keeps these alive: their finalizers would write to the parent's sockets.
_running: set[Uplink] = set()


def start_uplink() -> socket.socket:
    """Returns the probe's end of the connection. The thread ends when the probe has left."""
    probes_end, our_end = socket.socketpair()
    collector = collector_link()
    uplink = Uplink(collector, time.perf_counter_ns())
    loop = Loop()

    async def serve() -> None:
        with suppress(OSError):  # An earlier job of this process still has the name.
            uplink.listen(channel.listen(channel.name_within(os.getpid())))
        await uplink.serve(our_end)
        await uplink.close()
        collector.close()
        await asyncio.sleep(0)  # Lets the transports close their sockets.

    def run() -> None:
        try:
            loop.run_until_complete(serve())
            loop.run_until_complete(loop.shutdown_asyncgens())
        except Exception:
            log.exception("Trimtab has stopped reporting")
        finally:
            loop.close()
            _running.discard(uplink)

    _running.add(uplink)
    start_thread(run, "trimtab-uplink")
    return probes_end


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # With `poll`, since a forked child would share an `epoll` with us.
        super().__init__(selectors.PollSelector())
        self.set_exception_handler(lambda _, context: log.debug("%s", context))

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        # Not in the usual thread pool, which holds up the exit and then refuses work.
        found: Future[Any] = Future()

        def look_up() -> None:
            with suppress(InvalidStateError):  # Nobody waits any more.
                try:
                    found.set_result(socket.getaddrinfo(host, port, **options))
                except (OSError, UnicodeError) as error:
                    found.set_exception(error)

        try:
            threading.Thread(target=look_up, name="trimtab-dns", daemon=True).start()
        except RuntimeError:  # From Python 3.12, no thread can start at exit.
            look_up()
        return await asyncio.wrap_future(found)
