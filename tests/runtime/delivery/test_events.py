"""Events: their form, their durability, and traces that follow them."""

import asyncio
import json
import os
import shutil
import signal
import sys
import uuid
from itertools import islice

import nats
import pytest

from tests.support import ROOT, raw_grpc
from tests.support.otlp import receiver
from tests.support.reports import MadeUpRank, linked
from tests.support.stack import Stack
from tests.support.waiting import eventually, wait_for
from trimtab.errors import UnavailableError
from trimtab_core.names import escape
from trimtab_protos.trimtab.collector.v1 import ReportsStub
from trimtab_runtime.delivery import outbox

CONSUMER = ROOT / "examples/consume_events.py"
A_RUNS_EVENTS = ["job.started", "job.usage", "job.ended"]


def types_of(client, name):
    events = client.events(since_seconds=3600, follow=False, event_type="job", subject=name)
    return [event["type"] for event in events]


def run_once(stack, job):
    async def run():
        with linked(stack, ReportsStub) as reports:
            rank = await MadeUpRank(reports, job).join()
            await rank.report([0.1])
            await rank.leave()

    asyncio.run(run())


async def test_a_message_is_a_cloudevent_on_the_designs_subject(stack, job):
    reader = await nats.connect((stack.home / "secrets/nats-events-url").read_text().strip())
    subject = f"trimtab.job.ended.test.{escape(job.partition('/')[2])}"
    message = await (await reader.jetstream().subscribe(subject, durable="events")).next_msg(
        timeout=60
    )
    await reader.close()
    event = json.loads(message.data)
    assert (event["specversion"], event["type"], event["subject"]) == ("1.0", "job.ended", job)
    assert event["source"] == "/trimtab/metrics-collector"
    assert (event["data"]["state"], event["data"]["attempt"]) == ("succeeded", 1)
    assert message.headers["Nats-Msg-Id"] == event["id"]
    assert message.headers["traceparent"] == event["traceparent"]


async def test_the_readers_login_can_only_read_and_nobody_else_gets_in(stack):
    refusals = []

    async def refused(error):
        refusals.append(str(error).lower())

    url = (stack.home / "secrets/nats-events-url").read_text().strip()
    reader = await nats.connect(url, error_cb=refused)
    forbidden = [
        "trimtab.job.deleted.a.b",
        "$JS.API.STREAM.DELETE.TRIMTAB",
        "$JS.API.CONSUMER.DELETE.TRIMTAB.trimtab-switch-job",
        "$JS.API.CONSUMER.MSG.NEXT.TRIMTAB.trimtab-switch-job",
        "$JS.API.CONSUMER.DELETE.TRIMTAB.trimtab-switch-deleted",
        "$JS.API.CONSUMER.DELETE.TRIMTAB.billing",
        "$JS.API.CONSUMER.DURABLE.CREATE.TRIMTAB.billing",
        "$JS.API.CONSUMER.CREATE.TRIMTAB",
        "$JS.ACK.TRIMTAB.billing.1.1.1.1.1",
    ]
    for subject in forbidden:
        await reader.publish(subject, b"{}")

    async def all_refused():
        return all(any(subject.lower() in each for each in refusals) for subject in forbidden)

    await eventually(all_refused)
    await reader.close()
    with pytest.raises(nats.errors.Error, match="Authorization"):
        await nats.connect(url.partition("@")[2], allow_reconnect=False, error_cb=refused)


def test_events_wait_out_an_outage_and_a_restart_of_their_sender(stack, client, name):
    with stack.without("nats"):
        run_once(stack, name)
        os.kill(stack.process("metrics-collector")["pid"], signal.SIGKILL)
    wait_for(lambda: types_of(client, name) == A_RUNS_EVENTS, ignoring=UnavailableError)


def test_a_backlog_of_several_pages_comes_whole_and_once(stack, client, job):
    def revisions():
        events = client.events(
            since_seconds=3600, follow=False, event_type="switch.changed", subject=job
        )
        return [event["data"]["revision"] for event in events]

    with stack.without("nats"):
        owed = [
            change(job, wait_seconds=0).state.revision
            for change in [client.trace_on, client.trace_off] * (outbox._PAGE + 1)
        ]
    wait_for(lambda: set(revisions()) >= set(owed), ignoring=UnavailableError)
    assert sorted(revisions()) == owed


@pytest.mark.parametrize(
    "payload", [b"\xffnot json", b'{"id": "1", "type": "job.started", "data": {"job": 5}}']
)
def test_a_message_that_cannot_be_handled_is_set_aside_and_listed(stack, client, payload):
    subject = f"trimtab.job.started.test.{uuid.uuid4().hex}"

    async def publish():
        publisher = await nats.connect(stack.nats_url)
        await publisher.jetstream().publish(subject, payload)
        await publisher.close()

    asyncio.run(publish())
    (letter,) = wait_for(
        lambda: [
            each
            for each in client.dead_letters()
            if (each.subject, each.service) == (subject, "switch-service")
        ]
    )
    assert letter.payload == payload
    assert subject in stack.cli("events", "--dead-letters").stdout
    stack.cli("events", "--no-follow")


@pytest.fixture(scope="module")
def otlp():
    with receiver() as receiving:
        yield receiving


@pytest.fixture(scope="module")
def own(tmp_path_factory, otlp):
    """A stack that exports its spans, and whose stream holds no other module's events."""
    settings = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": otlp[0],
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "TRIMTAB_LOG_LEVEL": "debug",
    }
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


@pytest.mark.server
def test_one_trace_goes_from_an_rpc_through_nats_into_another_service(own, otlp):
    trace_id, caller_span = uuid.uuid4().hex, "00f067aa0ba902b7"

    def span_in(service):
        return [s for sender, s in otlp[1] if (sender, s.trace_id.hex()) == (service, trace_id)]

    raw_grpc.call(
        own.address("metrics-collector"),
        "/trimtab.collector.v1.Reports/Join",
        {1: "a/traced", 2: "run", 3: {1: "member"}},
        own.token("trainer"),
        [("traceparent", f"00-{trace_id}-{caller_span}-01")],
    )
    (served,) = wait_for(lambda: span_in("metrics-collector"))
    consumed = wait_for(lambda: span_in("switch-service"))[0]
    assert (served.name, served.parent_span_id.hex()) == (
        "trimtab.collector.v1.Reports/Join",
        caller_span,
    )
    assert (consumed.name, consumed.parent_span_id) == ("process job.started", served.span_id)
    assert f"trace_id={trace_id} handling job.started" in own.log("switch-service")


@pytest.mark.server
def test_the_cli_and_the_example_follow_the_bus(own, name):
    with (
        own.spawn(sys.executable, CONSUMER) as example,
        own.spawn(sys.executable, "-m", "trimtab_cli", "events", name, "--json") as cli,
    ):
        own.cli("run", "--name", name, "--", "true")
        events = (json.loads(line)["type"] for line in cli.stdout)
        assert (
            list(islice((each for each in events if each.startswith("job.")), 3)) == A_RUNS_EVENTS
        )
        assert any("job.ended" in line and name in line for line in example.stdout)


@pytest.mark.server
def test_a_lost_stream_is_filled_again_and_consumed(own):
    with own.client() as client:
        run_once(own, "a/early")
        wait_for(lambda: types_of(client, "a/early") == A_RUNS_EVENTS)
        with own.without("nats"):
            shutil.rmtree(own.home / "nats")
        wait_for(lambda: types_of(client, "a/early") == A_RUNS_EVENTS, ignoring=UnavailableError)
        run_once(own, "a/late")
        wait_for(lambda: types_of(client, "a/late") == A_RUNS_EVENTS)
        # Without the collector, switch-service knows only the jobs that events told it of.
        with own.without("metrics-collector"):
            wait_for(lambda: client.trace_status("a/late"), ignoring=UnavailableError)
