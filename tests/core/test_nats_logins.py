"""Each durable consumer that the operator names gets a login that can use no other."""

import asyncio
import subprocess

import nats
import pytest

from tests.support.stack import free_port
from trimtab.errors import InvalidInputError
from trimtab_cli.local.programs import nats_server
from trimtab_core.access.credentials import prepare_home
from trimtab_core.access.nats_logins import configure_nats, url_file
from trimtab_core.home import Home


@pytest.fixture
def home(tmp_path):
    prepare_home(home := Home(tmp_path))
    return home


@pytest.mark.parametrize("name", ["trimtab-switch-job", "a.b", "*", ">", "../x"])
def test_a_name_that_would_reach_other_consumers_is_refused(home, monkeypatch, name):
    monkeypatch.setenv("TRIMTAB_EVENT_CONSUMERS", f"billing,{name}")
    with pytest.raises(InvalidInputError, match="TRIMTAB_EVENT_CONSUMERS"):
        configure_nats(home, "127.0.0.1:1")


@pytest.mark.server
async def test_a_named_consumer_is_its_logins_alone(home, monkeypatch):
    monkeypatch.setenv("TRIMTAB_EVENT_CONSUMERS", "billing, audit")
    config, url = configure_nats(home, f"127.0.0.1:{free_port()}")
    refusals = asyncio.Queue()

    async def connect(user):
        return await nats.connect(url_file(home, user).read_text().strip(), error_cb=refusals.put)

    command = [nats_server(), f"--config={config}", "--js", f"--store_dir={home.root}"]
    server = await asyncio.create_subprocess_exec(*command, stderr=subprocess.DEVNULL)
    try:
        async with await nats.connect(
            url, reconnect_time_wait=0.1, max_reconnect_attempts=-1
        ) as us:
            await us.jetstream().add_stream(name="TRIMTAB", subjects=["trimtab.>"])
            await us.jetstream().publish("trimtab.job.ended.a.b", b"one")
            for user in ("events-billing", "events", "events-audit"):
                async with await connect(user) as other:
                    if user == "events-billing":
                        ours = await other.jetstream().pull_subscribe("trimtab.>", "billing")
                        (message,) = await ours.fetch(timeout=60)
                        await message.ack_sync(timeout=60)
                        continue
                    await other.publish("$JS.API.CONSUMER.DELETE.TRIMTAB.billing", reply="_INBOX.a")
                    assert (
                        "permissions violation"
                        in str(await asyncio.wait_for(refusals.get(), 60)).lower()
                    )
            assert (await us.jetstream().consumer_info("TRIMTAB", "billing")).ack_floor.stream_seq
    finally:
        server.terminate()
        await server.wait()
