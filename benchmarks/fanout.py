"""How long a change takes to reach the last of many subscribers, beside a bare grpclib server."""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import uvloop
from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.server import Server

import trimtab_protos as api
from tests.support.stack import Stack, free_port
from tests.support.waiting import wait_for
from trimtab_cli.local.health import accepts_connections
from trimtab_core.rpc.discovery import split_address
from trimtab_core.rpc.wire import Codec
from trimtab_protos.native.clusterd import DataStatusRes

JOB = "benchmark/fanout"
SUBSCRIBE = "/TrainingDataTrace/SubscribeDataTraceSwitch"
# Eight ranks to a node, and a connection for each node.
STREAMS_PER_CONNECTION = 8


class Bare(api.TrainingDataTraceBase):
    """The least that could work: no store, no checks, and each change encoded once."""

    def __init__(self) -> None:
        self._queues: list[asyncio.Queue[bytes]] = []

    async def modify_training_data_trace_switch(self, message: api.DataTypeReq) -> api.DataTypeRes:
        encoded = bytes(api.DataStatusRes("update profiling switch", message.profiling_switch, 200))
        for queue in self._queues:
            queue.put_nowait(encoded)
        return api.DataTypeRes(code=200)

    async def subscribe_data_trace_switch(  # type: ignore[override]
        self, message: api.ProfilingClientInfo
    ) -> AsyncIterator[bytes]:
        queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._queues.append(queue)
        yield b""
        while True:
            yield await queue.get()


def serve_bare(port: int) -> None:
    async def serve() -> None:
        server = Server([Bare()], codec=Codec())
        await server.start("127.0.0.1", port, backlog=2048)
        await server.wait_closed()

    uvloop.run(serve())


class Audience:
    def __init__(self, address: str, cleanup: AsyncExitStack) -> None:
        self._address = split_address(address, "address")
        self._cleanup = cleanup
        self._arrivals: asyncio.Queue[str] = asyncio.Queue()
        self._operator = api.TrainingDataTraceStub(self._channel())
        self._listeners: list[asyncio.Task[None]] = []

    async def gather(self, run_id: str, size: int) -> None:
        for number in range(size):
            if number % STREAMS_PER_CONNECTION == 0:
                channel = self._channel()
            self._listeners.append(asyncio.create_task(self._listen(channel, run_id)))
            await self._arrivals.get()
        self._cleanup.push_async_callback(self._dismiss)

    async def time_a_change(self, value: str) -> float:
        started = time.perf_counter()
        change = api.DataTypeReq(JOB, api.ProfilingSwitch(*[value] * 5))
        call = asyncio.create_task(self._operator.modify_training_data_trace_switch(change))
        for _ in self._listeners:
            if await self._arrivals.get() != value:
                raise SystemExit("a subscriber got the wrong value")
        seconds = time.perf_counter() - started
        await call
        return seconds

    async def _dismiss(self) -> None:
        for listener in self._listeners:
            listener.cancel()
        await asyncio.gather(*self._listeners, return_exceptions=True)

    def _channel(self) -> Channel:
        channel = Channel(*self._address, codec=Codec())
        self._cleanup.callback(channel.close)
        return channel

    async def _listen(self, channel: Channel, run_id: str) -> None:
        # Replies are parsed by the C runtime, so that the client's own work hides little.
        async with channel.request(
            SUBSCRIBE, Cardinality.UNARY_STREAM, api.ProfilingClientInfo, DataStatusRes
        ) as stream:
            await stream.send_message(api.ProfilingClientInfo(run_id, "benchmark"), end=True)
            async for reply in stream:
                self._arrivals.put_nowait(reply.profilingSwitch.Step)


async def measure(
    addresses: dict[str, str], run_id: str, subscribers: int, changes: int
) -> dict[str, float]:
    async with AsyncExitStack() as cleanup:
        audiences = {label: Audience(address, cleanup) for label, address in addresses.items()}
        for audience in audiences.values():
            await audience.gather(run_id, subscribers)
        times: dict[str, list[float]] = {label: [] for label in audiences}
        for number in range(changes):
            for label, audience in audiences.items():
                times[label].append(await audience.time_a_change("off" if number % 2 else "on"))
                await asyncio.sleep(0.1)  # What follows one change must not slow the other's.
    return {label: 1000 * statistics.median(each) for label, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscribers", type=int, default=1000)
    parser.add_argument("--changes", type=int, default=30)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    port = free_port()
    bare = multiprocessing.get_context("fork").Process(target=serve_bare, args=(port,), daemon=True)
    bare.start()
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack:
        stack.cli("run", "--name", JOB, "--", "true")
        addresses = {"trimtab_ms": stack.address("switch-service"), "bare_ms": f"127.0.0.1:{port}"}
        wait_for(lambda: accepts_connections(addresses["bare_ms"]))
        run_id = stack.json("jobs")[0]["id"]
        result = uvloop.run(measure(addresses, run_id, options.subscribers, options.changes))
    result |= {
        "ratio": result["trimtab_ms"] / result["bare_ms"],
        "subscribers": options.subscribers,
    }
    summary = (
        "the last of {subscribers} subscribers has a change after {trimtab_ms:.1f} ms, "
        "{ratio:.2f} times a bare server's {bare_ms:.1f} ms"
    )
    print(json.dumps(result) if options.json else summary.format(**result))


if __name__ == "__main__":
    main()
