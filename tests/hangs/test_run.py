"""Unedited jobs hang under `trimtab run`."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import wait_for

STUCK = Path(__file__).with_name("stuck.py")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("home"), TRIMTAB_HANG_AFTER_SECONDS="2") as running:
        yield running


@contextmanager
def launched(stack, name, *arguments, flags=(), **variables):
    command = (TRIMTAB, "run", "--name", name, *flags, "--", sys.executable, STUCK, *arguments)
    with stack.spawn(*command, env=variables, stderr=subprocess.PIPE) as launcher:
        yield launcher


def line_with(text, launcher):
    return next(line for line in launcher.stderr if text in line)


def test_a_hang_is_told_with_its_line_and_withdrawn_when_it_ends(stack, name, tmp_path):
    with launched(stack, name, "poll_and_ask", tmp_path / "go") as launcher:
        assert "The job hangs" in line_with("in poll_for_a_file (stuck.py:", launcher)
        (finding,) = stack.json("diagnose", name)["findings"]
        assert (finding["cause"], finding["where"][0]["function"]) == ("hang", "poll_for_a_file")
        assert finding["hosts"]
        (tmp_path / "go").touch()
        assert line_with("withdrawn", launcher)
        launcher.communicate("\n")
    assert launcher.returncode == 0
    assert stack.json("diagnose", name)["findings"] == []


def test_a_hang_is_withdrawn_if_the_job_then_succeeds_at_once(stack, name, tmp_path):
    with launched(stack, name, "poll_for_a_file", tmp_path / "go") as launcher:
        assert line_with("The job hangs", launcher)
        (tmp_path / "go").touch()
        assert line_with("withdrawn", launcher)
        assert launcher.wait() == 0


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("crash_beside_a_thread", "Rank 0 has crashed with LookupError, and cannot exit."),
        ("lose_a_worker", "Rank 0 has lost a child process to SIGKILL."),
    ],
)
def test_a_hang_names_the_failure_that_came_before_it(stack, name, case, said):
    with launched(stack, name, case) as launcher:
        assert said in line_with("The job hangs", launcher)


def test_every_node_of_a_hung_job_is_killed_and_the_hang_stays_its_verdict(stack, client, name):
    def node(rank, case):
        shared = {"TRIMTAB_RUN_ID": name.replace("/", "-"), "WORLD_SIZE": "2"}
        return launched(stack, name, case, flags=["--on-hang", "kill"], RANK=str(rank), **shared)

    with node(0, "hold_the_gil") as first, node(1, "sleep") as second:
        for launcher in (first, second):
            assert line_with("--on-hang kill", launcher)
            assert launcher.wait() == 137
    wait_for(lambda: client.job(name).run.state == "failed")
    finding = client.diagnose(name).findings[0]
    assert (finding.cause, "--on-hang kill" in finding.evidence[-1]) == ("hang", True)
    assert "hung, and its run has ended" in stack.cli("diagnose", name).stdout
