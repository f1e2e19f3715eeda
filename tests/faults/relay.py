"""A TCP relay on loopback, which stands for the network between two processes and can be cut."""

import asyncio
import re
import socket
import struct
from collections import Counter
from contextlib import suppress

from trimtab_cli.local.ports import HOST

# Every connection is reset, and so is each new one.
RESET = "reset"
# Nothing passes, not even a close. What was sent arrives afterwards, as TCP's retries would.
BLACK_HOLE = "black hole"
# A write arrives, nothing more comes back on its connection, and that is then reset.
LOST_REPLY = "lost reply"
CUTS = (RESET, BLACK_HOLE, LOST_REPLY)

MONGODB_WRITE = re.compile(rb"\x02(insert|update|delete|findAndModify)\x00")
NATS_WRITE = re.compile(rb"PUB trimtab\.")
# HTTP/2 compresses a method's name, so any call is taken for a write.
ANY_CALL = re.compile(rb"")

# Time for the server to do the write whose reply is lost.
_DEAF_SECONDS = 0.5
_NO_LINGER = struct.pack("ii", 1, 0)


class Relay:
    """`felt` counts, by the kind of cut, how often it has reset, held or dropped something."""

    def __init__(self, port, server_port, write):
        self.port, self.address, self.felt = port, f"{HOST}:{port}", Counter()
        self._server_port, self._write = server_port, write
        self._cut, self._connections = None, set()
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def serve(self):
        async with await asyncio.start_server(self._connect, HOST, self.port):
            await asyncio.Event().wait()

    async def cut(self, kind):
        self._cut = kind
        if kind == BLACK_HOLE:
            self._flowing.clear()
        elif kind == RESET:
            self.felt[RESET] += len(self._connections)
            for connection in self._connections:
                connection.reset()

    async def mend(self):
        self._cut = None
        self._flowing.set()

    async def _connect(self, from_client, to_client):
        connection = _Connection(to_client)
        self._connections.add(connection)
        try:
            if self._cut == RESET:
                self.felt[RESET] += 1
                raise ConnectionResetError
            await self._pass_the_hole()
            from_server, to_server = await asyncio.open_connection(HOST, self._server_port)
            connection.ends.append(to_server)
            await asyncio.gather(
                self._copy(connection, from_client, to_server, is_reply=False),
                self._copy(connection, from_server, to_client, is_reply=True),
            )
        except (OSError, asyncio.CancelledError):
            connection.reset()
        finally:
            self._connections.remove(connection)

    async def _copy(self, connection, reader, writer, *, is_reply):
        with suppress(OSError):
            while data := await reader.read(2**16):
                await self._pass_the_hole()
                if is_reply and connection.is_deaf:
                    self.felt[LOST_REPLY] += 1
                    continue
                if not is_reply and self._cut == LOST_REPLY and self._write.search(data):
                    connection.deafen()
                writer.write(data)
                await writer.drain()
        await self._pass_the_hole()
        writer.close()

    async def _pass_the_hole(self):
        self.felt[BLACK_HOLE] += self._cut == BLACK_HOLE
        await self._flowing.wait()


class _Connection:
    def __init__(self, to_client):
        self.ends, self.is_deaf = [to_client], False

    def deafen(self):
        if not self.is_deaf:
            self.is_deaf = True
            asyncio.get_running_loop().call_later(_DEAF_SECONDS, self.reset)

    def reset(self):
        for end in self.ends:
            # Without this option, the kernel would close in good order.
            with suppress(OSError):
                end.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER
                )
                end.transport.abort()
