"""The wait for a slow peer, on two real ranks with gloo."""

import json
from pathlib import Path

import pytest


def report(run_forked, folder, *flags):
    done = run_forked(Path(__file__).with_name("peers.py"), folder, *flags, ranks=2)
    assert "trimtab:" not in done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def watched(run_forked, tmp_path_factory):
    return report(run_forked, tmp_path_factory.mktemp("watched"), "--watched")


@pytest.mark.parametrize(
    ("case", "span", "steps"),
    [
        ("ddp", "ddp_all_reduce", 3),
        ("ddp_with_buffers", "ddp_broadcast", 3),
        ("fsdp", "reduce_scatter_single", 3),
        ("tensor_parallel", "wait_tensor", 3),
        ("point_to_point", "batch_isend_irecv", 0),
        ("asynchronous", "all_reduce", 0),
    ],
)
def test_the_wait_for_a_slow_peer_is_communication(watched, case, span, steps):
    assert watched[case]["waited"] > 0.8
    assert watched[case]["spans"][span] >= 3
    assert watched[case]["steps"] == steps


def test_lists_of_tensors_and_of_transfers_are_labelled_by_their_tensors(watched):
    assert watched["listed"]["elements"]["all_to_all"] == 6
    assert watched["point_to_point"]["elements"]["batch_isend_irecv"] == 2


def test_sharding_and_distributed_saves_are_seen(watched):
    assert (watched["ddp"]["sharded"], watched["fsdp"]["sharded"]) == (0, 1)
    assert watched["saves"]["saves"] == 2


def test_no_result_changes_even_when_ddps_group_is_replaced(watched, run_forked, tmp_path):
    assert watched["replaced_group"]["result"] == [1.5, 1.0]
    results = {case: {"result": seen["result"]} for case, seen in watched.items()}
    assert results == report(run_forked, tmp_path)
