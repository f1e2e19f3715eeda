"""`trimtab tune` and the commands around it, as a user types them."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import uuid

import optuna
import pytest

from tests.optimizer.engine.scripts import Gate
from tests.support.stack import TRIMTAB
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

PROGRAM = "b, t = {batch}, {threads}; d = {'k': 1}; print(f'qps={b * t} p99_ms={b}')"
SEARCH = ["--param", "batch=16,32,64", "--param", "threads=1..2", "--maximize", "qps"]


@pytest.fixture(scope="module")
def result(stack):
    flags = ["--limit", "p99_ms<=50", "--parallel", "2", "--baseline", "batch=8,threads=1"]
    return stack.json("tune", *SEARCH, *flags, "--", sys.executable, "-c", PROGRAM)


def test_the_json_has_the_best_within_the_limit_in_natural_types(result):
    assert result["state"] == "succeeded"
    assert json.dumps(result["best"]["values"]) == '{"batch": 32, "threads": 2}'
    assert result["best"]["metrics"] == {"qps": 64, "p99_ms": 32}
    assert [trial["state"] for trial in result["trials"]] == ["succeeded"] * 7


def test_the_command_that_is_shown_reproduces_the_best(stack, result):
    shown = stack.cli("get", "experiment", result["name"]).stdout
    assert "Best: batch=32 threads=2 gives qps=64 p99_ms=32" in shown
    assert "700.0% better than the baseline" in shown
    line = shown.partition("Reproduce it with: ")[2]
    assert subprocess.check_output(line, shell=True, text=True) == "qps=64 p99_ms=32\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot be divided")
def test_the_winner_of_a_search_in_parallel_is_measured_with_all_the_cores(stack):
    every = len(os.sched_getaffinity(0))
    script = "c=$(env -u OMP_NUM_THREADS nproc); echo y=$(( {n} <= c ? {n} : 0 ))"
    words = ["tune", f"--param=n=1,{every},{4 * every}", "--maximize=y", "--parallel=2"]
    found = stack.json(*words, "--", "sh", "-c", script)
    assert (found["best"]["values"], found["best"]["metrics"]) == ({"n": every}, {"y": every})
    assert f"given {every // 2} of the machine's {every} cores" in " ".join(found["notes"])
    assert f"alone on {every} cores" in found["confirmation"]["message"]


def test_advice_says_how_sure_the_search_was(client):
    job = f"job-{uuid.uuid4().hex}"
    client.tune(["echo", "y=1", "{x}"], {"x": "1,2"}, maximize="y", job=job)
    best = wait_for(lambda: client.advise(job).best_configuration, ignoring=NotFoundError)
    assert "cannot be told apart from trial" in best.assessment


def test_get_and_logs_find_experiments_and_trials(stack, result):
    name, trial = result["name"], result["trials"][0]
    assert stack.json("get", "pe", name) == result
    assert name in stack.cli("get", "experiments").stdout
    assert stack.json("get", "trials", name) == result["trials"]
    assert stack.json("get", "trial", trial["name"]) == trial
    assert "qps=8 " in stack.cli("logs", trial["name"]).stdout
    assert stack.cli("logs", name, "--trial", 1).stdout == stack.cli("logs", trial["name"]).stdout
    assert "did you mean" in stack.cli("get", "pe", name + "x", status=2).stderr


def test_a_command_for_a_job_never_reaches_an_experiment_of_that_name(stack, result):
    assert "not a job" in stack.cli("stop", "job", result["name"], status=2).stderr


def test_results_export_as_csv_and_as_a_study(stack, result, tmp_path):
    rows = list(csv.DictReader(io.StringIO(stack.cli("export", result["name"]).stdout)))
    (best,) = [row for row in rows if row["best"] == "1"]
    assert (len(rows), best["param_batch"], best["metric_qps"]) == (7, "32", "64.0")
    assert (best["interval_low"], best["interval_high"]) == ("64.0", "64.0")
    stack.cli("export", result["name"], "-o", tmp_path / "study.db")
    study = optuna.load_study(study_name=result["name"], storage=f"sqlite:///{tmp_path}/study.db")
    assert (len(study.trials), study.best_params) == (7, {"batch": 32, "threads": 2})


def test_a_value_in_a_csv_is_never_a_formula(client):
    experiment = client.tune(["echo", "y=-1", "{x}"], {"x": ["=A1"]}, maximize="y")
    (row,) = csv.DictReader(io.StringIO(client.export_experiment(experiment.name).decode()))
    assert (row["param_x"], row["metric_y"]) == ("'=A1", "-1.0")


def test_a_second_search_says_which_it_started_from(stack):
    x = f"x{uuid.uuid4().hex}"
    words = ["tune", f"--param={x}=1..30", "--maximize=y", "--trials=4", "--confirm=0"]
    command = ["--", "echo", f"y={{{x}}}"]
    first = stack.json(*words, *command)
    assert f"Started from: {first['name']} (4 trials" in stack.cli(*words, *command).stdout
    assert stack.json(*words, "--cold", *command)["warm_start"] == first["warm_start"] == []


def test_nothing_within_the_limit_is_a_failure(stack):
    done = stack.cli(
        "tune", "--param=x=2,3", "--maximize=y", "--limit=y<1", "--", "echo", "y={x}", status=1
    )
    assert "nothing meets the limit y<1" in done.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--param x --maximize y -- true", "--param: 'x' must be like"),
        ("--param x=1 --param x=2 --maximize y -- true", "x is given twice"),
        ("--param size=1 --maximize y -- echo {size} {sizes}", "write {size}"),
        ("--param x=1 -- true", "give --maximize"),
        ("--param x=1 --maximize y -- no-such-program", "not on the PATH"),
        ("--param x=1 --maximize y --timeout soon -- true", "--timeout: 'soon'"),
        ("--param x=1 --maximize y --trials 99999999999 -- true", "trials: 99999999999"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(stack, words, cause):
    assert cause in stack.cli("tune", *words.split(), status=2).stderr


def test_ctrl_c_stops_the_search_and_shows_the_best_so_far(stack, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    words = ["tune", "--json", "--param=x=1..5", "--maximize=y", "--algorithm=grid", "--"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with stack.spawn(TRIMTAB, *words, *gate.command, preexec_fn=as_in_a_terminal) as tune:
        gate.pids(1)
        tune.send_signal(signal.SIGINT)
        result = json.loads(tune.communicate()[0])
    assert (tune.returncode, result["state"], result["best"]["values"]) == (1, "stopped", {"x": 1})
    assert not gate.left_running()
    gate.open()
    assert stack.json("resume", result["name"], "--wait")["best"]["values"] == {"x": 5}
    assert stack.json("delete", "experiment", result["name"])[0]["state"] == "deleted"
