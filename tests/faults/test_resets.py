"""A proxy whose server is gone accepts a connection, and resets it at once."""

import asyncio
import socket
import struct

import pytest

from trimtab.errors import UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.access import v1 as api


@pytest.mark.parametrize("turns", range(6))
async def test_a_reset_at_any_moment_of_connecting_is_unavailable(turns):
    """The reset comes so many turns of the event loop after the connection has arrived."""
    loop = asyncio.get_running_loop()

    def reset(connection, turns_left):
        if turns_left:
            loop.call_soon(reset, connection, turns_left - 1)
        else:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        loop.add_reader(proxy, lambda: reset(proxy.accept()[0], turns))
        link = Link(COLLECTOR, lambda: None, address=proxy.getsockname())
        try:
            with pytest.raises(UnavailableError), link.call(api.TokensStub) as tokens:
                await tokens.get_caller()
        finally:
            link.close()
            loop.remove_reader(proxy)
