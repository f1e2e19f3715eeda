"""What an OTLP receiver is sent."""

import asyncio
import sys

import pytest
from grpclib import GRPCError

from tests.support.otlp import receiver
from tests.support.reports import MadeUpRank, linked
from tests.support.stack import Stack
from tests.support.waiting import eventually, wait_for
from trimtab.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import ReportsStub
from trimtab_runtime.telemetry import SLOW_SECONDS

SECRET = "ghp_" + "a1B2c3D4e5" * 4
REPORTS = "trimtab.collector.v1.Reports"


@pytest.fixture(scope="module")
def otlp():
    with receiver() as receiving:
        yield receiving


@pytest.fixture(scope="module")
def stack(tmp_path_factory, otlp):
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp[0], "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


def attributes(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


def spans(otlp, name, about):
    return [s for _, s in list(otlp[1]) if s.name == name and about in attributes(s).values()]


def test_a_run_is_told_by_its_job_run_and_outcome_and_without_its_secrets(stack, otlp, name):
    stack.cli("run", "--name", name, "--", "sh", "-c", "exit 3", f"--token={SECRET}", status=3)
    run_id = stack.json("jobs", name)[0]["id"]
    about = {"trimtab.job": name, "trimtab.run.id": run_id, "trimtab.outcome": "failed"}
    (leave,) = wait_for(lambda: spans(otlp, f"{REPORTS}/Leave", name))
    assert attributes(leave) == about | {
        "rpc.system.name": "grpc",
        "rpc.method": f"{REPORTS}/Leave",
        "rpc.status_code": "OK",
        "client.address": "127.0.0.1",
        "trimtab.caller": "trainer-token",
    }
    handled = wait_for(lambda: spans(otlp, "process job.ended", name))[0]
    assert handled.parent_span_id == leave.span_id
    assert (about | {"messaging.system": "nats"}).items() <= attributes(handled).items()
    sent = str(otlp[1])
    assert SECRET not in sent
    assert stack.token("trainer") not in sent


async def test_a_report_has_a_span_only_if_it_fails_is_slow_or_has_news(stack, otlp, name):
    async def exported():
        return spans(otlp, f"{REPORTS}/Leave", name)

    with linked(stack, ReportsStub) as reports:
        rank = await MadeUpRank(reports, name).join()
        for _ in range(30):
            await rank.report([0.1] * 10)
        await rank.report([0.3] * 50)
        leak = rank.next_report([])
        leak.memory.growths.add(seconds=-1)
        with pytest.raises(GRPCError, match="INVALID_ARGUMENT"):
            await reports.report(leak)
        with stack.frozen("mongodb"):
            slow = asyncio.create_task(rank.report([]))
            await asyncio.wait([slow], timeout=1.5 * SLOW_SECONDS)
        await asyncio.gather(slow, return_exceptions=True)
        await eventually(lambda: leave(rank), ignoring=GRPCError)
    await eventually(exported)

    def reason(span):
        if span.events or attributes(span)["rpc.status_code"] == "INVALID_ARGUMENT":
            return [each.name for each in span.events] or attributes(span)["trimtab.error"][:14]
        assert span.end_time_unix_nano - span.start_time_unix_nano >= SLOW_SECONDS * 1e9
        return "slow"

    reasons = list(map(reason, spans(otlp, f"{REPORTS}/Report", name)))
    assert [each for each in reasons if each != "slow"] == [["job.degraded"], "memory.growths"]
    assert "slow" in [reason(s) for _, s in otlp[1] if s.name == f"{REPORTS}/Report"]


async def leave(rank):
    await rank.leave()
    return True


def test_a_callers_mistake_is_no_error_of_the_services_and_its_text_is_masked(client, otlp):
    with pytest.raises(NotFoundError):
        client.job(f"test/{SECRET}")
    (span,) = wait_for(lambda: spans(otlp, "trimtab.collector.v1.Jobs/GetJob", "NOT_FOUND"))
    assert not span.status.code
    assert attributes(span)["trimtab.error"].startswith("no such job")
    assert SECRET not in str(span)


def test_an_experiment_has_its_trials_and_its_outcome(client, otlp, name):
    command = [sys.executable, "-c", "print('y={x}')"]
    options = {"maximize": "y", "confirmations": 0, "oversubscribe": True}
    client.tune(command, {"x": "1,2"}, name=name, **options)
    (span,) = wait_for(lambda: spans(otlp, "experiment", name))
    assert attributes(span)["trimtab.outcome"] == "succeeded"
    trials = {attributes(e)["trimtab.trial"] for e in span.events if e.name == "trial.finished"}
    assert len(trials) == 2
