import random

import pytest

from trimtab.trial.reporter import Rhythm, Step
from trimtab_cli.trial.measure import is_enough, throughput
from trimtab_cli.trial.plan import StoppingRule

NO_RHYTHM = Rhythm()


def run(count, step=lambda index: Step(0.1, 8)):
    return [Step(30.0, 8, compiling=20.0), *map(step, range(1, count))]


def test_start_up_and_compilation_are_left_out():
    steps = run(50, lambda i: Step(5.1, 8, compiling=5.0) if i in (1, 40) else Step(0.1, 8))
    found = throughput(steps, NO_RHYTHM)
    assert (found.steps_per_second, found.work_per_second) == pytest.approx((10, 80))


def test_compilation_that_never_ends_is_counted():
    found = throughput(run(50, lambda i: Step(0.5, compiling=0.4)), NO_RHYTHM)
    assert found.steps_per_second == pytest.approx(2)


@pytest.mark.parametrize("count", [22, 39, 41, 59, 200])
def test_evaluations_and_saves_get_their_share_wherever_the_trial_stops(count):
    def step(index):
        evaluating, saving = 1.0 * (index % 20 == 0), 0.25 * (index % 5 == 0)
        return Step(0.1 + evaluating + saving, saving=saving, evaluating=evaluating)

    assert throughput(run(count, step), NO_RHYTHM).steps_per_second == pytest.approx(5)


@pytest.mark.parametrize("count", [28, 35, 41, 77])
def test_the_workers_start_in_each_epoch_is_counted(count):
    steps = run(count, lambda i: Step(2.1, begins_epoch=True) if i % 20 == 0 else Step(0.1))
    found = throughput(steps, Rhythm(20, 4, 2, 2.0))
    assert found.steps_per_second == pytest.approx(5)


def test_an_epoch_that_is_not_reached_is_charged_its_start_and_is_noted():
    found = throughput(run(50), Rhythm(100, 4, 2, 10.0))
    assert found.steps_per_second == pytest.approx(5)
    assert "within the first epoch" in found.notes[0]


def test_batches_loaded_during_the_start_up_and_bursts_do_not_flatter():
    steps = run(43, lambda i: Step(0.01 if i <= 16 or i % 8 else 0.73))
    assert throughput(steps, Rhythm(0, 16, 8)).steps_per_second == pytest.approx(10)


def test_a_longer_queue_is_no_gain_where_the_workers_cannot_keep_pace():
    # Two workers give a batch every 0.04 s, so the job uses up a queue of 8 in 16 steps.
    steps = run(40, lambda i: Step(0.02 if i <= 16 or i % 2 else 0.06))
    assert throughput(steps, Rhythm(0, 8, 2)).steps_per_second == pytest.approx(25)


def test_the_start_of_workers_is_start_up_in_a_job_of_one_epoch():
    steps, rhythm = run(80, lambda i: Step(0.01)), Rhythm(100, 4, 2, epoch_start_seconds=1.0)
    rates = [throughput(steps, rhythm, 0, in_all).steps_per_second for in_all in (0, 100, 300)]
    assert rates == pytest.approx([50, 100, 50])
    assert throughput(steps, rhythm._replace(is_one_epoch=True)).steps_per_second > 99


def test_a_few_steps_are_measured_in_whole_bursts():
    steps = run(17, lambda i: Step(0.01 if i % 8 else 0.73))
    assert throughput(steps, Rhythm(0, 16, 8)).steps_per_second == pytest.approx(10)


def test_steps_that_only_use_up_loaded_batches_are_bounded_and_charge_no_evaluation():
    steps = run(999, lambda i: Step(5.1, evaluating=5.0) if i == 70 else Step(0.1))
    assert throughput(steps[:80], NO_RHYTHM, 12).steps_per_second == pytest.approx(10)
    assert stops_at(StoppingRule(steps=80, compared_steps=12, max_seconds=1.95), steps) == 32


def test_the_margin_usually_holds_the_truth():
    noise, held = random.Random(1), 0
    for _ in range(100):
        found = throughput(run(100, lambda i: Step(noise.uniform(0.05, 0.15))), NO_RHYTHM)
        held += abs(found.steps_per_second / 10 - 1) <= found.margin < 0.2
    assert held >= 88


def stops_at(rule, steps, rhythm=NO_RHYTHM):
    return next(n for n in range(1, len(steps)) if is_enough(rule, steps[:n], rhythm))


def test_a_trial_stops_as_soon_as_it_knows_enough():
    rule, noise = StoppingRule(min_seconds=1.95, max_seconds=19.95), random.Random(1)
    assert stops_at(rule, run(999)) == 21
    assert stops_at(rule, run(999, lambda i: Step(noise.expovariate(10)))) > 150
    assert stops_at(rule, run(999, lambda i: Step(60.0))) == 5
    assert stops_at(StoppingRule(steps=900, give_up_below=20), run(999)) <= 12


def test_a_trial_waits_for_what_is_due_only_if_that_is_within_reach():
    rule = StoppingRule(min_seconds=1.95)
    assert stops_at(rule, run(999), Rhythm(scheduled_steps=100)) == 102
    assert stops_at(rule, run(999), Rhythm(scheduled_steps=5000)) == 21
    steps = run(999, lambda i: Step(1.1, evaluating=1.0) if i % 70 == 1 else Step(0.1))
    assert stops_at(rule, steps) == 72
