"""The detector, on seeded step times."""

import itertools
import random

import pytest

from trimtab_collector.diagnosis.decisions.pace import Pace


def periods(seed, steps=600, *, seconds=0.1, jitter=0.04, factor=lambda step: 1):
    """With warm-up, evaluation and checkpoints of the seed's own choosing."""
    chance = random.Random(seed)
    warm_up, evaluate, save = chance.randint(0, 40), chance.randint(30, 120), chance.randint(10, 60)
    for step in range(1, steps + 1):
        period = factor(step) * chance.lognormvariate(0, jitter) * (3 if step <= warm_up else 1)
        yield seconds * (period + 20 * (step % evaluate == 0) + 4 * (step % save == 0))


def follow(times, steps_per_report=4):
    """The pace, and the first slowdown with the step at which it showed."""
    pace = Pace()
    starts = [round(start * 1e9) for start in itertools.accumulate(times, initial=0)]
    for first in range(0, len(starts), steps_per_report):
        report = starts[first : first + steps_per_report]
        pace.add(first + len(report), report)
        if slowdown := pace.slowdown():
            return pace, slowdown, pace.last_step
    return pace, None, None


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0.0, 0.03, 0.1, 0.3])
def test_warm_up_evaluation_and_checkpoints_raise_no_alarm(jitter):
    alarms = [seed for seed in range(50) if follow(periods(seed, jitter=jitter), 8)[1]]
    assert len(alarms) <= 1, alarms


def test_a_sudden_15_percent_is_seen_soon_and_dated():
    delays = []
    for seed in range(30):
        _, slowdown, step = follow(periods(seed, factor=lambda step: 1 + 0.15 * (step >= 200)))
        assert abs(slowdown.first_step - 200) <= 8
        assert slowdown.level == pytest.approx(0.115, rel=0.08)
        delays.append(step - 200)
    assert min(delays) > 0
    assert sorted(delays)[15] <= 12


def test_noise_delays_a_finding_and_does_not_prevent_it():
    for seed in range(10):
        times = periods(seed, jitter=0.15, factor=lambda step: 1 + 0.25 * (step >= 250))
        assert 250 < follow(times)[2] < 350


def test_a_creep_does_not_become_the_usual():
    for seed in range(10):
        times = periods(seed, 3000, factor=lambda step: 1 + step / 10_000)
        _, slowdown, step = follow(times, steps_per_report=16)
        assert slowdown.is_creeping
        assert step < 1500


def test_a_short_burst_is_no_slowdown():
    assert follow(periods(1, factor=lambda step: 10 if 200 <= step < 204 else 1))[1] is None


def test_quick_steps_must_be_slow_for_about_a_second():
    def slow_for(steps):
        times = periods(2, 6000, seconds=0.002, factor=lambda s: 1 + (3000 <= s < 3000 + steps))
        return follow(times, steps_per_report=20)[1]

    assert slow_for(60) is None
    assert slow_for(600).level == pytest.approx(0.004, rel=0.25)


def test_it_carries_on_from_its_stored_form():
    pace = follow(periods(3, 150))[0]
    again = Pace.model_validate(pace.model_dump())
    assert (again.usual, again.current) == (pace.usual, pace.current)
    assert pace.usual == pytest.approx(0.1, rel=0.03)


def test_a_run_is_compared_with_the_same_part_of_earlier_runs():
    def run(seed, steps, **options):
        return follow(periods(seed, steps, **options))[0]

    earlier = [run(seed, 400) for seed in range(3)]
    assert run(7, 100).level_of_earlier_runs(earlier) is None
    assert run(7, 100, seconds=0.12).level_of_earlier_runs(earlier) == pytest.approx(0.1, rel=0.04)

    def long_warm_up(step):
        return 2 if step < 150 else 1

    earlier = [run(seed, 400, factor=long_warm_up) for seed in range(3)]
    assert run(7, 100, factor=long_warm_up).level_of_earlier_runs(earlier) is None
