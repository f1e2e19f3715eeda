"""The course of a speedup, on a simulated machine whose speed drifts twofold."""

import statistics
from dataclasses import replace

import pytest

from tests.optimizer.speedup.simulation import JOB, MIB, Job, search
from trimtab_experiments.states import Reason, Stage, State
from trimtab_protos.trimtab.optimizer.v1 import Lesson

HEALTHY = Job(by_threads={"1": 1.0})
SLOW_STORE = Job(loading=0.12)
# Each job with the best cure by hand.
CURABLE = {
    "slow store": (SLOW_STORE, {"num_workers": "8"}),
    "mildly slow loader": (Job(loading=0.008), {"num_workers": "2"}),
    "collections": (Job(collecting=0.01), {"gc_freeze": "true"}),
    "too many threads, with no finding": (Job(by_threads={"1": 0.7}), {"threads": "1"}),
    "two faults, and a slow start": (
        Job(loading=0.06, debugging=2, start_up=10),
        {"num_workers": "4", "debug_modes": "off"},
    ),
}


def tried(searched):
    return [dict(order.values) for order in searched.orders if not order.stage]


def reasons(searched):
    return {each.changes: each.reason for each in searched.result.rejections}


@pytest.mark.slow
@pytest.mark.parametrize("name", CURABLE)
def test_it_recovers_most_of_the_gain_by_hand_within_five_minutes(name):
    job, cure = CURABLE[name]
    searches = [search(job, seed) for seed in range(20)]
    shares = [(job.speedup(each.changes) - 1) / (job.speedup(cure) - 1) for each in searches]
    assert statistics.mean(shares) > 0.85
    assert max(each.seconds for each in searches) < 300
    claims = [each for each in searches if each.changes]
    covered = [c.result.interval[0] < job.speedup(c.changes) < c.result.interval[1] for c in claims]
    assert statistics.mean(covered) >= 0.8
    assert statistics.mean(each.changes.keys() == cure.keys() for each in claims) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("unrest", [1, 2])
def test_nothing_is_claimed_for_a_healthy_job(unrest):
    searches = [search(HEALTHY, seed, unrest) for seed in range(60)]
    # Luck did make some changes look good, so the proof is what holds here.
    assert any(order.stage for each in searches for order in each.orders)
    # An interval is sometimes wrong, so a claim can be rare but not impossible.
    unclaimed = [each.result for each in searches if not each.changes]
    assert len(unclaimed) >= 59
    assert all((each.speedup, each.interval) == (1, [1, 1]) for each in unclaimed)
    assert all(each.conclusion.ending.state == State.SUCCEEDED for each in searches)
    assert statistics.median(each.seconds for each in searches) < 150


def test_a_clear_gain_is_proved_on_three_fresh_pairs_that_take_turns_to_go_first():
    searched = search(Job(debugging=3), unrest=0.2)
    finals = [order for order in searched.orders if order.stage == Stage.FINAL]
    assert [bool(order.values) for order in finals] == [False, True, True, False, False, True]
    assert len({order.measure_steps for order in finals}) == 1
    assert searched.orders[-6:] == finals
    assert tried(searched)[:2] == [{}, {"debug_modes": "off"}]
    assert (searched.changes, searched.result.pairs) == ({"debug_modes": "off"}, 3)
    assert searched.result.speedup == pytest.approx(3, rel=0.05)


def test_a_hopeless_trial_is_told_when_to_give_up_and_is_not_repeated():
    searched = search(Job(by_threads={"1": 5}), unrest=0)
    (order,) = [each for each in searched.orders if "threads" in each.values]
    assert 1 / 0.1 < order.give_up_below < 1 / 0.02


def test_a_change_that_a_later_one_makes_needless_is_dropped():
    class Slow(Job):
        def step_seconds(self, changes):
            return 0.02 if "threads" in changes else 0.03 if "gc_freeze" in changes else 0.06

    searched = search(Slow(collecting=0.01), unrest=0)
    assert {"gc_freeze": "true", "threads": "1"} in tried(searched)
    assert searched.changes == {"threads": "1"}
    assert reasons(searched)["gc_freeze=true"] == "the rest do as well without it"


@pytest.mark.parametrize(("factor", "is_taken"), [(0.94, False), (0.8, True)])
def test_an_extra_that_no_finding_calls_for_must_gain_clearly(factor, is_taken):
    searched = search(Job(debugging=3, by_threads={"1": factor}), unrest=0)
    assert ("debug_modes" in searched.changes, "threads" in searched.changes) == (True, is_taken)


def test_changes_that_there_was_no_time_to_leave_out_are_named():
    job = Job(collecting=0.02, debugging=3)
    result = search(job, unrest=0, timeout_seconds=60).result
    assert len(result.changes) == 2
    assert result.notes[-1].endswith("does as well without debug_modes.")


@pytest.mark.parametrize(("loading", "expected"), [(0.06, [2, 4]), (0.1, [2, 8]), (0.5, [2, 8])])
def test_workers_that_have_helped_are_raised_at_once_to_what_the_wait_calls_for(loading, expected):
    searched = search(Job(loading=loading), unrest=0)
    counts = [int(each["num_workers"]) for each in tried(searched) if "num_workers" in each]
    assert list(dict.fromkeys(counts))[:2] == expected


def test_workers_are_raised_further_though_their_runs_are_too_short_for_a_diagnosis():
    class Brief(Job):
        def seen(self, changes):
            seen = super().seen(changes)
            return replace(seen, findings=[]) if changes else seen

    assert search(Brief(loading=0.16), unrest=0).changes == {"num_workers": "8"}


def test_workers_that_help_only_with_fewer_threads_are_found():
    class Crowded(Job):
        def step_seconds(self, changes):
            return 0.03 if {"num_workers", "threads"} <= changes.keys() else 0.06

    assert search(Crowded(loading=0.02), unrest=0).changes == {"num_workers": "2", "threads": "1"}


@pytest.mark.parametrize("timeout", [1, 12, 30, 60, 100, 200])
def test_the_timeout_is_kept(timeout):
    for seed in range(3):
        assert search(SLOW_STORE, seed, timeout_seconds=timeout).seconds <= timeout


def test_time_is_held_back_for_the_proof():
    searched = search(replace(SLOW_STORE, debugging=2), unrest=0.2, timeout_seconds=70)
    assert searched.result.speedup > 1.5
    assert "there was no time to try it" in reasons(searched).values()


def test_a_run_that_is_cut_off_for_lack_of_time_is_not_called_a_hang():
    job = Job(debugging=3, mishap=lambda changes: "num_workers" in changes and "hang")
    searched = search(job, unrest=0, timeout_seconds=60)
    assert any("num_workers" in order.values for order in searched.orders)
    assert reasons(searched)["num_workers=2"] == "there was no time to try it"


def test_too_little_time_is_not_called_nothing_helps():
    ending = search(SLOW_STORE, timeout_seconds=20).conclusion.ending
    assert (ending.state, ending.reason) == (State.SUCCEEDED, Reason.TIME_LIMIT)
    assert "--timeout" in ending.message


@pytest.mark.parametrize("start_up", [15, 20, 25])
def test_a_job_that_starts_as_slowly_as_a_trainer_is_cured_within_five_minutes(start_up):
    searched = search(replace(SLOW_STORE, start_up=start_up), unrest=0.2)
    assert (searched.changes, searched.seconds < 290) == ({"num_workers": "8"}, True)


def test_with_no_timeout_a_job_that_starts_slowly_gets_the_time_for_a_proof():
    assert "num_workers" in search(replace(SLOW_STORE, start_up=120), unrest=0.2).changes


@pytest.mark.parametrize("mishap", ["crash", "hang"])
def test_a_trial_that_fails_rules_its_setting_out(mishap):
    job = replace(SLOW_STORE, collecting=0.1, mishap=lambda c: "num_workers" in c and mishap)
    searched = search(job, unrest=0.2)
    assert sum("num_workers" in order.values for order in searched.orders) == 1
    assert searched.changes == {"gc_freeze": "true"}
    assert reasons(searched)["num_workers=2"] in ("it crashed", "it hung")


def test_when_several_changes_fail_together_the_innocent_get_their_trial():
    class Quiet(Job):
        def step_seconds(self, changes):
            return 0.01 if "gc_threshold" in changes else 0.02

    job = Quiet(mishap=lambda changes: "allocator" in changes and "crash")
    assert search(job, unrest=0).changes == {"gc_threshold": "50000"}


def test_a_winner_that_fails_in_the_proof_is_not_claimed():
    outcomes = iter([None] * 3)
    job = Job(debugging=3, mishap=lambda c: c == {"debug_modes": "off"} and next(outcomes, "crash"))
    searched = search(job, unrest=0)
    assert searched.orders[-1].stage == Stage.FINAL
    assert (searched.changes, reasons(searched)["debug_modes=off"]) == ({}, "it crashed")


@pytest.mark.parametrize(("good_runs", "words"), [(0, ": it crashed"), (1, "when run again")])
def test_a_baseline_that_fails_is_an_error(good_runs, words):
    outcomes = iter([None] * good_runs)
    job = Job(debugging=3, mishap=lambda changes: not changes and next(outcomes, "crash"))
    ending, result = search(job, unrest=0).conclusion
    assert (ending.state, ending.reason, result) == (State.FAILED, Reason.BASELINE_FAILED, None)
    assert words in ending.message


def test_the_winner_fits_the_memory_with_room_to_spare():
    searched = search(SLOW_STORE, unrest=0, memory_limit_bytes=950 * MIB)
    assert searched.changes == {"num_workers": "3"}
    assert "too little of the job's 950 MiB" in reasons(searched)["num_workers=5"]


def test_it_starts_from_what_the_most_similar_job_has_taught():
    lessons = [
        Lesson("team/a-1", "team/a", ["debug_mode"], {"threads": "1"}),
        Lesson("team/b-1", "team/b", ["data_loader"], {"num_workers": "8", "debug_modes": "off"}),
    ]
    taught = search(SLOW_STORE, unrest=0, lessons=lessons)
    assert tried(taught)[1] == taught.changes == {"num_workers": "8"}
    assert taught.result.started_from == "team/b-1"
    assert tried(search(SLOW_STORE, unrest=0))[1] == {"num_workers": "2"}


def test_a_lesson_that_misleads_costs_only_time():
    lessons = [Lesson("team/train-1", JOB, [], {"threads": "1"})]
    assert search(SLOW_STORE, unrest=0, lessons=lessons).changes == {"num_workers": "8"}


def test_the_findings_that_no_change_has_cured_are_left_to_the_user():
    job = replace(SLOW_STORE, debugging=4, mishap=lambda c: "num_workers" in c and "crash")
    result = search(job, unrest=0).result
    assert result.causes == ["data_loader", "debug_mode"]
    assert [each.cause for each in result.findings] == ["data_loader"]
