import asyncio
from contextlib import suppress

import pytest
from grpclib import GRPCError

import trimtab_protos as clusterd
from tests.support.reports import linked
from tests.support.stack import free_port
from trimtab_runtime.rpc import RpcServer
from trimtab_runtime.settings import ServiceSettings
from trimtab_runtime.tokens import Access, Tokens


class Stubborn(clusterd.TrainingDataTraceBase):
    async def subscribe_data_trace_switch(self, message):
        yield clusterd.DataStatusRes()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()


async def test_the_drain_ends_a_stream_that_swallows_a_cancellation(stack):
    port, servers = free_port(), {"mongo_url": stack.mongo_url, "nats_url": stack.nats_url}
    settings = ServiceSettings(grpc_port=port, http_port=1, drain_seconds=3600, **servers)
    server = RpcServer(settings, Tokens(stack.home / "secrets", allow_open=True))
    server.add(Stubborn(), Access.OPEN)
    await server.start()
    with linked(stack, clusterd.TrainingDataTraceStub, address=f"127.0.0.1:{port}") as stub:
        stream = stub.subscribe_data_trace_switch(clusterd.ProfilingClientInfo())
        await anext(stream)
        await asyncio.wait_for(server.drain(), 30)
        with pytest.raises(GRPCError, match="stopping"):
            await anext(stream)
