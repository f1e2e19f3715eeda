import math

import numpy as np
import pytest
from scipy import stats

from trimtab.errors import InvalidInputError
from trimtab_search.statistics import (
    FALSE_ALARM_RATE,
    Verdict,
    compare,
    difference_interval,
    parse_threshold,
    pooled_difference_interval,
    ratio_interval,
    summarize,
)


def one(baseline, candidate, minimize=True):
    return compare([(baseline, candidate)], minimize=minimize)[0]


def test_intervals_agree_with_scipy():
    a, b = [10.0, 11.5, 9.2, 10.4], [14.0, 11.0, 17.5, 12.2, 15.1]
    assert summarize(a).interval == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval(1 - FALSE_ALARM_RATE / 3)
    assert compare([(a, b)] * 3, minimize=True)[0].interval == pytest.approx(welch)


def test_the_intervals_of_a_difference_are_scipys():
    first, second = [103.0, 111.5, 98.2, 120.0], [90.1, 92.0, 88.7]
    for ours, equal in ((difference_interval, False), (pooled_difference_interval, True)):
        expected = stats.ttest_ind(first, second, equal_var=equal).confidence_interval()
        assert ours(first, second) == pytest.approx(tuple(expected))
    shifted = [value - difference_interval(first, second)[0] for value in first]
    assert ratio_interval(shifted, second)[0] == pytest.approx(1)
    assert ratio_interval(first, [-1.0, 0.5, 1.0]) is None


@pytest.mark.parametrize(
    ("baseline", "candidate", "verdict", "change"),
    [
        ([10, 10.1, 9.9], [12, 12.1, 11.9], "slower", 0.2),
        ([10, 12, 8], [11, 13, 9], "no clear difference", 0.1),
        ([10], [20], "no clear difference", 1),
        ([10, 10.1, 9.9], [20], "slower", 1),
        ([10], [5, 5.1, 4.9], "faster", -0.5),
        ([5, 5, 5], [5, 5, 5], "no clear difference", 0),
        ([0.3, 0.3], [0.1 + 0.2] * 2, "no clear difference", 0),
        ([5, 5, 5], [6, 6, 6], "slower", 0.2),
        ([0, 0, 0], [0, 0, 0], "no clear difference", None),
        ([0, 0, 0], [1, 1.1, 0.9], "slower", None),
        ([-10, -10.1, -9.9], [-8, -8.1, -7.9], "slower", 0.2),
        ([1e-300, 1.01e-300, 0.99e-300], [2e-300, 2.01e-300, 1.99e-300], "slower", 1),
    ],
)
def test_verdicts(baseline, candidate, verdict, change):
    found = one(baseline, candidate)
    assert (found.verdict, found.change) == (verdict, pytest.approx(change))
    assert found.is_regression(0.05) == (verdict == "slower")
    opposite = {"slower": "faster", "faster": "slower"}.get(verdict, verdict)
    assert one(baseline, candidate, minimize=False).verdict == opposite


def test_single_runs_cannot_be_tested():
    assert summarize([3]).interval is None
    assert one([1], [2]).interval is None
    assert one([1, 1.1], [2]).interval is not None


def test_a_clear_but_small_slowdown_passes_the_gate():
    found = one([100, 100.1, 99.9], [102, 102.1, 101.9])
    assert found.is_regression(parse_threshold("2%"))
    assert not found.is_regression(parse_threshold("5%"))
    assert (found.rules_out(0.05), found.rules_out(0.021)) == (True, False)


def test_equal_results_rule_out_any_slowdown():
    assert one([5, 5], [5, 5]).rules_out(0)
    assert one([0, 0], [0, 0]).rules_out(0.05)
    assert not one([5], [5]).rules_out(0.05)


@pytest.mark.parametrize("minimize", [True, False])
@pytest.mark.slow
def test_simulated_gates(minimize):
    """The runs that are advised for an unchanged build pass it, and never one that is 5% slower."""
    random, rounds = np.random.default_rng(minimize), 400
    runs = one([94, 100, 106], [94, 100, 106], minimize).runs_to_decide(0.05, on_both_sides=True)

    def passes(mean, count):
        tables = (random.normal([[100], [mean]], 6, (2, count)).tolist() for _ in range(rounds))
        return sum(one(*table, minimize).rules_out(0.05) for table in tables) / rounds

    unchanged, slower = passes(100, runs), [passes(105 if minimize else 95, n) for n in (3, runs)]
    print(f"{runs} runs pass {unchanged:.1%}; 5% slower passes {max(slower):.1%} at most")
    assert 0.7 <= unchanged <= 0.9
    assert max(slower) <= 0.03


@pytest.mark.parametrize("text", ["5", "-5%", "nan%", ""])
def test_bad_thresholds(text):
    with pytest.raises(InvalidInputError, match="--fail-on-regression"):
        parse_threshold(text)


@pytest.mark.parametrize("values", [[], [1, math.nan], [math.inf]])
def test_bad_results(values):
    with pytest.raises(InvalidInputError, match="results"):
        summarize(values)


@pytest.mark.parametrize("minimize", [True, False])
@pytest.mark.parametrize("cells", [1, 12])
@pytest.mark.slow
def test_simulated_builds(cells, minimize):
    """3% noise and 10 repetitions. Only one cell of the matrix slows, but any may cry wolf."""
    random, rounds = np.random.default_rng(cells + minimize), 500

    def table(factor):
        runs = random.normal(100, 3, (cells, 2, 10))
        runs[0, 1] *= factor
        return compare(runs.tolist(), minimize=minimize)

    slowdown = 1.1 if minimize else 1 / 1.1
    caught = sum(table(slowdown)[0].is_regression(0.05) for _ in range(rounds))
    alarms = sum(any(c.verdict != Verdict.UNCLEAR for c in table(1)) for _ in range(rounds))
    print(f"{cells} cells: caught {caught / rounds:.1%}, false alarms {alarms / rounds:.1%}")
    assert caught >= 0.95 * rounds
    assert alarms <= 0.05 * rounds
