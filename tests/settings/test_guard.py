"""A trial leaves the user's files as they were, and no process behind, however it ends."""

import json
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.settings.jobs import LOOP, SUPERVISOR, killed_halfway, script, snapshot, trial
from tests.support import ROOT
from tests.support.waiting import wait_for
from trimtab_cli.trial import guard
from trimtab_cli.trial.plan import Ending
from trimtab_core import proc
from trimtab_core.errors import WrongStateError

pytestmark = pytest.mark.slow

WRITES = """
import os, pathlib, shutil, sqlite3, subprocess, tempfile
assert pathlib.Path("out/last.ckpt").read_text() == "the user's"
assert not os.path.exists("out/new.ckpt"), "resumed from a trial"
with tempfile.NamedTemporaryFile("w", delete=False) as file:
    file.write("a trial's")
os.replace(file.name, "out/last.ckpt")
subprocess.run(["cp", "out/last.ckpt", "out/new.ckpt"], check=True)
assert pathlib.Path("out/new.ckpt").read_text() == "a trial's"
os.rename("out/step-1", "out/step-1.old")
shutil.rmtree("out/step-1.old")
with sqlite3.connect("out/runs.db") as runs:
    runs.execute("create table runs (loss)")
print("a line", file=open("out/log.txt", "a"), flush=True)
assert sorted(os.listdir("out")) == ["last.ckpt", "log.txt", "new.ckpt", "runs.db"]
"""
ELSEWHERE = """
import sys
for folder in sys.argv[1:]:
    open(folder + "/last.ckpt", "w").write("a trial's")
"""
# Each of these runs the rest of a command where the kernel allows less than it does here.
UNPRIVILEGED = ["unshare", "--map-user=1234", "--map-group=1234"]
NO_NAMESPACES = [
    *("unshare", "--map-root-user", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces; echo 0 > /proc/sys/user/max_mnt_namespaces; exec "$@"',  # noqa: E501
    "sh",
]


@pytest.fixture(scope="module")
def _overlay():
    try:
        has_overlay = "thrown away" in guard.check_guard()
    except WrongStateError:
        has_overlay = False
    if not has_overlay:
        pytest.skip("this machine allows no mount namespaces")


@pytest.fixture
def folders(_overlay, tmp_path, monkeypatch):
    """The working directory, a folder beside it, and one on another mount."""
    work, beside = tmp_path / "my work, 1:2", tmp_path / "beside"
    (work / "out/step-1").mkdir(parents=True)
    beside.mkdir()
    monkeypatch.chdir(work)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as mounted:
        for name in ("out/step-1/weights", "out/log.txt"):
            Path(name).write_text("the user's")
        for folder in (work / "out", beside, Path(mounted)):
            (folder / "last.ckpt").write_text("the user's")
        yield work, beside, Path(mounted)


def test_a_trial_reads_back_its_writes_and_the_next_one_sees_none(folders):
    command = [*script(WRITES, ELSEWHERE, LOOP), *map(str, folders[1:])]
    before = snapshot(*folders)
    for _ in range(2):
        result = trial(command)
        assert (result.ending, result.steps) == (Ending.STOPPED, 8), result.output
    assert snapshot(*folders) == before
    assert str(folders[0] / "out/new.ckpt") in result.held_back_files


@pytest.mark.parametrize("limit", [UNPRIVILEGED, NO_NAMESPACES], ids=["unprivileged", "landlock"])
def test_files_are_guarded_where_the_kernel_allows_less(folders, limit):
    absolute = folders if limit is UNPRIVILEGED else folders[:1]
    command = [*script(WRITES, ELSEWHERE, LOOP), *map(str, absolute)]
    before = snapshot(*folders)
    ran = subprocess.run([*limit, *SUPERVISOR, "--steps=8", "--", *command], capture_output=True)
    if b"Landlock is missing" not in ran.stdout:
        assert ran.returncode == 0, ran
    assert snapshot(*folders) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests then run as an ordinary user")
@pytest.mark.usefixtures("_overlay")
def test_an_ordinary_user_is_guarded_in_a_folder_that_a_group_shares(monkeypatch):
    as_user = ["setpriv", "--reuid=54321", "--regid=54321", "--groups=54322"]
    # This Python may lie in root's home, so the system's runs our packages.
    python = [
        "env",
        f"PYTHONPATH={ROOT / 'libs'}:{sysconfig.get_path('purelib')}",
        "/usr/bin/python3",
    ]
    supervisor = [*as_user, *python, *SUPERVISOR[1:]]
    if subprocess.run([*supervisor, "--help"], capture_output=True).returncode:
        pytest.skip("an ordinary user has no Python that can run these packages")
    # Only root may enter pytest's own folders.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        Path("out/step-1").mkdir(parents=True)
        for name in ("out/step-1/weights", "out/log.txt", "out/last.ckpt"):
            Path(name).write_text("the user's")
        command = [python[-1], script(WRITES, LOOP)[1]]
        for path in (Path(folder), *Path(folder).rglob("*")):
            os.chown(path, 54321, 54322)
            path.chmod(0o2775 if path.is_dir() else 0o664)
        before = snapshot(Path(folder))
        words = [*supervisor, "--steps=8", "--", *command]
        ran = subprocess.run(words, capture_output=True, text=True)
        assert ran.returncode == 0, ran
        assert snapshot(Path(folder)) == before


def test_without_namespaces_a_write_outside_the_working_directory_fails(folders):
    command = [*script(ELSEWHERE, LOOP), str(folders[1])]
    before = snapshot(*folders)
    ran = subprocess.run([*NO_NAMESPACES, *SUPERVISOR, "--", *command], capture_output=True)
    assert ran.returncode
    assert b"only inside its working directory" in ran.stderr or b"--unguarded" in ran.stderr
    assert snapshot(*folders) == before


@pytest.mark.parametrize("victim", ["supervisor", "job"])
def test_a_trial_that_is_killed_halfway_leaves_nothing(folders, victim):
    ready = 'print(os.environ["TRIMTAB_MEASURED"] + "\\nhalfway", os.getpid(), flush=True)'
    job = script(WRITES, ELSEWHERE, ready, LOOP)
    # As under torchrun, the rank is in a session of its own, beneath a launcher.
    command = ["sh", "-c", 'setsid "$@"; exit $?', "sh", *job, *map(str, folders[1:])]
    before = snapshot(*folders)
    plan = killed_halfway(command, victim)
    assert snapshot(*folders) == before
    scratch = Path(json.loads(plan)["folder"]).parent
    with guard.scratch_folder():
        wait_for(lambda: not scratch.exists())


def test_a_supervisor_ends_though_an_import_swallows_its_exit(folders):
    swallowing = """
    import contextlib, importlib, runpy, signal
    def import_module(name, package=None, real=importlib.import_module):
        if name == "scipy.special":
            with contextlib.suppress(SystemExit):
                signal.raise_signal(signal.SIGTERM)
        return real(name, package)
    importlib.import_module = import_module
    runpy.run_module("trimtab_cli.trial", run_name="__main__")
    """
    assert subprocess.run([*script(swallowing), "--", "sleep", "999"]).returncode == 128 + 15


def test_a_job_that_keeps_the_probe_out_is_ended_at_once_and_its_helper_is_not(folders):
    python, helper = script("import time; time.sleep(10**6)", name="helper.py")
    result = trial(["sh", "-c", 'PYTHONPATH=src "$@"; exit', "sh", python, helper])
    assert "the command replaced PYTHONPATH" in result.problem
    script("import time; time.sleep(1)", name=helper)
    start = f"import subprocess; subprocess.run({[python, '-I', helper]})"
    assert trial(script(start, LOOP)).throughput


def test_a_stopped_trial_runs_no_final_save_and_leaves_no_daemon(folders):
    start = """
    import atexit, signal, subprocess
    print(subprocess.Popen(["sleep", "1000"], start_new_session=True).pid, flush=True)
    atexit.register(print, "saved")
    signal.signal(signal.SIGTERM, lambda *_: print("saved", flush=True))
    """
    result = trial(script(start, LOOP.replace("10**6", "8"), 'print("saved", flush=True)'))
    assert result.ending is Ending.STOPPED
    assert not proc.is_resident(int(result.output))
