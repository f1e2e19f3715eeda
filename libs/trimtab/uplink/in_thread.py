"""The uplink of a rank that has no launcher."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress

from trimtab.probe import channel
from trimtab.probe.probe import start_thread
from trimtab.uplink.server import Uplink
from trimtab_core.rpc.loop import Loop
from trimtab_core.rpc.reporter import collector_link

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
