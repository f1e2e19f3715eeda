"""What a migration and a deletion do to the copies of events in the stream."""

import asyncio
import json
from datetime import timedelta

import pytest

from tests.support.waiting import eventually
from trimtab_protos.trimtab.collector.v1 import JobDeleted, Run
from trimtab_runtime.delivery import replay
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.events import Event, subject_filter

WEEK = timedelta(days=7)


@pytest.fixture
async def bus(stack):
    await (connected := Bus(stack.nats_url, "test", WEEK)).connect()
    yield connected
    await connected.close()


async def stored(bus, name):
    found = replay.follow(bus, subject_filter("", name), timedelta(hours=1), stop_at_end=True)
    return [json.loads(payload) async for payload in found]


async def test_an_event_of_format_1_is_replaced_in_the_stream_by_a_masked_one(
    open_store, bus, name
):
    event = Event.new("job.noted", name, Run(command=["train", "--api-key=sesame"]))
    old, payload = open_store(), event.to_json("test")
    log = old.collection("events")
    await old.prepare()
    entry = {"subject": event.nats_subject, "traceparent": "", "payload": payload}
    await log.insert({"_id": event.id, "stream": await bus.ensure_stream(), **entry})
    await bus.publish(event.nats_subject, payload, {"Nats-Msg-Id": event.id})

    new = open_store()
    relay = Relay(new, bus, DeadLetters(new), WEEK)
    await new.prepare()
    publishing = asyncio.create_task(relay.publish_forever())

    async def is_replaced():
        found = [(each["id"], each["data"]["command"]) for each in await stored(bus, name)]
        return found == [(event.id, ["train", "--api-key=***"])]

    try:
        await eventually(is_replaced)
    finally:
        publishing.cancel()


async def test_a_deletion_that_is_handled_late_spares_the_next_job_of_that_name(
    open_store, bus, name
):
    store = open_store()
    jobs = store.collection("jobs", has_outbox=True)
    relay = Relay(store, bus, DeadLetters(store), WEEK)
    await store.prepare()
    before = Event.new("job.noted", name, Run(id="before"))
    deletion = Event.new("job.deleted", name, JobDeleted())
    after = Event.new("job.noted", name, Run(id="after"))
    await jobs.insert({"_id": name}, events=[before, after])
    await relay.collect()
    await relay.publish()
    await relay.erase(deletion)
    assert [event["data"]["id"] for event in await stored(bus, name)] == ["after"]
