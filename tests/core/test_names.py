"""Names, quantities and run ids."""

import os
import re
import tempfile
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab_core import units
from trimtab_core.identity import find_run_id
from trimtab_core.names import escape, full_name


@given(st.text(max_size=300) | st.text("a/ .*>$é\n", max_size=6))
def test_a_name_is_kept_exactly_or_refused_and_escapes_to_one_token(text):
    try:
        name = full_name(text)
    except InvalidInputError:
        return
    assert name in (text, f"default/{text}")
    for part in name.split("/"):
        assert re.fullmatch(r"[A-Za-z0-9_%-]+", escape(part))
        assert unquote(escape(part)) == part


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5Gi", 3 * 2**29), ("2G", 2 * 10**9), ("512MiB", 2**29), ("1e9", 10**9), ("8 GB", 8e9)],
)
def test_sizes(text, size):
    assert units.parse_bytes(text, "memory") == size


@pytest.mark.parametrize("text", ["512", "512m", "-1Gi", "lots", "", "nan", "1,5Gi"])
def test_a_slip_in_a_size_is_refused(text):
    with pytest.raises(InvalidInputError, match="--memory"):
        units.parse_bytes(text, "--memory")


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1h30m", 5400), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert units.parse_seconds(text, "--for") == seconds


@given(st.text("0123456789.eE+-mkMGiBsh ", max_size=12))
def test_the_parsers_give_a_positive_number_or_our_own_error(text):
    for parse in (units.parse_bytes, units.parse_cores, units.parse_seconds):
        try:
            assert parse(text, "field") > 0
        except InvalidInputError:
            continue


def test_torchruns_id_is_shared_within_a_job_and_not_between_jobs():
    environment = {"TORCHELASTIC_RUN_ID": "7"}
    assert find_run_id("a/b", environment) == find_run_id("a/b", environment)
    assert find_run_id("a/b", environment) != find_run_id("a/c", environment)


@pytest.fixture
def slurm_step(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


def test_the_tasks_of_a_slurm_step_share_each_run_that_they_start(slurm_step):
    first, second = (
        [find_run_id("a/b", slurm_step | {"SLURM_PROCID": task}) for _ in range(3)] for task in "01"
    )
    assert first == second
    assert len({*first, find_run_id("a/c", slurm_step)}) == 4


def test_under_slurm_each_torchrun_is_one_run_however_often_it_restarts(slurm_step, monkeypatch):
    def worker(agent, rank, restarts):
        monkeypatch.setattr(os, "getppid", lambda: agent)
        torchrun = {"TORCHELASTIC_RUN_ID": "7", "TORCHELASTIC_RESTART_COUNT": str(restarts)}
        return find_run_id("a/b", slurm_step | torchrun, has_peers=True, part=str(rank))

    first, second = (
        {worker(agent, *each) for each in ((0, 0), (1, 0), (0, 1))} for agent in (1, 2)
    )
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_an_explicit_or_kubernetes_id_is_used_as_it_is_and_torchruns_default_is_not():
    assert find_run_id("a/b", {"TRIMTAB_RUN_ID": "x", "SLURM_JOB_ID": "7"}) == "x"
    assert find_run_id("a/b", {"MINDX_TASK_ID": "uid"}) == "uid"
    default = {"TORCHELASTIC_RUN_ID": "none"}
    assert find_run_id("a/b", default) != find_run_id("a/b", default)


def test_launchers_of_one_multi_node_torchrun_share_a_run():
    def run_id(flags):
        return find_run_id("a/b", {}, command=["torchrun", *flags.split(), "train.py"])

    assert run_id("--nnodes 2 --node-rank 0 --rdzv_id=x") == run_id("--rdzv-id x --nnodes=2")
    assert run_id("--nnodes 2 --rdzv-id x") != run_id("--nnodes 2 --rdzv-id y")
    assert run_id("--nnodes 1 --rdzv-id x") != run_id("--nnodes 1 --rdzv-id x")
