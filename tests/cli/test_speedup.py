"""`trimtab speedup` and `run --tuned`, on real jobs that need no framework."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.stack import TRIMTAB, Shell, free_port, has_ended
from tests.support.waiting import wait_for
from trimtab_cli.speedup.session import check_order
from trimtab_cli.speedup.turns import turn
from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_core.rpc.discovery import SERVICES
from trimtab_protos.trimtab.optimizer.v1 import RunOrder

SECRET = "hf_" + "Zq7Lm2Xv9" * 4
# It sleeps in place of collecting, so that no load on the machine can hide the gain.
SLOW_UNTIL_FROZEN = """
import gc, sys, time, trimtab
job = trimtab.init()
print(sys.argv)
with open("checkpoint", "w") as file:
    file.write("new")
for step in range(int(sys.argv[1])):
    with job.step():
        time.sleep(0.01 if gc.get_freeze_count() else 0.15)
print("frozen" if gc.get_freeze_count() else "plain")
"""
STUCK = "import subprocess; subprocess.run(['sleep', '999'], start_new_session=True)"


def test_a_gain_is_proved_with_no_harm_and_applied_to_a_like_run(stack, client, name, tmp_path):
    (tmp_path / "train.py").write_text(SLOW_UNTIL_FROZEN)
    (checkpoint := tmp_path / "checkpoint").write_text("old")
    command = ["--", sys.executable, "train.py", "7", "--token", SECRET]

    flags = ("--name", name, "--only=gc_freeze", "--timeout=1h", "--json")
    done = stack.cli("speedup", *flags, *command, cwd=tmp_path)
    result = json.loads(done.stdout)
    changes = {each["setting"]: (each["from"], each["to"]) for each in result["changes"]}
    assert changes == {"gc_freeze": ("false", "true")}
    assert 1 < result["interval"][0] <= result["speedup"] <= result["interval"][1]
    assert done.stderr.index("several times") < done.stderr.index("run 1, unchanged")
    assert checkpoint.read_text() == "old"
    with pytest.raises(NotFoundError):
        client.job(name)
    stored = client.experiment(result["experiment"])
    log = b"".join(client.trial_log(stored.trials[0].name))
    assert b"--token" in log
    assert SECRET.encode() not in bytes(stored) + log
    assert "gc.freeze()" in stack.cli("get", "experiment", stored.name).stdout

    def tuned(*more):
        as_trainer = {"TRIMTAB_TOKEN": stack.token("trainer")}
        words = ("run", "--name", name, "--tuned", *command, *more)
        return stack.cli(*words, cwd=tmp_path, env=as_trainer)

    like, unlike = tuned(), tuned("--larger")
    assert ("frozen" in like.stdout, "--tuned: applying" in like.stderr) == (True, True)
    assert ("plain" in unlike.stdout, "another command" in unlike.stderr) == (True, True)
    client.delete_job(name)
    wait_for(lambda: stored.name not in [each.name for each in client.experiments()])


@pytest.mark.parametrize(
    ("code", "words"),
    [("raise KeyError('no such shard')", "KeyError: 'no such shard'"), ("print('done')", "step")],
)
def test_a_baseline_that_cannot_be_measured_is_an_error(stack, name, code, words):
    done = stack.cli(
        "speedup", "--name", name, "--json", "--", sys.executable, "-c", code, status=1
    )
    assert (done.stdout, words in done.stderr.partition("could not be measured")[2]) == ("", True)


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGINT, "Stopped"), (signal.SIGKILL, "CallerLost")]
)
def test_however_it_is_ended_nothing_is_left_running(stack, client, name, number, reason):
    words = (TRIMTAB, "speedup", "--name", name, "--", sys.executable, "-c", STUCK)

    def heed_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with stack.spawn(*words, stderr=subprocess.DEVNULL, preexec_fn=heed_interrupts) as cli:

        def whole_tree():
            tree = psutil.Process(cli.pid).children(recursive=True)
            return any(each.name() == "sleep" for each in tree) and tree

        tree = wait_for(whole_tree, ignoring=psutil.Error)
        os.killpg(cli.pid, number)
        assert cli.wait() == (1 if number == signal.SIGINT else -number)
    wait_for(lambda: all(has_ended(each.pid) for each in tree))
    (started,) = [each for each in client.experiments() if each.job == name]
    ended = client.wait_for_experiment(started.name)
    assert (ended.state, ended.reason) == ("stopped", reason)


@pytest.mark.slow
def test_with_the_services_down_a_tuned_job_runs_unchanged(tmp_path):
    nowhere = {each.address_variable: f"127.0.0.1:{free_port()}" for each in SERVICES}
    shell = Shell(TRIMTAB_HOME=str(tmp_path), **nowhere)
    done = shell.cli("run", "--tuned", "--", "sh", "-c", "echo ran $TRIMTAB_SETTINGS")
    assert done.stdout == "ran\n"
    assert "--tuned: cannot reach optimizer-service" in done.stderr


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (RunOrder(values={"LD_PRELOAD": "evil.so"}), "is not a setting"),
        (RunOrder(values={"threads": "2; rm x"}), "cannot be"),
        (RunOrder(values={"precision": "bf16"}), "--try precision"),
        (RunOrder(timeout_seconds=float("nan")), "must be finite"),
    ],
)
def test_an_order_that_the_user_has_not_allowed_is_refused(order, words):
    check_order(RunOrder(values={"threads": "2"}), ["threads"])
    with pytest.raises(InvalidInputError, match=words):
        check_order(order, ["threads"])


async def test_two_speedups_take_turns(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path))
    is_waiting, events = asyncio.Event(), []

    async def second():
        async with turn(60, is_waiting.set):
            events.append("second runs")

    async with turn(60, pytest.fail):
        other = asyncio.create_task(second())
        await is_waiting.wait()
        events.append("first ends")
    await other
    assert events == ["first ends", "second runs"]
