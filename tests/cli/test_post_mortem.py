"""What `run`, `diagnose` and `jobs` say of real processes that die."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import venv

import pytest

from tests.support.stack import TRIMTAB
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

PRELUDE = """
import ctypes, logging, multiprocessing, os, signal, subprocess, sys, threading, time
def parse(*_): return [{}["label"] for _ in "a"]
def decode(): ctypes.string_at(0)
def lose_peer(): raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
"""


@pytest.fixture
def script(tmp_path):
    def write(body, name="train.py"):
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / name).write_text(f"{PRELUDE}def main():\n{indented}\nmain()\n")
        return tmp_path / name

    return write


def first_finding(client, name):
    return client.diagnose(name).findings[0]


@pytest.mark.parametrize(
    ("body", "cause", "said", "function"),
    [
        ("sys.excepthook = lambda *_: None\nparse()", "crash", "KeyError: 'label'", "parse"),
        ("try: parse()\nexcept KeyError: sys.exit(2)", "crash", "KeyError", "parse"),
        (
            "try: parse()\nexcept KeyError: logging.exception('x')\nraise SystemExit(1)",
            *("crash", "KeyError", "parse"),
        ),
        (
            "try: parse()\nexcept KeyError: logging.error('going on')\nos._exit(7)",
            *("crash", "exited with status 7", "main"),
        ),
        (
            "t = threading.Thread(target=parse); t.start(); t.join(); sys.exit(1)",
            *("crash", "KeyError", "parse"),
        ),
        ("multiprocessing.Pool(1).map(parse, [1])", "crash", "KeyError", "parse"),
        (
            "def rank():\n  try: parse()\n  except KeyError: sys.exit(1)\n"
            "p = multiprocessing.Process(target=rank); p.start(); p.join(); sys.exit(p.exitcode)",
            *("crash", "KeyError", "parse"),
        ),
        (
            "p = multiprocessing.Process(target=decode); p.start(); p.join(); raise EOFError",
            *("crash", "A worker of rank 0", "decode"),
        ),
        ("decode()", "crash", "SIGSEGV", "decode"),
        ("bytearray(1 << 60)", "out_of_memory", "ran out of host memory", "main"),
        ("signal.default_int_handler(2, None)", "interrupted", "SIGINT", "main"),
    ],
)
def test_the_verdict_says_what_ended_a_script(
    stack, client, name, script, body, cause, said, function
):
    done = stack.cli("run", "--name", name, sys.executable, script(body), status=None)
    finding = first_finding(client, name)
    assert (finding.cause, finding.ranks, finding.hosts) == (cause, [0], [socket.gethostname()])
    assert said in finding.summary
    assert finding.where[0].function == function
    assert done.stderr.splitlines()[-2] == f"trimtab: {finding.summary}"
    assert client.job(name).run.failure.cause == cause


# Before Linux 6.15, a parent may reap its child before the launcher has read the status.
WITHOUT_STATUSES = """
import runpy
from trimtab_cli.launch.post_mortem import processes
processes._read_status = lambda *_: None
runpy.run_module("trimtab_cli", run_name="__main__")
"""
AS_TORCHRUN = """
if "RANK" in os.environ:
    os.kill(os.getpid(), 9)
rank = subprocess.Popen(sys.orig_argv, env=os.environ | {"RANK": "1"})
logging.error(f"failed (exitcode: {rank.wait()}) local_rank: 1 (pid: {rank.pid}) of binary: python")
sys.exit(1)
"""
WITH_A_POOL = """
with multiprocessing.Pool(1) as pool:
    pool.apply(os.getpid), pool.apply_async(time.sleep, [600])
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("body", "rank", "fate"),
    [
        (AS_TORCHRUN, 1, "was killed by SIGKILL"),
        (WITH_A_POOL, 0, "exited with status 3 in main"),
        ("raise SystemExit(4)", 0, "exited with status 4"),
    ],
    ids=["torchrun", "pool", "command"],
)
def test_an_old_kernel_gives_the_same_verdict(stack, client, name, script, body, rank, fate):
    command = ("run", "--name", name, sys.executable, script(body))
    with stack.spawn(sys.executable, "-c", WITHOUT_STATUSES, *command) as run:
        run.wait()
    summary = first_finding(client, name).summary
    assert summary.startswith(f"Rank {rank} on {socket.gethostname()} {fate}")


def test_a_python_built_for_an_old_c_library_is_followed(stack, client, name, script, tmp_path):
    # This is what Conda's Python lacks. A `.pth` file is read before the probe is loaded.
    venv.create(tmp_path / "old", symlinks=True)
    [packages] = tmp_path.glob("old/lib/*/site-packages")
    (packages / "old.pth").write_text(
        "import os; [vars(os).pop(each, None) for each in ('memfd_create', 'pidfd_open')]"
    )
    stack.cli("run", "--name", name, tmp_path / "old/bin/python", script("decode()"), status=139)
    finding = first_finding(client, name)
    assert (finding.ranks, finding.where[0].function) == ([0], "decode")


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("os.kill(os.getpid(), 9)", 137)])
def test_a_secret_that_the_job_loaded_is_masked_with_no_exception(
    stack, client, name, script, ending, status
):
    body = f"os.environ['STORE_API_KEY'] = key = 'late7Qx91Lm'\nlogging.error(key)\n{ending}"
    stack.cli("run", "--name", name, sys.executable, script(body), status=status)
    assert {each.text for each in client.error_output(name)} == {"ERROR:root:***\n"}


def test_a_run_that_succeeds_has_not_failed_whatever_it_printed(stack, client, name, script):
    body = "try: parse()\nexcept KeyError: logging.exception('CUDA out of memory')"
    stack.cli("run", "--name", name, sys.executable, script(body))
    assert (client.diagnose(name).findings, client.job(name).run.failure) == ([], None)
    assert "KeyError" in stack.cli("logs", name).stdout


def test_a_failure_that_the_shell_went_on_from_is_not_blamed(stack, client, name, script):
    check, train = script("parse()", "check.py"), script("decode()")
    line = f"{sys.executable} {check}; {sys.executable} {train} || exit 1"
    stack.cli("run", "--name", name, "sh", "-c", line, status=1)
    assert "SIGSEGV" in first_finding(client, name).summary


def test_the_killed_rank_is_blamed_though_its_peers_ended_first(stack, client, name, script):
    train = script("""
        if "RANK" not in os.environ:
            start = lambda n: subprocess.run(sys.orig_argv, env=os.environ | {"RANK": str(n)})
            start(0), start(1)
            sys.exit(1)
        lose_peer() if os.environ["RANK"] == "0" else decode()
    """)
    stack.cli("run", "--name", name, sys.executable, train, status=1)
    finding = first_finding(client, name)
    assert (finding.ranks, finding.where[0].function) == ([1], "decode")
    assert "Rank 0 failed only because a collective broke." in finding.evidence
    assert "SIGSEGV on rank 1" in stack.cli("jobs", name).stdout
    assert "Segmentation fault" in stack.cli("logs", name, "--rank", "1").stdout
    assert [each["rank"] for each in stack.json("logs", name)] == [None, 0, 1]
    assert "trimtab logs" in finding.advice
    assert "leave out --rank" in stack.cli("logs", name, "--rank", "2").stderr


def test_the_culprits_launcher_may_leave_after_the_victims(stack, client, name, script):
    train = script(
        'print(flush=True); input()\nparse() if os.environ["RANK"] == "1" else lose_peer()'
    )

    def node(rank):
        variables = {"RANK": str(rank), "TRIMTAB_RUN_ID": name}
        command = (TRIMTAB, "run", "--name", name, sys.executable, train)
        return stack.spawn(*command, env=variables, stderr=subprocess.PIPE)

    with node(0) as victim, node(1) as culprit:
        victim.stdout.readline(), culprit.stdout.readline()
        wait_for(lambda: len(client.members(name)) == 2, ignoring=NotFoundError)
        assert "the cause was not seen" in victim.communicate("\n")[1]
        assert first_finding(client, name).ranks == []
        assert "Rank 1" in culprit.communicate("\n")[1]
    assert first_finding(client, name).ranks == [1]


@pytest.mark.parametrize(
    ("variables", "cause"), [({}, "crash"), ({"SLURM_JOB_ID": "7"}, "preempted")]
)
def test_sigterm_is_a_preemption_only_with_evidence(
    stack, client, name, script, tmp_path, variables, cause
):
    command = (TRIMTAB, "run", "--name", name, sys.executable, script("print(flush=True); input()"))
    with stack.spawn(*command, env=variables | {"TMPDIR": str(tmp_path)}) as run:
        run.stdout.readline()
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait() == 143
    finding = first_finding(client, name)
    assert (finding.cause, "SIGTERM" in finding.summary) == (cause, True)


def test_over_the_limit_the_largest_rank_is_named_with_the_peak(stack, client, name, script):
    train = script('held = b"x" * (int(os.environ["RANK"]) * 150 << 20); time.sleep(600)')
    line = f"RANK=0 {sys.executable} {train} & RANK=1 {sys.executable} {train}"
    stack.cli("run", "--name", name, "--memory", "100Mi", "sh", "-c", line, status=137)
    finding, memory = first_finding(client, name), client.job(name).run.failure.memory
    assert (finding.cause, finding.ranks) == ("out_of_memory", [1])
    assert memory.peak_bytes > memory.limit_bytes == 100 * 2**20
    assert "at a peak of" in finding.summary


def test_secrets_are_masked_and_go_with_the_job(stack, client, name, script):
    train = script("""
        os.environ["STORE_API_KEY"] = "late" + "7Qx91Lm"
        raise ValueError(f"{os.environ['STORE_API_KEY']} or {os.environ['HUB_TOKEN']} is wrong")
    """)
    line = f"HUB_TOKEN=$(echo ZWFybHk0MnpRcDc= | base64 -d) {sys.executable} {train}"
    done = stack.cli("run", "--name", name, "sh", "-c", line, status=1)
    assert "late7Qx91Lm or early42zQp7 is wrong" in done.stderr
    kept = [first_finding(client, name).summary, *(o.text for o in client.error_output(name))]
    assert ["*** or *** is wrong" in text for text in kept] == [True] * 3
    client.delete_job(name)
    stack.cli("logs", name, status=2)


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("parse()", 1, "KeyError"),
        ("try: sys.exit(3)\nfinally: print()", 3, "exited with status 3"),
        ("try: sys.exit(3)\nexcept SystemExit: raise SystemExit(0)", 0, ""),
        ("raise SystemExit(4)", 4, "exited with status 4"),
    ],
)
def test_a_job_with_only_the_sdk_says_how_it_ended(
    stack, client, name, script, ending, status, said
):
    train = script(f"import trimtab; trimtab.init({name!r})\n{ending}")
    with stack.spawn(sys.executable, train) as process:
        assert process.wait() == status
    wait_for(lambda: client.job(name).state != "running")
    assert client.job(name).run.exit_code == status
    findings = client.diagnose(name).findings
    assert [said in each.summary for each in findings] == [True] * bool(status)
    assert not any("trimtab logs" in each.advice for each in findings)
