"""Bounds of size: whose data goes, what is owed and stays, and what an operator sees."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import nats
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reports import MadeUpRank, linked
from tests.support.stack import Stack
from tests.support.waiting import eventually
from trimtab import AsyncClient
from trimtab.errors import InvalidInputError
from trimtab_collector.settings import CollectorSettings
from trimtab_protos.trimtab.collector.v1 import ReportsStub
from trimtab_runtime.settings import load_settings
from trimtab_runtime.store import Bulk, Store
from trimtab_runtime.store.bounds import Bound, fair_level

MIB = 2**20


@given(st.lists(st.integers(0, 10**9), min_size=1), st.integers(1, 10**10))
def test_the_level_fills_the_room_and_spares_whoever_has_less_than_an_equal_share(sizes, room):
    level = fair_level(sizes, room)
    assert sum(min(size, level) for size in sizes) == pytest.approx(min(room, sum(sizes)))
    assert all(size <= level for size in sizes if size * len(sizes) <= room)


def test_a_size_without_its_unit_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("TRIMTAB_MONGO_URL", "mongodb://nowhere")
    monkeypatch.setenv("TRIMTAB_NATS_URL", "nats://nowhere")
    assert load_settings(CollectorSettings, "", ["--max-bulk-size=3Gi"]).max_bulk_size == 3 * 2**30
    with pytest.raises(InvalidInputError, match=r"TRIMTAB_MAX_BULK_SIZE: '10' .* its unit"):
        load_settings(CollectorSettings, "", ["--max-bulk-size=10"])


async def test_few_large_documents_cost_their_own_namespace_its_oldest(open_store):
    store, start = open_store(), datetime(2030, 1, 1, tzinfo=UTC)
    things = store.collection("things")
    bound = Bound(things, Bulk(1), MIB)
    assert not await bound.is_exceeded()
    # The quiet team has the oldest documents, and by far the most.
    sizes = [("$quiet/job", 10)] * 1500 + [("loud/job", 50_000)] * 40
    await asyncio.gather(
        *(
            things.insert(
                {
                    "_id": n,
                    "job": job,
                    "received_at": start + timedelta(seconds=n),
                    "x": b"." * size,
                }
            )
            for n, (job, size) in enumerate(sizes)
        )
    )
    assert await bound.is_exceeded()
    await bound.trim()
    assert 0.8 * MIB < await things.size() <= 0.9 * MIB
    assert await things.count({"job": "$quiet/job"}) == 1500
    kept = sorted(each["_id"] for each in await things.find({"job": "loud/job"}))
    assert kept == list(range(1540 - len(kept), 1540))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"TRIMTAB_MAX_BULK_SIZE": "1Mi", "TRIMTAB_MAX_EVENTS_SIZE": "1Mi"}
    with Stack(tmp_path_factory.mktemp("small"), **sizes) as stack:
        yield stack


async def uses(stack, *flags):
    return {use["name"]: use for use in await asyncio.to_thread(stack.json, "disk", *flags)}


async def run(reports, job, *, reports_count=1, steps=1):
    rank = await MadeUpRank(reports, job).join()
    for _ in range(reports_count):
        await rank.report([0.1] * steps)
    await rank.leave()


async def types_of(client, job):
    events = client.events(since_seconds=3600, follow=False, event_type="job", subject=job)
    return [event["type"] async for event in events]


@pytest.mark.server
async def test_a_flood_of_steps_costs_its_own_team_its_steps_and_no_total(small):
    with linked(small, ReportsStub) as reports:
        await run(reports, "quiet/steps", steps=100)
        await run(reports, "loud/steps", reports_count=40, steps=2000)
    store = Store(small.mongo_url, "trimtab", prefix="collector", service_name="test")
    batches = store.collection("batches")

    async def is_trimmed():
        return await batches.size() <= MIB // 2

    await eventually(is_trimmed)
    assert await batches.count({"job": "quiet/steps"}) == 1
    assert 0 < await batches.count({"job": "loud/steps"}) < 40
    store.close()
    use = (await uses(small, "--namespaces"))["collector_batches"]
    assert (use["max_bytes"], set(use["bytes_by_namespace"])) == (MIB // 2, {"quiet", "loud"})
    async with small.client(client_type=AsyncClient) as client:
        assert (await client.job("loud/steps")).run.progress.steps == 80_000


@pytest.mark.server
async def test_a_flood_of_events_takes_none_of_another_team_and_none_that_is_owed(small):
    store = Store(small.mongo_url, "trimtab", prefix="collector", service_name="test")
    log, bound = store.collection("events"), MIB // 5
    async with (
        await nats.connect(small.nats_url) as bus,
        small.client(client_type=AsyncClient) as client,
    ):
        jetstream = bus.jetstream()
        config = (await jetstream.stream_info("TRIMTAB")).config
        assert (config.max_bytes, config.discard) == (MIB, "new")
        # It stands for a service that is away.
        await jetstream.add_consumer(
            "TRIMTAB", durable_name="trimtab-away", filter_subject="trimtab.job.*.loud.owed"
        )
        with linked(small, ReportsStub) as reports:
            await run(reports, "quiet/events")
            await asyncio.gather(*(run(reports, f"loud/early-{n}") for n in range(5)))
            await run(reports, "loud/owed")
            await asyncio.gather(*(run(reports, f"loud/{n}") for n in range(90)))

        async def are_gone(*jobs):
            return not any([await types_of(client, job) for job in jobs])

        await eventually(lambda: are_gone("loud/early-0", "loud/early-4"))
        assert await log.size() > bound
        assert "job.started" in await types_of(client, "loud/owed")
        await jetstream.delete_consumer("TRIMTAB", "trimtab-away")
        await eventually(lambda: are_gone("loud/owed"))

        async def is_trimmed():
            return await log.size() <= bound

        await eventually(is_trimmed)
        assert {"job.started", "job.ended"} <= set(await types_of(client, "quiet/events"))
    store.close()


@pytest.mark.server
async def test_another_programs_messages_cannot_keep_the_stream_full(small):
    async with await nats.connect(small.nats_url) as bus:
        jetstream = bus.jetstream()
        payload = json.dumps({"id": "1", "type": "other.thing", "data": {"x": "." * 10_000}})
        with suppress(nats.js.errors.APIError):
            for _ in range(200):
                await jetstream.publish("trimtab.other.thing.a.b", payload.encode())

        async def has_room():
            return (await jetstream.stream_info("TRIMTAB")).state.bytes <= 0.9 * MIB

        await eventually(has_room)
    with linked(small, ReportsStub) as reports:
        await run(reports, "quiet/afterwards")
    async with small.client(client_type=AsyncClient) as client:
        await eventually(lambda: types_of(client, "quiet/afterwards"))
    assert (await uses(small))["TRIMTAB"]["max_bytes"] == MIB
