"""`trimtab up`, `down` and `status`."""

import json
import os
import signal
import socket
import stat
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.stack import TRIMTAB, Stack, has_ended
from tests.support.waiting import wait_for
from trimtab_cli.local.ports import PortChoice, Ports
from trimtab_cli.local.suite import plan_suite
from trimtab_core.access.credentials import prepare_home
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import SERVICES

PROCESSES = {
    *("mongodb", "nats"),
    *("switch-service", "brain-service", "optimizer-service", "metrics-collector"),
    "trimtab-console",
}


@pytest.fixture
def own(tmp_path):
    """A stack that is not up yet."""
    stack = Stack(tmp_path / "home")
    yield stack
    stack.down()


def pids(status):
    return [status["supervisor_pid"], *(each["pid"] for each in status["processes"].values())]


def test_status_shows_seven_healthy_processes_and_private_secrets(stack):
    status = stack.json("status")
    assert set(status["processes"]) >= PROCESSES
    assert all(each["healthy"] for each in status["processes"].values())
    assert len(set(pids(status))) == len(status["processes"]) + 1
    assert status["admin_token_file"] == str(stack.home / "secrets/admin-token")
    for path in (*(stack.home / "secrets").iterdir(), stack.home / "run", stack.home / "mongodb"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_status_asks_the_services_that_variables_name(stack):
    variables = {each.address_variable: stack.address(each.name) for each in SERVICES}
    processes = stack.json("status", env=variables)["processes"]
    assert [(each["pid"], each["healthy"]) for each in processes.values()] == [(None, True)] * 4


def test_a_second_up_says_so_and_changes_nothing(stack):
    before = pids(stack.json("status"))
    again = stack.cli("up", "--json")
    assert "already running" in again.stderr
    assert pids(json.loads(again.stdout)) == before


def test_a_dead_process_shows_as_unhealthy_and_is_restarted(stack):
    with stack.without("brain-service"):
        assert not stack.json("status", status=1)["processes"]["brain-service"]["healthy"]
    assert stack.process("brain-service")["restarts"] >= 1


@pytest.mark.server
def test_ctrl_c_leaves_nothing_running_even_in_a_very_long_home(tmp_path):
    own = Stack(tmp_path / ("a very long näme, " * 8) / ("x" * 200))
    with own.spawn(TRIMTAB, "up", "--free-ports", stderr=subprocess.PIPE) as up:
        wait_for(lambda: "Ctrl-C" in up.stderr.readline() or up.poll() is not None)
        status = own.json("status")
        own.cli("run", "--name", "kept", "--", "true")
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait() == 0
    assert all(map(has_ended, pids(status)))
    assert own.json("status", status=1)["processes"] == {}


def test_a_stale_state_file_harms_no_bystander(own):
    with own.spawn("sleep", "600") as bystander:
        (own.home / "run").mkdir(parents=True)
        state = {"pid": bystander.pid, "phase": "ready", "processes": {}}
        (own.home / "run/state.json").write_text(json.dumps(state))
        (own.home / "run/lock").touch()
        assert "Nothing was running" in own.cli("down").stdout
        assert bystander.poll() is None


@pytest.mark.server
def test_after_a_killed_supervisor_a_command_starts_afresh_and_around_a_taken_port(own):
    own.up()
    own.cli("run", "--name", "kept", "--", "true")
    before = own.json("status")
    os.kill(before["supervisor_pid"], signal.SIGKILL)
    wait_for(lambda: has_ended(before["supervisor_pid"]))
    with socket.socket() as squatter:
        with suppress(OSError):  # Taken already, which serves as well.
            squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            squatter.bind(("127.0.0.1", 8900))
            squatter.listen()
        refused = own.cli("up", "--detach", status=1).stderr
        assert "port 8900" in refused
        assert "--free-ports" in refused
        listed = own.cli("jobs", "--json")
    assert "starting the local services" in listed.stderr
    assert [job["name"] for job in json.loads(listed.stdout)] == ["default/kept"]
    assert all(map(has_ended, pids(before)))
    status = own.json("status")
    own.down()
    assert all(map(has_ended, pids(status)))


@pytest.mark.server
def test_a_bad_setting_stops_the_start_and_is_named(own):
    refused = own.cli("up", "-d", "--free-ports", env={"TRIMTAB_LOG_LEVEL": "loud"}, status=1)
    assert "TRIMTAB_LOG_LEVEL" in refused.stderr
    assert own.json("status", status=1)["processes"] == {}


def test_servers_that_are_named_are_left_out_of_the_suite(monkeypatch, tmp_path):
    urls = {"TRIMTAB_MONGO_URL": "mongodb://127.0.0.1:1", "TRIMTAB_NATS_URL": "nats://127.0.0.1:2"}
    for variable, url in urls.items():
        monkeypatch.setenv(variable, url)
    prepare_home(home := Home(tmp_path))
    with ExitStack() as cleanup, closing(Ports(PortChoice.FREE)) as ports:
        servers, services = plan_suite(home, ports, cleanup)
    assert servers == []
    assert all(urls.items() <= service.environment.items() for service in services)


def test_a_server_of_ones_own_is_used_when_a_file_names_it(stack, own, tmp_path):
    (tmp_path / "url").write_text(f"{stack.mongo_url}\n")
    settings = {"TRIMTAB_MONGO_URL_FILE": "url", "TRIMTAB_MONGO_DATABASE": "another"}
    own.cli("up", "--detach", "--free-ports", env=settings, cwd=tmp_path)
    mongodb = own.json("status")["processes"]["mongodb"]
    assert (mongodb["pid"], mongodb["healthy"]) == (None, True)
    assert not (own.home / "mongodb").exists()
