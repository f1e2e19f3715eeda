"""Flight Recorder dumps that PyTorch itself writes, of three ranks with gloo."""

from pathlib import Path

import pytest

from trimtab_analysis import diagnose_files


@pytest.fixture(scope="module")
def dumps(run_forked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    run_forked(Path(__file__).with_name("hung.py"), folder, ranks=3)
    return folder


@pytest.mark.parametrize("form", ["pkl", "json"])
def test_a_healthy_job_has_no_hang(dumps, form):
    diagnosis = diagnose_files([dumps / f"healthy-{form}"])
    assert (diagnosis.state, diagnosis.findings) == ("healthy", [])


@pytest.mark.parametrize("form", ["pkl", "json"])
@pytest.mark.parametrize("case", ["waiting", "timed_out"])
def test_the_absent_rank_is_named_while_the_others_wait_and_after_they_give_up(dumps, case, form):
    (finding,) = diagnose_files([dumps / f"{case}-{form}"]).findings
    assert (finding.cause, finding.ranks) == ("hang", [1])


def test_a_pickles_frames_give_the_culprits_last_call_and_where_the_others_wait(dumps):
    (finding,) = diagnose_files([dumps / "waiting-pkl"]).findings
    assert finding.where[0].function == "warm_up"
    assert any("in average_without_waiting" in each for each in finding.evidence)


def test_a_rank_without_a_dump_is_named_if_the_others_wait_for_it(dumps):
    files = [dumps / "waiting-pkl" / f"trace_{rank}.pkl" for rank in (0, 2)]
    assert "rank 1" in diagnose_files(files).findings[0].summary
