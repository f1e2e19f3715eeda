"""`trimtab diff` on real runs, by the recipe in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pymongo
import pytest

from tests.support import ROOT
from tests.support.stack import TRIMTAB, Shell
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError, NotFoundError
from trimtab_core.states import Fact

SCRIPT = """
import time
import trimtab

def learn():
    time.sleep(0.02)

def upload():
    time.sleep(0.15)

job = trimtab.init()
for _ in range(STEPS):
    with job.step(work=8):
        learn()
    if UPLOADS:
        upload()
"""
SECRET = "hf_Zq8Lm3Vx7Rt2Yw9Kb4Nc6Hd1Jf5Gs0PaUe"


def write_script(folder, *, steps, uploads):
    (folder / "train.py").write_text(f"STEPS, UPLOADS = {steps}, {uploads}\n{SCRIPT}")


def git(folder, *words):
    identity = ("-c", "user.name=Ada", "-c", "user.email=ada@example.com")
    done = subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


def test_the_recipe_for_ci_fails_on_a_new_function_and_says_what_differs(
    stack, client, name, tmp_path
):
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/diff.md").read_text(), re.DOTALL)[1]
    on_main, on_a_change = re.sub(r"(?<= )train(?= )", name, recipe).split("\n\n")
    path = os.pathsep.join((str(Path(TRIMTAB).parent), os.environ["PATH"]))

    def follow(commands, **variables):
        environment = {**stack.environment, "PATH": path, **variables}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-ec", commands], check=False, **options)

    write_script(tmp_path, steps=150, uploads=False)
    for words in (["init"], ["add", "."], ["commit", "-m", "Train"]):
        git(tmp_path, *words)
    assert follow(on_main).returncode == 0
    with pytest.raises(NotFoundError, match="no earlier run"):
        client.diff(name)
    stack.cli("run", "--name", name, "--", "false", status=1)
    write_script(tmp_path, steps=20, uploads=True)
    gate = follow(on_a_change, OMP_NUM_THREADS="3", NCCL_API_TOKEN=SECRET)
    assert gate.returncode == 1, gate.stderr
    assert re.search(r"upload \(train.py:10\) +time.sleep", gate.stdout)
    assert "The gate fails" in gate.stdout

    diff = stack.json("diff", name)
    new, _, old = client.runs(name)
    assert (diff["old"]["run_id"], diff["new"]["run_id"]) == (old.id, new.id)
    assert diff["slowdown"] > 2
    assert diff["changes"][0]["function"] == "upload"
    differences = {each["name"]: (each["old"], each["new"]) for each in diff["differences"]}
    commit = git(tmp_path, "rev-parse", "HEAD")
    for run, state in ((old, ""), (new, " (dirty)")):
        recorded = client.run_summary(name, run.id).setup[Fact.COMMIT]
        # On a busy machine, git may not check the tree in time.
        assert recorded in (commit + state, f"{commit} (perhaps dirty)")
    assert differences["variable OMP_NUM_THREADS"][1] == "3"
    assert SECRET not in differences["variable NCCL_API_TOKEN"][1]
    setup = client.run_summary(name).setup
    assert setup[Fact.PYTHON] == sys.version.split()[0]
    assert setup["package pytest"] == pytest.__version__
    assert new.progress.step_seconds > 0.15
    assert "STEP TIME" in stack.cli("jobs", name).stdout

    back = client.diff(name, old=new.id[:13], new=old.id[:13], fail_on_slowdown=0.1)
    assert back.slowdown == pytest.approx(1 / diff["slowdown"])
    stack.cli("diff", name, "--save", tmp_path / "new.json")
    no_services = Shell(TRIMTAB_HOME=str(tmp_path / "home"))
    of_files = no_services.json("diff", "baseline.json", "new.json", cwd=tmp_path)
    assert of_files["changes"] == diff["changes"]
    assert not (tmp_path / "home").exists()


def test_runs_without_steps_neither_pass_a_gate_nor_become_a_baseline(stack, client, job, tmp_path):
    stack.cli("run", "--name", job, "--", "true", "again")
    assert "arguments: true -> true again" in stack.cli("diff", job).stdout
    gate = stack.cli("diff", job, "--fail-on-slowdown", "10%", status=1)
    assert "No steps were seen in the new run" in gate.stdout
    stack.cli("diff", job, "--save", tmp_path / "run.json", status=1)
    assert not list(tmp_path.iterdir())
    with pytest.raises(NotFoundError, match="no such run"):
        client.diff(job, old="no-such-run")
    with pytest.raises(InvalidInputError, match="fail_on_slowdown"):
        client.diff(job, fail_on_slowdown=-1)


def test_a_slowdown_against_earlier_runs_is_explained(stack, client, name, tmp_path):
    command = ("run", "--name", name, "--no-auto-trace", "--", sys.executable, "train.py")
    write_script(tmp_path, steps=120, uploads=False)
    stack.cli(*command, cwd=tmp_path)
    write_script(tmp_path, steps=10**6, uploads=True)
    with stack.spawn(TRIMTAB, *command, cwd=tmp_path) as launcher:
        try:
            wait_for(lambda: "Against that run, upload" in " ".join(client.diagnose(name).notes))
        finally:
            launcher.terminate()
            launcher.wait()


def test_a_job_answers_with_its_last_run_while_the_next_is_being_stored(stack, client, job):
    (last,) = client.runs(job)
    with pymongo.MongoClient(stack.mongo_url) as mongo:
        edit = mongo.trimtab.collector_jobs.update_one({"_id": job}, {"$set": {"run_id": "next"}})
    assert edit.modified_count == 1
    assert client.job(job).run.id == client.diagnose(job).run_id == last.id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train", "--runs", "abc"], "--runs: give two"),
        (["train", "--fail-on-slowdown", "0.1"], "--fail-on-slowdown: '0.1'"),
        (["absent.json", "train"], "cannot read absent.json"),
        (["train", "--save", "-"], "must be a file"),
        (["train", "train-v2"], "to compare with another job"),
    ],
)
def test_bad_input_is_refused_before_any_service_is_asked(tmp_path, arguments, complaint):
    shell = Shell(TRIMTAB_HOME=str(tmp_path / "home"))
    assert complaint in shell.cli("diff", *arguments, status=2, cwd=tmp_path).stderr
