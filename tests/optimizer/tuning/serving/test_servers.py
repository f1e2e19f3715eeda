"""`trimtab tune --serve`, with real processes."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stack import TRIMTAB, Stack, has_ended
from tests.support.waiting import wait_for

# More load and a larger server each give more throughput, and more load is slower. While the file
# `hold` exists, the client waits.
CLIENT = """
import os, sys, time, urllib.request
url, load, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
size = int(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read())
print("loading")
while os.path.exists(folder + "/hold"):
    open(folder + "/held", "w").close()
    time.sleep(0.05)
print("qps=%d p99_ms=%d" % (size * load, 10 * load))
"""


class Served:
    def __init__(self, folder):
        self.folder = folder
        (folder / "client.py").write_text(CLIENT)

    def server(self, mode="well", size="{size}", *more):
        program = Path(__file__).with_name("server.py")
        return [
            sys.executable,
            "-S",
            *map(str, (program, self.folder, "{port}", mode, size, *more)),
        ]

    def client(self, load="{load}"):
        words = (self.folder / "client.py", "http://127.0.0.1:{port}/", load, self.folder)
        return [sys.executable, "-S", *map(str, words)]

    def tune(self, client, params, mode="well", **options):
        options = {"maximize": "qps", "confirmations": 0, "cold_start": True, **options}
        server = self.server(mode, "{size}" if "size" in params else 1)
        load = self.client("{load}" if "load" in params else 1)
        return client.tune(load, params, serve=server, **options)

    def starts(self):
        file = self.folder / "starts"
        lines = file.read_text().splitlines() if file.exists() else []
        return [[int(word) for word in line.split()] for line in lines]

    def left_running(self):
        return [pid for start in self.starts() for pid in start[:2] if not has_ended(pid)]

    def overlaps(self):
        return sum(start[3] for start in self.starts())

    def hold(self):
        (self.folder / "hold").touch()

    def wait_until_held(self):
        wait_for((self.folder / "held").exists)

    def release(self):
        (self.folder / "hold").unlink()


@pytest.fixture
def served(tmp_path):
    return Served(tmp_path)


def log_of(client, trial):
    return b"".join(client.trial_log(trial.name)).decode()


def test_the_result_has_the_front_the_gain_the_cost_and_the_command_to_deploy(stack, served):
    result = stack.json(
        *("tune", "--serve", shlex.join(served.server()), "--param=load=1..3", "--param=size=1,2"),
        *("--maximize=qps", "--limit=p99_ms<=20", "--baseline=size=1,load=1", "--cold"),
        *("--price=size ** 2 / 2", "--", *served.client()),
    )
    assert result["best"]["values"] == {"load": 2, "size": 2}
    assert result["best"]["metrics"] == {"qps": 4, "p99_ms": 20, "price": 2, "qps_per_price": 2}
    assert (result["gain"]["verdict"], result["gain"]["share"]) == ("gain", 3)
    front = [(p["throughput"], p["latency"], p["within_limits"]) for p in result["front"]["points"]]
    assert front == [(2, 10, True), (4, 20, True), (6, 30, False)]
    cheap = result["trials"][result["cost"]["best_value_trial"] - 1]
    assert (cheap["values"], result["cost"]["best_value_per_price"]) == ({"load": 2, "size": 1}, 4)
    assert result["deploy"].endswith(" 8000 well 2")
    assert "http://127.0.0.1:8000/ 2 " in result["load_command"]
    assert not served.left_running()
    assert not served.overlaps()
    shown = stack.cli("get", "experiment", result["name"]).stdout
    for text in ("Throughput against latency", "for a million requests", result["deploy"]):
        assert text in shown


@pytest.mark.parametrize(("restart", "starts"), [(False, 2), (True, 4)])
def test_a_server_is_started_again_only_when_it_changes(client, served, restart, starts):
    found = served.tune(client, {"load": "1,2", "size": "1,2"}, algorithm="grid", restart=restart)
    assert (len(served.starts()), served.overlaps(), served.left_running()) == (starts, 0, [])
    assert sum(trial.runs[0].server_reused for trial in found.trials) == 4 - starts
    for trial in found.trials:
        assert trial.metrics["qps"] == int(trial.values["load"]) * int(trial.values["size"])


def test_parallel_trials_have_a_port_each(client, served):
    served.hold()
    started = served.tune(client, {"size": "1,2"}, parallel=2, wait=False)
    wait_for(lambda: client.experiment(started.name).counts.running == 2)
    served.release()
    found = client.wait_for_experiment(started.name)
    assert len({start[2] for start in served.starts()}) == 2
    assert all(trial.metrics["qps"] == int(trial.values["size"]) for trial in found.trials)
    assert not served.left_running()


def test_a_server_that_fails_fails_its_trial_with_the_cause(client, served):
    modes = ["exits", "out-of-memory", "dies", "well"]
    found = served.tune(client, {"mode": modes}, "{mode}", algorithm="grid")
    assert [(trial.reason, trial.message) for trial in found.trials[:3]] == [
        ("ServiceCrashed", "the server exited with status 1: unknown flag --fast"),
        (
            "OOMKilled",
            "the server ran out of memory: "
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        ),
        ("ServiceCrashed", "the server exited with status 4: assertion failed in the engine"),
    ]
    assert "[server] unknown flag --fast" in log_of(client, found.trials[0])
    assert (found.best.values, served.overlaps()) == ({"mode": "well"}, 0)


def test_a_server_that_sheds_load_cannot_win_and_a_load_may_print_json(client, served):
    load = [TRIMTAB, "load", "http://127.0.0.1:{port}/", "--rate=12", "--duration=1s", "--json"]
    options = {"minimize": "qps", "algorithm": "grid", "confirmations": 0}
    modes = {"mode": ["sheds", "well"]}
    found = client.tune(list(map(str, load)), modes, serve=served.server("{mode}", 1), **options)
    assert [trial.broken_limits for trial in found.trials] == [["error_rate<=0.01"], []]
    assert found.best.values == {"mode": "well"}
    assert found.best.metrics["offered_qps"] == 12


def test_a_client_that_was_the_bottleneck_is_noted(client):
    found = client.tune(["echo", "qps={n} client_bound=1"], {"n": "1"}, maximize="qps")
    assert any("the load's client was the bottleneck" in note for note in found.notes)


def test_a_server_that_is_never_ready_is_given_up(client, served):
    modes = {"mode": ["hangs", "loads-for-ever"]}
    found = served.tune(client, modes, "{mode}", algorithm="grid", ready_timeout_seconds=1)
    assert {trial.reason for trial in found.trials} == {"ProgressDeadlineExceeded"}
    assert "nothing listens on its port" in found.trials[0].message


def test_a_server_with_a_protocol_of_its_own_is_ready_once_it_listens(client, served):
    script = "import socket; socket.create_connection(('127.0.0.1', {port})); print('qps={size}')"
    words = [sys.executable, "-S", "-c", script]
    assert client.tune(words, {"size": "3"}, maximize="qps", serve=served.server("tcp")).best


def test_the_servers_output_is_no_metric_and_its_secret_is_masked(client, served):
    server = served.server("well", "{size}", "--api-key", "hunter2hunter2")
    found = client.tune(["true"], {"size": "1"}, maximize="qps", serve=server)
    assert found.trials[0].reason == "MetricMissing"
    log = log_of(client, found.trials[0])
    assert "[server] qps=1000000 with --api-key" in log
    assert "__SECRET" not in log
    assert "hunter2" not in log + repr(found)


def test_the_usage_is_the_servers_during_the_load(client, served):
    found = served.tune(client, {"load": "1..3"}, "busy")
    used = [trial.runs[0].cpu_seconds for trial in found.trials]
    assert all(0.25 < seconds < 0.58 for seconds in used), used


def test_a_pause_ends_the_server_that_would_have_been_used_again(client, served):
    served.hold()
    name = served.tune(client, {"load": "1,2"}, wait=False).name
    served.wait_until_held()
    client.pause_experiment(name)
    served.release()
    wait_for(lambda: not served.left_running())
    client.resume_experiment(name)
    assert client.wait_for_experiment(name).counts.succeeded == 2
    assert (len(served.starts()), served.left_running()) == (2, [])


def test_a_run_out_of_time_and_a_server_over_its_memory_leave_nothing(client, served):
    served.hold()
    sizes = {"memory": ["1Gi", "2Mi"]}
    found = served.tune(client, sizes, memory="{memory}", algorithm="grid", trial_timeout_seconds=4)
    assert [trial.reason for trial in found.trials] == ["DeadlineExceeded", "OOMKilled"]
    assert not served.left_running()


def test_ctrl_c_ends_the_server(stack, served):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    served.hold()
    words = ["tune", "--json", "--serve", shlex.join(served.server()), "--param=size=1,2"]
    words += ["--maximize=qps", "--", *served.client(1)]
    with stack.spawn(TRIMTAB, *words, preexec_fn=as_in_a_terminal, stderr=subprocess.PIPE) as tune:
        assert "started experiment" in tune.stderr.readline()
        served.wait_until_held()
        tune.send_signal(signal.SIGINT)
        assert json.loads(tune.communicate()[0])["state"] == "stopped"
    assert not served.left_running()


def test_a_server_ends_with_the_optimizer_and_its_trial_runs_again(tmp_path, served):
    served.hold()
    with Stack(tmp_path / "home", TRIMTAB_LEASE_SECONDS="3") as own, own.client() as client:
        name = served.tune(client, {"size": "5"}, wait=False).name
        served.wait_until_held()
        with own.without("optimizer-service"):
            wait_for(lambda: not served.left_running())
            served.release()
        found = wait_for(lambda: client.wait_for_experiment(name), ignoring=Exception)
    assert (found.best.metrics["qps"], found.best.restarts, served.overlaps()) == (5, 1, 0)


def test_a_run_that_cannot_win_any_more_is_stopped(client):
    found = client.tune(
        ["sleep", "{seconds}"],
        {"seconds": ["0", "0.01", "0.02", "600"]},
        minimize="wall_seconds",
        algorithm="grid",
        confirmations=0,
    )
    assert [trial.reason for trial in found.trials] == ["Completed"] * 3 + ["EarlyStopped"]
