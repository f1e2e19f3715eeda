"""A real job with two nodes hangs, and its launchers collect the evidence."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stack import TRIMTAB, Stack, free_port
from tests.support.waiting import wait_for
from tests.torch.forking import VARIABLES
from trimtab_analysis import diagnose_files

JOB = Path(__file__).with_name("stuck_worker.py")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("home"), TRIMTAB_HANG_AFTER_SECONDS="4") as running:
        yield running


def test_a_stuck_worker_is_named_and_each_node_saves_its_dumps(stack, client, name, tmp_path):
    shared = VARIABLES | {
        "TRIMTAB_RUN_ID": name.replace("/", "-"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "TMPDIR": str(tmp_path),
    }

    def node(rank):
        command = (TRIMTAB, "run", "--name", name, "--", sys.executable, JOB)
        return stack.spawn(*command, env=shared | {"RANK": str(rank)}, stderr=subprocess.PIPE)

    def with_dumps():
        findings = client.diagnose(name).findings[:1]
        return [each for each in findings if "Flight Recorder" in " ".join(each.evidence)]

    with node(0) as first, node(1) as second:
        for launcher in (first, second):
            assert any("Flight Recorder dumps are in" in line for line in launcher.stderr)
        (finding,) = wait_for(with_dumps)
    assert (finding.cause, finding.ranks, finding.where[0].function) == ("hang", [1], "__getitem__")
    assert "a loader worker of rank 1" in finding.summary
    assert diagnose_files(list(tmp_path.glob("trimtab-hang-*/gloo/*"))).findings[0].ranks == [1]
