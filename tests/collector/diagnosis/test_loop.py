"""Real jobs go wrong, and nobody asks for anything.

The faults are large and the checks look for the right finding among any others, because a busy
test machine causes real slowdowns of its own.
"""

import dataclasses
import json
import os
import signal
import sys
from contextlib import contextmanager

import pytest

from benchmarks.faulty_job import Plan
from tests.support.attribution import fetch
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {
        "TRIMTAB_AUTO_TRACE": "on",
        "TRIMTAB_HANG_AFTER_SECONDS": "4",
        "TRIMTAB_TRACE_COOL_DOWN_SECONDS": "0",
    }
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


@contextmanager
def training(stack, name, *flags, **fields):
    quiet = {"steps": 10**6, "step_seconds": 0.05, "evaluate_every": 10**6, "ranks": 2}
    plan = json.dumps(dataclasses.asdict(Plan(name, **quiet | fields)))
    job = (sys.executable, "-m", "benchmarks.faulty_job", plan)
    launcher = (sys.executable, "-m", "trimtab_cli", "run", "--name", name, *flags, "--")
    with stack.spawn(*launcher, *job) as process:
        yield process
        process.stdin.close()
        process.wait()


def named(client, job, cause, ranks, slowdown=1.0):
    """The diagnosis and the finding that blame just these ranks, for at least this slowdown."""

    def find():
        seen = [(d, f) for d in client.diagnoses(job) for f in d.findings if f.cause == cause]
        return next(((d, f) for d, f in seen if f.ranks == ranks and f.slowdown >= slowdown), None)

    return wait_for(find, ignoring=NotFoundError, seconds=120)


def settings_of(client, job):
    return {s.name: (s.on, s.ranks) for s in client.trace_status(job).state.switches}


def test_a_slow_rank_is_traced_and_named_and_the_switches_go_back(stack, client, name):
    fault = {"fault": "slow_rank", "size": 3, "culprit": 1, "first_step": 120, "last_step": 190}
    stack.cli("run", "--name", name, "--", "true")
    client.trace_on(name, "FP", ranks=[0], wait_seconds=0)
    users = settings_of(client, name)
    with training(stack, name, **fault):
        diagnosis, _ = named(client, name, "slow_rank", [1], slowdown=1.5)
        wait_for(lambda: settings_of(client, name) == users)
        automatic = [s for s in client.trace_history(name) if all(each.on for each in s.switches)]
        assert {state.changed_by for state in automatic} == {"diagnosis"}
        assert all(0 < switch.steps <= 200 for state in automatic for switch in state.switches)

        def story():
            events = client.events(subject=name, since_seconds=600, follow=False)
            return [e["type"] for e in events if e["data"].get("id") == diagnosis.id]

        wait_for(lambda: story() == ["job.degraded", "job.diagnosed", "job.recovered"])
    findings = stack.json("diagnose", name)["findings"]
    assert ("slow_rank", [1]) in [(each["cause"], each["ranks"]) for each in findings]
    client.delete_job(name)
    assert name not in {each.job for each in client.diagnoses()}


def test_a_job_that_is_slow_from_its_first_step_is_caught(stack, client, name):
    with training(stack, name, fault="data_loader", size=2, culprit=1, first_step=1):
        diagnosis, _ = named(client, name, "data_loader", [1])
        assert diagnosis.trigger == "opening"
        assert name in {each.job for each in client.diagnoses(open_only=True)}
        metrics = fetch(stack, "/metrics")
        assert 'trimtab_job_slowdown{cause="data_loader"' in metrics
    wait_for(lambda: not client.diagnoses(name, open_only=True))
    wait_for(lambda: any("may need more CPU" in each for each in client.advise(name).reasons))


def test_a_run_is_compared_with_earlier_ones_across_a_restart(stack, client, name):
    with training(stack, name, "--no-auto-trace", steps=100) as first:
        first.wait()
    client.diagnose(name)
    stack.kill("metrics-collector")
    with training(stack, name, "--no-auto-trace", step_seconds=0.2):
        wait_for(lambda: "earlier_runs" in [each.trigger for each in client.diagnoses(name)])
    assert client.trace_history(name) == []
    assert list(client.spans(name)) == []


def test_slow_checkpoints_are_named(stack, client, name):
    with training(stack, name, fault="checkpoint", size=2, first_step=45, checkpoint_every=10):
        assert named(client, name, "checkpoint", [0])


def test_a_hang_names_the_rank_that_never_came_and_its_stack(stack, client, name):
    with training(stack, name, ranks=3, fault="hang", size=1, culprit=2, first_step=30):
        finding = named(client, name, "hang", [2])[1]
        assert finding.stack[-1].endswith(" in _wait_for_a_lock_that_is_never_freed")
        assert finding.stack[-1] in stack.cli("diagnose", name).stdout


def test_a_frozen_rank_is_a_hang_that_ends_when_it_thaws(stack, client, name):
    with training(stack, name):
        wait_for(lambda: client.job(name).run.progress.steps > 30, ignoring=NotFoundError)
        members = client.members(client.job(name).id)
        pid = next(member.pid for member in members if member.rank == 1)
        os.kill(pid, signal.SIGSTOP)
        try:
            assert named(client, name, "hang", [1])
        finally:
            os.kill(pid, signal.SIGCONT)
        wait_for(lambda: named(client, name, "hang", [1])[0].state == "recovered")


def test_a_job_without_steps_has_no_findings_and_says_that_it_cannot_tell(client, job):
    answer = client.diagnose(job)
    assert (answer.state, answer.findings) == ("unknown", [])
