"""Jobs that run out of a GPU's memory, leak it, or hang in NCCL."""

import pytest

from tests.support.waiting import wait_for
from trimtab_analysis import diagnose_files


def test_running_out_of_memory_is_named_with_its_line(client, name, watched, gpus):
    with watched("out_of_memory") as process:
        assert process.wait() != 0
    finding = client.diagnose(name).findings[0]
    assert finding.cause == "out_of_memory"
    assert finding.where[0].function == "allocate_too_much"
    assert ("GPU" in finding.summary) == (gpus > 0)


def test_growth_is_reported_while_the_job_runs(client, name, watched, gpus):
    def growth():
        return [each for each in client.diagnose(name).findings if each.cause == "memory_growth"]

    with watched("leaking") as process:
        assert process.stdout.readline() == "ready\n"
        finding, *_ = wait_for(growth, seconds=100, pause=2)
    assert ("GPU memory" in finding.summary) == (gpus > 0)


@pytest.mark.usefixtures("two_devices")
def test_a_hang_names_the_rank_that_stopped_and_leaves_dumps_that_agree(
    client, name, watched, tmp_path
):
    with watched("hanging", "--on-hang", "kill", ranks=2) as process:
        assert process.wait() != 0
    (finding,) = [each for each in client.diagnose(name).findings if each.cause == "hang"]
    assert (finding.ranks, finding.where[0].function) == ([1], "wait_for_a_file")
    (from_dumps,) = diagnose_files(list(tmp_path.glob("trimtab-hang-*"))).findings
    assert from_dumps.ranks == [1]
