"""`trimtab run` on a Python that has nothing installed."""

import json
import re
import subprocess
import sys
import textwrap
import time
import venv

import pytest

from tests.support.stack import TRIMTAB
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

LOOP = """
import hashlib, os, sys, time, trimtab

def tidy_up(rows):
    return sorted([str(row) for row in rows])

job, block = trimtab.init(), bytes(2**20)
while time.process_time() < {seconds}:
    with job.step(work=8), job.forward():
        hashlib.sha256(block).digest()
    with job.span("tidying"):
        tidy_up(range(100_000))
job.log(loss=0.25)
"""
ONE_STEP = "import trimtab\nwith trimtab.init().step(): pass\n"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write


def test_the_verdict_names_the_line_and_an_export_gives_the_same(stack, python, script, name):
    file = script(LOOP.format(seconds=3))
    done = stack.cli("run", "--name", name, "--", "sh", "-c", f"{python} {file}")
    assert re.search(r"^trimtab: tidy_up \(train\.py:5\).* takes \d+% of the", done.stderr, re.M)
    assert done.stderr.endswith(f"trimtab: For more: trimtab diagnose {name}\n")
    live = stack.json("diagnose", name)
    # On a busy machine the job really is short of cores, and that may cost it more.
    found = next(each for each in live["findings"] if each["cause"] != "host_contention")
    assert found["where"] == [
        {"function": "tidy_up", "file": str(file), "line": 5},
        {"function": "<module>", "file": str(file), "line": 12},
    ]
    assert 'It is within the span "tidying".' in found["evidence"]
    assert (live["metrics"], 0 < live["goodput"] < 0.5) == ({"loss": 0.25}, True)

    exported = stack.json("trace", "export", name, "-o", file.with_name("run.json"))
    from_file = stack.json("diagnose", "--file", exported["file"], exported["profile_file"])
    assert (from_file["findings"], from_file["time"]) == (live["findings"], live["time"])
    flames = json.loads(file.with_name("run.speedscope.json").read_text())
    (rank,) = flames["profiles"]
    heaviest = rank["samples"][rank["weights"].index(max(rank["weights"]))]
    assert flames["shared"]["frames"][heaviest[1]]["name"] == "tidy_up"


def test_a_slowdown_is_told_once_while_the_job_runs(stack, python, script, name):
    until_told = "not select.select([0], [], [], 0)[0]"
    source = "import select" + LOOP.replace("time.process_time() < {seconds}", until_told)
    command = (TRIMTAB, "run", "--name", name, "--", python, script(source))
    with stack.spawn(*command, stderr=subprocess.PIPE) as run:
        while "For more" not in run.stderr.readline():
            assert run.poll() is None
        assert run.communicate("")[1].count("For more") == 1


def test_the_jobs_own_python_is_as_it_would_be_without_us(stack, python, script, name, tmp_path):
    script("import builtins; builtins.customised = True", "sitecustomize.py")
    file = script("""
        import importlib.util, json, sys, sitecustomize
        visible = [n for n in ("grpclib", "numpy", "trimtab_cli") if importlib.util.find_spec(n)]
        print(json.dumps([customised, sitecustomize.__file__, sys.path, visible]))
    """)
    own = {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.check_output([python, file], env=stack.environment | own, text=True)
    assert stack.cli("run", "--name", name, "--", python, file, env=own).stdout == plain


@pytest.mark.parametrize(("flag", "status"), [("--torch", 0), ("--no-probe", 1)])
def test_the_probe_can_be_asked_for_and_refused(stack, python, name, flag, status):
    stack.cli("run", "--name", name, flag, "--", python, "-c", ONE_STEP, status=status)


def test_the_name_is_the_scripts_and_the_verdict_can_be_turned_off(stack, client, python, script):
    file = script(ONE_STEP, "fine tune.py")
    assert stack.cli("run", "--no-verdict", "--", python, "-u", file).stderr == ""
    assert client.job("fine tune").run.progress.steps == 1


def test_a_job_that_hides_its_steps_is_told_why(stack, python, script, name):
    assert (
        "`python -I` keeps the probe out"
        in stack.cli("run", "--name", name, "--", python, "-I", script("pass")).stderr
    )


def test_a_job_that_replaces_pythonpath_is_told_so(stack, client, python, script, name):
    file, started = script("print(flush=True); input()"), time.monotonic()
    command = (TRIMTAB, "run", "--name", name, "sh", "-c", f"PYTHONPATH=. {python} {file}")
    with stack.spawn(*command, stderr=subprocess.PIPE) as run:
        run.stdout.readline()
        # The launcher has looked at the Python once it reports a reading from after its start.
        seconds = time.monotonic() - started
        wait_for(
            lambda: any(each.seconds > seconds for each in client.job(name).run.usage),
            ignoring=NotFoundError,
        )
        assert "replaced PYTHONPATH" in run.communicate("\n")[1]


def test_under_mpirun_its_ranks_count_and_not_a_stray_variable(stack, client, python, name):
    mpirun = (require_tool("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "3")
    stack.cli("run", "--name", name, "--", *mpirun, python, "-c", ONE_STEP, env={"RANK": "0"})
    assert sorted(step.rank for step in client.steps(name)) == [0, 1, 2]


def test_an_elastic_resize_is_a_new_attempt(stack, client, python, script, name):
    file = script(ONE_STEP)
    rounds = [f"WORLD_SIZE={size} RANK={n} {python} {file}" for size in (2, 1) for n in range(size)]
    elastic = {"TORCHELASTIC_RUN_ID": name, "TORCHELASTIC_RESTART_COUNT": "0"}
    stack.cli("run", "--name", name, "sh", "-c", "; ".join(rounds), env=elastic)
    assert sorted((s.attempt, s.rank) for s in client.steps(name)) == [(1, 0), (1, 1), (2, 0)]
    assert stack.json("diagnose", name)["time"]["restarts"] > 0


def test_a_users_own_integration_is_one_function(stack, client, python, script, name):
    script("def update(): pass", "tiny_framework.py")
    file = script("""
        import sys, trimtab.integrations

        def install(job):
            framework = sys.modules["tiny_framework"]
            update = framework.update

            def timed():
                with job.step():
                    update()

            framework.update = timed

        trimtab.integrations.register("tiny_framework", install)
        import tiny_framework
        assert type(tiny_framework.__loader__).__name__ == "SourceFileLoader"
        for _ in range(5):
            tiny_framework.update()
    """)
    stack.cli("run", "--name", name, "--", python, file)
    assert [step.number for step in client.steps(name)] == [1, 2, 3, 4, 5]


def test_a_job_goes_on_when_its_launcher_stops_listening(stack, python, script, name):
    """The launcher is frozen, so the probe's messages fill the socket."""
    file = script("""
        import os, signal, trimtab
        job = trimtab.init()
        os.kill(os.getppid(), signal.SIGSTOP)
        for _ in range(300_000):
            with job.step():
                pass
        job.finish(timeout=0.1)
        os.kill(os.getppid(), signal.SIGCONT)
        print("finished")
    """)
    assert stack.cli("run", "--name", name, "--", python, file).stdout == "finished\n"


def test_sampling_survives_collections_while_the_stack_unwinds(stack, python, script, name):
    """Read plainly, these frames crash Python 3.11 within a few hundred samples."""
    file = script("""
        import gc, sys, trimtab, trimtab.probe.sampler as sampler
        sampler._QUICK_SECONDS, sampler._CORE_SHARE = 0.0002, 1000
        sys.setswitchinterval(2e-5)
        gc.set_threshold(20, 1, 10**6)

        def descend(depth):
            return descend(depth - 1) + [[]] if depth else []

        job = trimtab.init()
        for _ in range(300):
            with job.step():
                for _ in range(50):
                    descend(300)
        assert gc.isenabled()
    """)
    stack.cli("run", "--name", name, "--", python, file)


def test_a_search_takes_what_a_trial_logs(stack, script):
    file = script("""
        import sys, trimtab
        trimtab.init().log(score=float(sys.argv[1]))
        print("score=0")
    """)
    search = ("tune", "--param", "x=1,2", "--maximize", "score", "--repeats", "1")
    best = stack.json(*search, "--", sys.executable, file, "{x}")["best"]
    assert best["metrics"]["score"] == 2
