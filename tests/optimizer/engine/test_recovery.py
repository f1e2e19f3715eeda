"""Experiments outlast the death of their service, of its store and of a replica."""

import socket
import sys
from contextlib import contextmanager

import pytest

import trimtab
from tests.optimizer.engine.scripts import Gate, grid, states, was_recovered
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError

OPTIMIZER = "optimizer-service"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(
        tmp_path_factory.mktemp("home"), TRIMTAB_LEASE_SECONDS="3", TRIMTAB_TRIAL_GPUS="4,7"
    ) as own:
        yield own


def test_parallel_trials_are_given_different_gpus(client, tmp_path):
    gate = Gate(tmp_path)
    command = ["sh", "-c", f"echo gpu=$CUDA_VISIBLE_DEVICES; {gate.command[2]}"]
    name = grid(client, command, 3, parallel=3, gpus=1, wait=False).name
    gate.pids(2)
    wait_for(lambda: states(client.experiment(name)) == ["running", "running", "pending"])
    gate.open()
    trials = client.wait_for_experiment(name).trials
    assert [trial.metrics["gpu"] for trial in trials[:2]] == [4, 7]


def test_killed_at_trial_8_of_20_it_ends_with_20(stack, client, tmp_path):
    gate = Gate(tmp_path, first_held=8)
    name = grid(client, gate.command, 20, parallel=2, wait=False).name
    gate.pids(2)
    before = client.experiment(name).trials
    with stack.without(OPTIMIZER):
        gate.open()
        wait_for(lambda: not gate.left_running())
    ended = client.wait_for_experiment(name)
    assert states(ended) == ["succeeded"] * 20
    assert ended.trials[:7] == before[:7]
    assert sorted(gate.starts()) == [*range(1, 21)]
    assert [(t.metrics["y"], t.restarts) for t in ended.trials] == [(x, 0) for x in range(1, 21)]
    assert was_recovered(ended)


def test_the_default_search_goes_on_after_a_kill_and_its_follower_with_it(stack, client, tmp_path):
    script = f"""cd {tmp_path}; echo {{x}} >> starts
        [ $(wc -l < starts) = 8 ] && touch held
        while [ -e held ]; do sleep 0.05; done; echo y={{x}}"""
    words = ["tune", "--json", "--param=x=1..99", "--maximize=y", "--confirm=0", "--"]
    with stack.spawn(sys.executable, "-m", "trimtab_cli", *words, "sh", "-c", script) as tune:
        wait_for((tmp_path / "held").exists)
        stack.kill(OPTIMIZER)
        (tmp_path / "held").unlink()
        tune.communicate()
    starts = (tmp_path / "starts").read_text().split()
    assert (tune.returncode, len(starts), len(set(starts))) == (0, 20, 20)


def test_a_trial_is_not_lost_while_mongodb_is_down(stack, client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 2, wait=False).name
    gate.pids(1)
    with stack.without("mongodb"):
        gate.open()
        wait_for(lambda: not gate.left_running())
    ended = wait_for(lambda: client.wait_for_experiment(name), ignoring=UnavailableError)
    assert (states(ended), gate.starts()) == (["succeeded"] * 2, [1, 2])


def test_down_leaves_nothing_running_and_up_goes_on(stack, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    with stack.client() as client:
        name = grid(client, gate.command, 3, wait=False).name
    gate.pids(1)
    stack.down()
    assert not gate.left_running()
    gate.open()
    stack.up()
    with stack.client() as client:
        assert states(client.wait_for_experiment(name)) == ["succeeded"] * 3
    assert gate.starts() == [1, 2, 2, 3]


@contextmanager
def replica(stack):
    with socket.socket() as grpc, socket.socket() as http:
        for each in (grpc, http):
            each.bind(("127.0.0.1", 0))
        port, http_port = grpc.getsockname()[1], http.getsockname()[1]
    flags = [f"--{use}-port={port}" for use in ("grpc", "results", "katib")]
    urls = {"TRIMTAB_MONGO_URL": stack.mongo_url, "TRIMTAB_NATS_URL": stack.nats_url}
    command = [sys.executable, "-m", "trimtab_optimizer", f"--http-port={http_port}", *flags]
    with (
        stack.spawn(*command, env=urls),
        trimtab.Client(addresses={"optimizer": f"127.0.0.1:{port}"}, token=stack.token()) as client,
    ):
        wait_for(lambda: client.experiments() is not None, ignoring=UnavailableError)
        yield client


def test_a_replica_takes_over_from_a_frozen_one_which_then_changes_nothing(stack, client, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    name = grid(client, gate.command, 4, wait=False).name
    gate.pids(1)
    with replica(stack) as other:
        with stack.frozen(OPTIMIZER):
            wait_for(lambda: was_recovered(other.experiment(name)))
            gate.open()
            ended = other.wait_for_experiment(name)
        wait_for(lambda: f"{name} is no longer ours" in stack.log(OPTIMIZER))
        assert other.experiment(name) == ended
    assert (states(ended), gate.starts()) == (["succeeded"] * 4, [1, 2, 3, 4])
    assert not gate.left_running()
