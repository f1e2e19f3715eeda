import asyncio
from contextlib import ExitStack, closing, suppress

import pytest
from grpclib import GRPCError

import trimtab_protos as clusterd
from tests.support.stack import free_port
from trimtab_core.rpc.discovery import SWITCH
from trimtab_core.rpc.link import Link
from trimtab_runtime.access import Access, allow
from trimtab_runtime.servers.rpc import RpcServer
from trimtab_runtime.settings import ServiceSettings


class Stubborn(clusterd.TrainingDataTraceBase):
    @allow(Access.ANY, scoped=True, tokenless=True)
    async def subscribe_data_trace_switch(self, message):
        yield clusterd.DataStatusRes()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()


class SlowToEnd(clusterd.TrainingDataTraceBase):
    def __init__(self):
        self.called, self.cancelled = asyncio.Event(), asyncio.Event()

    @allow(Access.ANY, scoped=True, tokenless=True)
    async def get_training_data_trace_switch(self, message):
        try:
            self.called.set()
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()
            await asyncio.Event().wait()


@pytest.fixture
async def serving(make_tokens):
    async def start(servicer):
        port, unused = free_port(), {"mongo_url": "mongodb://unused", "nats_url": "nats://unused"}
        settings = ServiceSettings(grpc_port=port, http_port=1, drain_seconds=3600, **unused)
        server = RpcServer(settings, make_tokens(allow_open=True), audit=None)
        server.add(servicer)
        await server.start()
        link = links.enter_context(closing(Link(SWITCH, lambda: None, address=("127.0.0.1", port))))
        return server, link.call(clusterd.TrainingDataTraceStub, timeout=120)

    with ExitStack() as links:
        yield start


async def test_failing_a_call_whose_client_has_left_logs_no_error(serving, caplog):
    server, link = await serving(servicer := SlowToEnd())
    with link as stub:
        call = asyncio.create_task(stub.get_training_data_trace_switch(clusterd.DataStatusReq()))
        await servicer.called.wait()
        call.cancel()
        await servicer.cancelled.wait()
        server.fail_calls("an outage")
        await server.drain()
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_the_drain_ends_a_stream_that_swallows_a_cancellation(serving):
    server, link = await serving(Stubborn())
    with link as stub:
        stream = stub.subscribe_data_trace_switch(clusterd.ProfilingClientInfo())
        await anext(stream)
        await asyncio.wait_for(server.drain(), 30)
        with pytest.raises(GRPCError, match="stopping"):
            await anext(stream)
