"""Growth on its way from a job to its terminal, its diagnosis, the events and its advice."""

import sys

import pytest
from grpclib import GRPCError

from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.waiting import wait_for
from trimtab_protos.trimtab.collector import v1 as api

MIB = 2**20
_SCRIPT = """
import sys, time, trimtab

kept = []

def remember(mebibytes):
    kept.append(b"x" * (mebibytes << 20))

job = trimtab.init()
for step in range(int(sys.argv[2])):
    with job.step():
        remember(int(sys.argv[1]))
        time.sleep(0.1)
"""


def test_a_job_that_dies_of_its_leak_is_told_to_mend_it(stack, client, name, tmp_path):
    (script := tmp_path / "train.py").write_text(_SCRIPT)
    run = ("run", "--name", name, "--memory", "400Mi", "--", sys.executable, script)
    assert "remember (train.py:7) added to `kept`" in stack.cli(*run, 5, 999, status=137).stderr

    findings = client.diagnose(name).findings
    [leak] = [each for each in findings if each.cause == "memory_growth"]
    assert all(each.cause == "out_of_memory" for each in findings[: findings.index(leak)])
    assert (leak.ranks, leak.where[0].function, leak.growth.limit) == ([0], "remember", "--memory")
    assert leak.growth.bytes_per_step == pytest.approx(5 * MIB, rel=0.3)
    advice = client.advise(name)
    assert (advice.leaks, advice.memory_bytes) == (True, None)
    assert "mend the leak" in stack.cli("advise", name, "--patch", status=1).stderr


_WITHOUT_STEPS = """
import signal, sys, time

kept = []
if sys.argv[1] == "handles":
    signal.signal(signal.SIGURG, lambda *_: sys.exit(9))
while True:
    kept.append(b"x" * (2 << 20))
    time.sleep(0.1)
"""


@pytest.mark.parametrize("signals", ["ignores", "handles"])
def test_a_job_without_steps_is_asked_for_its_holder_unless_it_uses_the_signal(
    stack, name, tmp_path, signals
):
    (script := tmp_path / "load.py").write_text(_WITHOUT_STEPS)
    run = ("run", "--name", name, "--memory", "250Mi", "--", sys.executable, script, signals)
    said = stack.cli(*run, status=137).stderr
    assert ("(load.py:8) added to `kept`" in said) == (signals == "ignores")


def growing(rank, *growths):
    report = rank.next_report([])
    report.memory.SetInParent()
    for growth in growths:
        report.memory.growths.add(**{"bytes_per_hour": 2**30, "limit": "cgroup", **growth})
    return report


def events_of(stack, name):
    lines = stack.cli("events", name, "--no-follow").stdout.splitlines()
    return [kind for line in lines if (kind := line.split()[1]) not in ("job.started", "job.usage")]


async def test_growth_is_announced_once_and_withdrawn(stack, client, name):
    with linked(stack, api.ReportsStub) as reports:
        first, second = await ranks_of(reports, name, 2)
        told = await reports.report(growing(first, {"ranks": [0], "seconds_to_limit": 900}))
        assert "in 15 min" in told.growth.findings[0].summary
        again = await reports.report(growing(first, {"ranks": [0], "seconds_to_limit": 800}))
        assert again.growth is None
        await reports.report(growing(second, {"ranks": [1], "seconds_to_limit": 60}))
        answer = client.diagnose(name)
        assert (answer.state, answer.trigger) == ("slow", "memory")
        assert [(f.ranks, f.growth.seconds_to_limit) for f in answer.findings] == [([0, 1], 60)]

        for rank in (first, second):
            told = await reports.report(growing(rank))
        assert "levelled off" in told.growth.notes[0]
    assert client.diagnose(name).findings == []
    assert [each.state for each in client.diagnoses(name)] == ["recovered"]
    wait_for(lambda: len(events_of(stack, name)) >= 3)
    assert sorted(events_of(stack, name)) == ["job.degraded", "job.diagnosed", "job.recovered"]


async def test_growth_outlasts_a_run_that_succeeds_and_goes_with_its_job(stack, client, name):
    with linked(stack, api.ReportsStub) as reports:
        rank = await MadeUpRank(reports, name).join()
        with pytest.raises(GRPCError, match=r"memory\.growths\.seconds"):
            await reports.report(growing(rank, {"seconds": float("nan")}))
        await reports.report(growing(rank, {"seconds_to_limit": 99}, {"on_gpu": True}))
        await rank.leave()
        answer = client.diagnose(name)
        assert answer.state == "ended"
        assert [each.summary.split(" by ")[0] for each in answer.findings] == [
            "GPU memory grew",
            "Host memory grew",
        ]
        stack.cli("delete", "job", name)
        await MadeUpRank(reports, name, rank.run_id).join()
    assert client.diagnose(name).findings == []
