"""Budgets, and the commands that a user gives a running experiment."""

import pytest

from tests.optimizer.engine.scripts import Gate, grid, states
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError, WrongStateError


def test_a_paused_experiment_finishes_its_trials_and_starts_none(client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 4, parallel=2, wait=False).name
    gate.pids(2)
    assert client.pause_experiment(name).state == "paused"
    gate.open()
    wait_for(lambda: client.experiment(name).counts.succeeded == 2)
    assert states(client.experiment(name)) == ["succeeded"] * 2
    client.resume_experiment(name)
    assert states(client.wait_for_experiment(name)) == ["succeeded"] * 4
    assert sorted(gate.starts()) == [1, 2, 3, 4]


def test_stopping_kills_trials_and_resuming_runs_them_again(client, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    name = grid(client, gate.command, 3, wait=False).name
    gate.pids(1)
    stopped = client.stop_experiment(name)
    assert (stopped.state, stopped.reason, stopped.best.number) == ("stopped", "Stopped", 1)
    assert not gate.left_running()
    assert client.experiment(name).trials[1].conditions[-1].type == "Killed"
    assert client.stop_experiment(name).ended_at == stopped.ended_at
    gate.open()
    client.resume_experiment(name)
    assert states(client.wait_for_experiment(name)) == ["succeeded"] * 3
    assert gate.starts() == [1, 2, 2, 3]


def test_a_paused_experiment_can_be_stopped_and_a_running_one_deleted(client, tmp_path):
    gate = Gate(tmp_path)
    paused, running = (grid(client, gate.command, 3, wait=False).name for _ in range(2))
    gate.pids(2)
    client.pause_experiment(paused)
    assert client.stop_experiment(paused).state == "stopped"
    client.delete_experiment(running)
    assert not gate.left_running()
    with pytest.raises(NotFoundError):
        client.experiment(running)


def test_a_raised_budget_goes_on_where_the_search_ended(client, tmp_path):
    gate = Gate(tmp_path, first_held=99)
    name = grid(client, gate.command, 20, trials=3, algorithm="BayesianOpt").name
    with pytest.raises(WrongStateError, match="higher --trials"):
        client.resume_experiment(name)
    with pytest.raises(WrongStateError, match="not running"):
        client.pause_experiment(name)
    client.resume_experiment(name, trials=6, parallel=2)
    assert client.wait_for_experiment(name).reason == "BudgetSpent"
    assert len(set(gate.starts())) == len(gate.starts()) == 6


def test_the_time_limit_ends_an_experiment_with_its_best_so_far(client, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    name = grid(client, gate.command, 3, wait=False).name
    gate.pids(1)
    # The stored time stands still from this summary on, so the new limit cannot be behind it.
    wait_for(lambda: (now := client.experiment(name).counts).succeeded == now.running == 1)
    client.resume_experiment(name, timeout_seconds=client.experiment(name).seconds + 3)
    ended = client.wait_for_experiment(name)
    assert (ended.state, ended.reason) == ("succeeded", "TimeLimit")
    assert states(ended) == ["succeeded", "killed"]
    assert not gate.left_running()
    with pytest.raises(WrongStateError, match="longer --timeout"):
        client.resume_experiment(name)


def test_the_failure_budget_ends_an_experiment_until_it_is_raised(client):
    command = ["sh", "-c", "[ {x} -gt 3 ] && echo y={x}"]
    ended = grid(client, command, 5, max_failures=1)
    assert (ended.state, ended.reason, len(ended.trials)) == ("failed", "TooManyFailures", 2)
    client.resume_experiment(ended.name, max_failures=3)
    assert client.wait_for_experiment(ended.name).best.values == {"x": "5"}


def test_a_command_that_never_prints_the_metric_does_not_use_up_the_budget(client):
    ended = grid(client, ["echo", "why={x}"], 100)
    assert (ended.reason, len(ended.trials)) == ("TooManyFailures", 5)
    assert "no y=NUMBER, only why" in ended.message


def test_a_long_experiment_is_read_in_pages(client):
    ended = grid(client, ["echo", "y={x}"], 110, parallel=8)
    assert [trial.number for trial in ended.trials] == list(range(1, 111))
