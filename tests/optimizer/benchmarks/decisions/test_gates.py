"""A gate passes only once a regression is ruled out."""

import re

import pytest

from tests.optimizer.benchmarks.decisions.simulated import Simulated


def around(mean, spread):
    return lambda _, run: mean + spread * (-1) ** run


def failing(*runs):
    return lambda c, run: None if c == "b" and run in runs else 100


@pytest.mark.parametrize("runs", [(0, 1, 2), (1,)])
def test_a_build_that_partly_failed_neither_passes_nor_serves_as_a_baseline(runs):
    bench = Simulated(repetition=3)
    bench.apply(100, "v1")
    bench.apply(failing(*runs), "v2")
    assert "jobs of build v2 failed" in bench.gate()
    bench.apply(100, "v3")
    assert bench.gate() == ""
    assert "jobs of build v2 failed" in bench.gate(baseline="v2")
    assert "jobs of build v2 failed" in bench.gate(build="v2")


def test_a_slowdown_does_not_hide_where_the_build_before_failed():
    def slow_b(c, _):
        return 50 if c == "b" else 100

    first, later = Simulated(repetition=2), Simulated(repetition=2)
    later.apply(100, "v0")
    for bench in (first, later):
        bench.apply(failing(0, 1), "v1")
        bench.apply(slow_b, "v2")
    assert "build v1 has no result to set against score with c=b" in first.gate()
    assert later.gate() == "regression"


def test_a_wide_interval_fails_and_the_runs_that_it_asks_for_decide():
    bench = Simulated(repetition=4, iteration={})
    bench.apply(around(100, 2), "v1")
    bench.apply(around(80, 12), "v2")
    assert bench.gate(None) == ""
    asked = re.fullmatch(
        r"score may be 5% slower \(a change from -[\d.]+% to \+[\d.]+%\); "
        r"about (\d+) more runs would tell: raise spec.repetition to (\d+)",
        bench.gate(),
    )
    assert int(asked[2]) - int(asked[1]) == 4
    bench.apply(around(80, 12), repetition=int(asked[2]))
    assert bench.gate() == "regression"


def test_a_baseline_that_is_too_noisy_must_be_measured_again():
    bench = Simulated(repetition=2, iteration={})
    bench.apply(around(100, 4), "v1")
    bench.apply(around(100, 4), "v2")
    runs = re.search(r"repetition to (\d+), and announce both builds again", bench.gate())[1]
    bench.apply(around(100, 4), "v1-again", "v2-again", repetition=int(runs))
    assert bench.gate() == ""
    assert "10,000 more runs might not tell" in bench.gate(0)
