"""A TCP load balancer that works as a Kubernetes Service does."""

import asyncio
from collections import deque
from contextlib import suppress

from trimtab_cli.local.ports import HOST

_PROBE_SECONDS = 1


class Balancer:
    """Gives each new connection to the next ready replica, and never moves or ends one."""

    def __init__(self, replicas):
        self._replicas = deque(replicas)

    async def serve(self, port):
        async with await asyncio.start_server(self._connect, HOST, port):
            await asyncio.Event().wait()

    async def _connect(self, from_client, to_client):
        self._replicas.rotate()
        try:
            for replica in list(self._replicas):
                if await _is_ready(replica.ports["http"]):
                    from_server, to_server = await asyncio.open_connection(
                        HOST, replica.ports["grpc"]
                    )
                    await asyncio.gather(
                        _copy(from_client, to_server), _copy(from_server, to_client)
                    )
                    return
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            to_client.close()


async def _is_ready(port):
    with suppress(OSError):
        async with asyncio.timeout(_PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(HOST, port)
            try:
                writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
                return b" 200 " in await reader.read()
            finally:
                writer.close()
    return False


async def _copy(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
