"""Faults are planted in simulated jobs of many shapes, and exactly their ranks must be named."""

import json
import random

import pytest

from tests.analysis.dumps.simulated import Job
from trimtab_analysis.dumps.findings import finding_of
from trimtab_analysis.dumps.linking import progress_of
from trimtab_analysis.dumps.one_job import refuse_other_jobs, went_on
from trimtab_analysis.dumps.progress import RECEIVE, Group, Operation, Progress
from trimtab_analysis.dumps.reading import read_dump
from trimtab_analysis.dumps.waits import Fault, find_culprits

SEEDS = range(20)


def any_job(seed):
    chance = random.Random(seed)
    job = Job(chance.choice((2, 3)), chance.choice((2, 3)), chance.randint(1, 3), seed=seed)
    return job, chance.choice(job.ranks)


def judged(job, without=()):
    job.run()
    options = job.chance.choice([{}, {"only_active": True}, {"buffer": 30}])
    dumps = [
        read_dump(rank, json.dumps(job.dump(rank, **options)).encode())
        for rank in job.ranks
        if rank not in without
    ]
    refuse_other_jobs(dumps)
    ranks = progress_of(dumps)
    assert went_on(ranks) is None
    hang = find_culprits(ranks)
    assert hang is None or finding_of(hang).ranks == list(hang.culprits)
    return hang and (hang.blames[0].fault, hang.culprits)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_host_that_stops_is_named_even_if_a_victim_left_no_dump(seed):
    job, rank = any_job(seed)
    job.host_stops[rank] = job.somewhere(rank)
    assert judged(job) == (Fault.ABSENT, (rank,))
    victim = job.chance.choice([each for each in job.ranks if each != rank])
    assert set(judged(job, without=[victim])[1]) in ({rank}, {victim})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gpu_error_is_named_though_its_host_enqueued_as_much_as_any(seed):
    job, rank = any_job(seed)
    job.device_stops[rank] = job.somewhere(rank)
    job.unnoticed[rank] = job.chance.randint(4, 12)
    assert judged(job) == (Fault.STOPPED, (rank,))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rank_that_died_without_a_dump_is_named(seed):
    job, rank = any_job(seed)
    job.host_stops[rank] = job.somewhere(rank)
    assert judged(job, without=[rank]) == (Fault.UNHEARD, (rank,))


@pytest.mark.parametrize("change", [{"size": 65}, {"dtype": "Float"}, {"name": "broadcast"}])
@pytest.mark.parametrize("seed", SEEDS[:5])
def test_a_collective_that_differs_from_the_others_is_named(seed, change):
    job, rank = any_job(seed)
    job.change(rank, job.somewhere(rank, "all_reduce"), **change)
    assert judged(job) == (Fault.MISMATCH, (rank,))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_collective_that_everyone_reached_blames_no_rank(seed):
    job, rank = any_job(seed)
    job.device_stops[rank] = job.somewhere(rank)
    assert judged(job) == (Fault.INSIDE, ())


@pytest.mark.parametrize("seed", SEEDS)
def test_of_two_faults_no_victim_is_named(seed):
    job, _ = any_job(seed)
    first, second = job.chance.sample(job.ranks, 2)
    job.host_stops[first] = job.device_stops[second] = job.somewhere(first)
    job.unnoticed[second] = 6
    culprits = judged(job)[1]
    assert second in culprits
    assert set(culprits) <= {first, second}


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_a_job_that_finished_has_no_hang(seed):
    assert judged(any_job(seed)[0]) is None


def culprits(*ranks):
    hang = find_culprits(ranks)
    assert finding_of(hang).evidence
    return hang.blames[0].fault, hang.culprits


def test_counts_alone_are_enough_and_the_fewest_enqueued_is_not_the_rule():
    def rank(number, enqueued, completed):
        return Progress(number, {"0": Group(range(3), enqueued, completed)})

    assert culprits(rank(0, 51, 50), rank(1, 58, 44), rank(2, 58, 50)) == (Fault.STOPPED, (1,))
    assert culprits(rank(0, 51, 50), rank(1, 50, 50), rank(2, 58, 50)) == (Fault.ABSENT, (1,))
    assert culprits(rank(0, 51, 50), rank(1, 58, 50), rank(2, 58, 50)) == (Fault.INSIDE, ())


def test_a_rank_that_takes_two_groups_in_the_other_order_is_named():
    groups = {name: Group(range(3), 1, 0) for name in "ab"}
    calls = [Operation(name, 1, "all_reduce") for name in "ab"]
    ranks = [Progress(n, groups, calls[::-1] if n == 2 else calls) for n in range(3)]
    assert culprits(*ranks) == (Fault.DEADLOCK, (2,))


def test_a_receive_that_was_posted_early_does_not_excuse_a_rank_whose_peer_went_on():
    def stage(rank, peer, has_gone_on):
        pair = f"tensor {rank // 2}"
        groups = {
            "pipeline": Group(range(4), 0, 0),
            pair: Group([rank // 2 * 2, rank // 2 * 2 + 1], 4 + has_gone_on, 4),
        }
        calls = [Operation("pipeline", 0, RECEIVE, peer), Operation(pair, 5, "all_reduce")]
        return Progress(rank, groups, calls[: 1 + has_gone_on])

    ranks = stage(0, 2, False), stage(1, 3, False), stage(2, 0, True), stage(3, 1, False)
    assert culprits(*ranks) == (Fault.ABSENT, (3,))


def test_a_device_that_has_not_begun_what_its_peers_have_is_named():
    groups = {"0": Group(range(3), 7, 6)}
    ranks = [
        Progress(n, groups, [Operation("0", 7, "all_reduce", has_started=n != 1)]) for n in range(3)
    ]
    assert culprits(*ranks) == (Fault.NOT_STARTED, (1,))
