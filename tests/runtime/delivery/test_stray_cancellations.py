"""A cancellation that nobody asked for must not end anything for good."""

import asyncio
import json
import socket
import subprocess
from contextlib import AsyncExitStack
from datetime import timedelta
from urllib.request import urlopen

import pytest

from tests.support.stack import free_port
from tests.support.waiting import PATIENCE_SECONDS, eventually, wait_for
from trimtab.errors import UnavailableError
from trimtab_cli.local import programs
from trimtab_runtime.delivery import replay
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.tasks import Tasks


class Nats:
    """Its calls block, so that the test decides when the event loop turns."""

    def __init__(self, folder):
        self.port, self._monitor = free_port(), free_port()
        command = [programs.nats_server(), "--addr=127.0.0.1", "--js", f"--store_dir={folder}"]
        command += [f"--port={self.port}", f"--http_port={self._monitor}"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def has_consumer(self, condition):
        with urlopen(f"http://127.0.0.1:{self._monitor}/jsz?consumers=1") as reply:
            (account,) = json.load(reply)["account_details"]
        return any(map(condition, account["stream_detail"][0]["consumer_detail"]))

    def deliver_one(self):
        with socket.create_connection(("127.0.0.1", self.port)) as publisher:
            publisher.sendall(b"CONNECT {}\r\nPUB trimtab.a 1\r\nx\r\n")
            wait_for(lambda: self.has_consumer(lambda each: each["delivered"]["consumer_seq"]))

    def crash(self):
        self._process.kill()
        self._process.wait()


async def read_all(messages):
    async for _ in messages:
        pass


@pytest.mark.server
@pytest.mark.parametrize("durable", [True, False])
async def test_a_reader_hears_of_a_crash_of_nats_that_comes_right_after_a_message(
    tmp_path, durable
):
    """The client cancels the wrong fetch if the two are a certain number of turns apart."""
    readers = []
    async with AsyncExitStack() as cleanup:
        for turns in range(7):
            cleanup.callback((server := Nats(tmp_path / str(turns))).crash)
            bus = Bus(f"nats://127.0.0.1:{server.port}", "test", timedelta(days=1))
            cleanup.push_async_callback(bus._client.close)
            await bus.connect()
            await eventually(bus.ensure_stream, ignoring=UnavailableError)
            messages = (
                bus.deliveries("test", "trimtab.>")
                if durable
                else replay.follow(bus, "trimtab.>", timedelta(0), stop_at_end=False)
            )
            readers.append(asyncio.create_task(read_all(messages)))
            await asyncio.to_thread(
                wait_for,
                lambda server=server: server.has_consumer(lambda each: each["num_waiting"]),
                ignoring=(OSError, LookupError),
            )
            server.deliver_one()
            for _ in range(turns):
                await asyncio.sleep(0)
            server.crash()
        outcomes = await asyncio.gather(*readers, return_exceptions=True)
    assert [type(each) for each in outcomes] == [UnavailableError] * len(readers)


async def test_supervised_work_starts_again_unless_its_owner_cancels_it():
    tasks, starts, started_again = Tasks(), [], asyncio.Event()

    async def work():
        starts.append(future := asyncio.Future())
        if len(starts) == 1:
            future.cancel()
        else:
            started_again.set()
        await future

    tasks.supervise("work", work)
    await asyncio.wait_for(started_again.wait(), PATIENCE_SECONDS)
    await tasks.close()
    assert [each.cancelled() for each in starts] == [True, True]
