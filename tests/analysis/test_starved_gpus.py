"""`gpu_idle` from NVML's readings of simulated runs."""

import pytest

from tests.analysis.sampled import LOOP, Doing, passes, profile
from trimtab import signals
from trimtab_analysis import judge


def on_gpu(busy, *extra, taken=0.0, **options):
    counts = {
        signals.USES_GPU: 1,
        signals.GPU_WATCHED: 1,
        signals.GPU_BUSY: busy,
        signals.GPU_TAKEN: taken,
    }
    return profile(lambda number: [*passes(), *extra], counts=counts, **options)


def causes(*profiles):
    return [(each.cause, each.ranks) for each in judge(profiles).weigh([])]


def test_a_host_that_launches_too_slowly_is_told_where_its_time_goes():
    (found,) = judge([on_gpu(0.25)]).weigh([])
    assert (found.cause, found.slowdown) == ("gpu_idle", pytest.approx(4, abs=0.1))
    assert "idle for 75%" in found.summary
    assert "47% in the backward pass" in found.evidence[1]
    assert found.where[0].function == "attend"
    assert "larger batches" in found.advice


def test_an_ordinary_share_of_idleness_is_no_finding():
    assert causes(on_gpu(0.8)) == []


def test_the_finding_that_names_the_function_comes_first():
    loading = Doing(0.3, "loading", f"{LOOP} torch.utils.data.__next__ decode:12")
    exact, idle = judge([on_gpu(0.1, loading)]).weigh([])
    assert (exact.cause, idle.cause) == ("data_loader", "gpu_idle")
    assert idle.where[0].function == "decode"


def test_only_the_rank_that_starves_is_named_while_its_peers_spin_in_nccl():
    assert causes(on_gpu(0.99), on_gpu(0.4, rank=1)) == [("gpu_idle", [1])]


def test_idleness_that_begins_in_mid_run_is_dated():
    (found,) = judge([on_gpu(lambda number: 0.95 if number < 200 else 0.3)]).current
    assert found.first_step == pytest.approx(200, abs=8)


@pytest.mark.parametrize(
    ("busy", "taken", "note"), [(0.0, 0.0, "next to nothing"), (0.2, 0.3, "Other processes")]
)
def test_a_gpu_that_is_only_held_or_is_shared_gets_a_note(busy, taken, note):
    verdict = judge([on_gpu(busy, taken=taken)])
    assert verdict.weigh([]) == []
    assert any(note in each for each in verdict.notes)
