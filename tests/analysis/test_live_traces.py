"""Findings from what the SDK reports: a few steps, with and without a healthy trace to go by."""

from dataclasses import replace

import pytest

from tests.analysis.data_parallel import FIRST_STEP, Job
from trimtab_analysis import analyse, trace_from_batches

SHAPES = [Job(ranks=2), Job(ranks=4, buckets=3), Job(ranks=16)]


def look_at(job, healthy=None):
    trace = trace_from_batches(job.batches())
    if healthy is None:
        return analyse(trace)
    usual = look_at(replace(healthy, seed=job.seed + 1000)).splits
    return analyse(trace, usual=usual, expected_slowdown=job.step_time() / healthy.step_time())


def verdict(analysis):
    return [(finding.cause, finding.ranks) for finding in analysis.findings]


def faults(ranks):
    everyone = list(range(ranks))
    return {
        "slow rank": ({"slow": {1: 1.18}}, "slow_rank", [1]),
        "very slow rank": ({"slow": {1: 3}}, "slow_rank", [1]),
        "neighbour": ({"contended": {1: 1.2}}, "host_contention", [1]),
        "crowd": ({"contended": dict.fromkeys(everyone, 1.7)}, "host_contention", everyone),
        "one loader": ({"slow_loaders": {1: 24}}, "data_loader", [1]),
        "all loaders": ({"loader": 24}, "data_loader", everyone),
        "checkpoints": ({"checkpoints": {2: 120, 5: 120, 8: 120}}, "checkpoint", [0]),
        "network": ({"transfer": 150}, "communication", []),
        "batches": ({"uneven": 0.4 if ranks == 2 else 0.2}, "workload_imbalance", []),
    }


@pytest.mark.slow
@pytest.mark.parametrize("knows_usual", [True, False])
@pytest.mark.parametrize("fault", faults(2))
def test_a_fault_gives_one_finding_with_its_ranks_and_cost(fault, knows_usual):
    wrong = []
    for shape in SHAPES:
        change, cause, ranks = faults(shape.ranks)[fault]
        for seed in range(5):
            healthy = replace(shape, seed=seed)
            job = replace(healthy, **change)
            found = look_at(job, healthy if knows_usual else None)
            cost = pytest.approx(
                job.step_time() / healthy.step_time(), rel=0.25 if job.uneven else 0.12
            )
            if job.step_time() < 1.15 * healthy.step_time() and not found.findings:
                continue
            if verdict(found) != [(cause, ranks)] or found.findings[0].slowdown != cost:
                wrong.append((shape.ranks, seed, verdict(found)))
    assert len(wrong) <= 1, wrong


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0.01, 0.04, 0.08])
def test_a_healthy_job_has_no_findings(jitter):
    habits = [{}, {"checkpoints": {4: 900}}, {"evaluations": {3: 400, 7: 400}}]
    habits += [{"loader": 11, "transfer": 30}, {"marked": ("step",)}]
    alarms = [
        (job, found)
        for shape in [*SHAPES, Job(ranks=1)]
        for habit in habits
        for seed in range(4)
        if (found := verdict(look_at(job := replace(shape, seed=seed, jitter=jitter, **habit))))
    ]
    assert len(alarms) <= 1, alarms


@pytest.mark.parametrize("buckets", [0, 3])
@pytest.mark.parametrize(
    "marked",
    [
        ("step", "all_reduce", "ddp_all_reduce"),
        ("step", "forward"),
        ("step", "forward", "backward"),
        ("all_reduce", "ddp_all_reduce"),
    ],
)
def test_a_slow_rank_is_found_from_a_few_kinds_of_span(marked, buckets):
    job = Job(slow={2: 2}, marked=marked, buckets=buckets)
    assert verdict(look_at(job)) == [("slow_rank", [2])]


def test_steps_alone_blame_nobody():
    healthy = Job(marked=("step",))
    assert verdict(look_at(replace(healthy, slow={2: 2}), healthy)) == [("unexplained", [])]


def test_compute_that_grew_everywhere_is_unexplained_and_not_a_chance_checkpoint():
    job = Job(slow=dict.fromkeys(range(4), 1.4), checkpoints={4: 60})
    found = look_at(job, Job())
    assert verdict(found) == [("unexplained", [])]
    assert found.findings[0].slowdown > 1.3


def test_a_network_a_little_slower_than_usual_is_named():
    assert verdict(look_at(Job(transfer=26), Job())) == [("communication", [])]


def test_what_was_always_large_is_not_blamed_for_a_new_slowdown():
    healthy = Job(transfer=90, loader=40, slow={0: 1.1})
    job = replace(healthy, slow={0: 1.1, 3: 1.6})
    assert verdict(look_at(job, healthy)) == [("slow_rank", [3])]
    without_usual = analyse(trace_from_batches(job.batches()), expected_slowdown=1.2)
    assert verdict(without_usual) == [("slow_rank", [3])]


def test_two_faults_give_two_findings_though_one_hides_the_other():
    found = look_at(Job(ranks=8, slow={1: 1.8, 5: 1.8}, slow_loaders={2: 50}))
    assert verdict(found) == [("slow_rank", [1, 5]), ("data_loader", [2])]


def test_one_slow_rank_in_a_thousand():
    assert verdict(look_at(Job(ranks=1024, slow={777: 1.3}))) == [("slow_rank", [777])]


@pytest.mark.parametrize("buckets", [0, 3])
def test_splits_add_up_and_tell_victims_from_the_culprit(buckets):
    found = look_at(Job(slow={1: 2}, jitter=0, buckets=buckets, transfer=9))
    for split in found.splits:
        parts = [value for name, value in vars(split).items() if name != "rank" and value != b""]
        assert sum(parts) == pytest.approx(found.step_seconds, rel=0.01)
        assert split.data_loader == pytest.approx(0.003, rel=0.01)
    culprit, victim = found.splits[1], found.splits[0]
    assert (culprit.compute, victim.compute) == pytest.approx((0.2, 0.1), rel=0.01)
    assert culprit.communication == pytest.approx(0.003 if buckets else 0.009, rel=0.01)
    assert culprit.waiting < 0.001 < 0.09 < victim.waiting


def test_only_traced_steps_in_the_range_are_used():
    batches = Job().batches()
    chosen = trace_from_batches(batches, first_step=FIRST_STEP + 2, last_step=FIRST_STEP + 4)
    assert chosen.steps.tolist() == [102, 103, 104]
    for nothing in ([], Job(marked=()).batches()):
        found = analyse(trace_from_batches(nothing), expected_slowdown=2)
        assert (found.steps, found.findings) == (0, [])
