"""Clients that know only what protos/ says."""

import itertools
import signal
import uuid

import grpc
import pytest

from tests.support import ROOT
from tests.support.stack import Stack
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.native import collector as native

EXAMPLE = ROOT / "examples/node_client"
HANG_AFTER = 2


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Stack(home, TRIMTAB_HANG_AFTER_SECONDS=str(HANG_AFTER)) as running:
        yield running


@pytest.fixture
def node(stack):
    require_tool(str(EXAMPLE / "node_modules/.bin/proto-loader-gen-types"))
    variables = {
        COLLECTOR.address_variable: stack.address(COLLECTOR.name),
        "TRIMTAB_TOKEN": stack.token("trainer"),
    }
    command = (require_tool("node"), EXAMPLE / "train.js")
    return lambda *arguments: stack.spawn(*command, *arguments, env=variables)


class Bare:
    """Sends no rank, no owner and no status."""

    def __init__(self, stack, job):
        self.id, self.sequence = uuid.uuid4().hex, 0
        self._address, self._token = stack.address(COLLECTOR.name), stack.token("trainer")
        self._call("Join", native.JoinRequest(job=job, run_id=self.id, member={"id": self.id}))

    def report(self, *, grows=True, **fields):
        self.sequence += grows
        report = native.ReportRequest(member_id=self.id, sequence=self.sequence, **fields)
        self._call("Report", report)

    def leave(self):
        self._call("Leave", native.LeaveRequest(member_id=self.id))

    def _call(self, method, request):
        with grpc.insecure_channel(self._address) as channel:
            call = channel.unary_unary(f"/trimtab.collector.v1.Reports/{method}")
            call(request.SerializeToString(), metadata=[("authorization", f"Bearer {self._token}")])


def steps(*numbers):
    starts = [number * 10**7 for number in numbers]
    return {"steps": {"number": numbers, "start_ns": starts, "duration_ns": [10**7] * len(numbers)}}


def hangs(client, job):
    """From the stored diagnoses, so that our asking is not what has the run looked at."""
    found = client.diagnoses(job=job, open_only=True)
    return [each.findings[0] for each in found if each.trigger == "hang"]


def test_the_example_records_every_step_and_its_outcome(node, client, name):
    with node(name, 60) as process:
        assert process.wait() == 0
    job = client.job(name)
    assert (job.state, job.run.progress.steps, job.run.progress.ranks) == ("succeeded", 60, 1)
    assert len(list(client.steps(name))) == 60
    assert client.diagnose(name).state == "healthy"


def test_the_examples_hang_is_noticed_whether_its_steps_stop_or_its_reports(node, client, name):
    stuck, frozen = f"{name}-stuck", f"{name}-frozen"
    with node(stuck, 100, 31), node(frozen, 10**6) as process:
        wait_for(lambda: client.job(frozen).run.progress.steps, ignoring=NotFoundError)
        process.send_signal(signal.SIGSTOP)
        (finding,) = wait_for(lambda: hangs(client, stuck), ignoring=NotFoundError, pause=0.5)
        assert finding.summary.startswith("The job hangs after step 30: rank 0 on ")
        assert finding.summary.endswith(" makes no more steps.")
        (finding,) = wait_for(lambda: hangs(client, frozen), pause=0.5)
        assert finding.summary.endswith(" stopped reporting.")
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: not hangs(client, frozen), pause=0.5)


def test_a_step_count_that_stands_still_is_a_hang_until_it_rises(stack, client, name):
    bare = Bare(stack, name)

    def beat(count):
        bare.report(counters={"steps": count})
        return hangs(client, name)

    (finding,) = wait_for(lambda: beat(500), pause=0.3)
    assert finding.summary == "The job hangs after step 500: rank 0 makes no more steps."
    counts = itertools.count(501)
    wait_for(lambda: not beat(next(counts)))
    bare.leave()
    assert client.job(name).state == "succeeded"


def test_a_client_that_says_it_is_at_work_does_not_hang(stack, client, name):
    idle, working = Bare(stack, f"{name}-idle"), Bare(stack, name)
    for bare in (working, idle):
        bare.report(batch=steps(1, 2, 3))

    def beat():
        working.report(status={"stall": {}})
        idle.report()
        return hangs(client, f"{name}-idle")

    wait_for(beat, pause=0.3)
    working.report(status={"stall": {}})
    assert not client.diagnose(name).findings


def test_steps_are_counted_once_and_a_sequence_that_never_grows_is_refused(stack, client, name):
    bare = Bare(stack, name)
    for _ in range(2):
        bare.report(batch=steps(7, 8), grows=False)
    with pytest.raises(grpc.RpcError, match="sequence: give each new report a higher one"):
        bare.report(batch=steps(9), grows=False)
    bare.report(batch=steps(9))
    progress = client.job(name).run.progress
    assert (progress.steps, progress.steps_per_second) == (3, pytest.approx(100))
