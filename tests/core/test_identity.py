"""Which processes share a run's id."""

import os
import tempfile

import pytest

from trimtab_core.identity import find_run_id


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
