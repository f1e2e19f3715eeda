"""Whole searches with no process and no store: a function stands for the trial."""

import operator
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.searching import experiment_of, search
from trimtab_experiments import ranking
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_search import algorithms


@pytest.mark.parametrize("algorithm", algorithms.NAMES)
async def test_every_algorithm_spends_a_space_in_parallel_without_a_repeat(algorithm):
    params = {"x": "0.1..0.4:0.1", "size": "1Gi,512Mi", "mode": "a,b", "fixed": "z"}
    experiment = experiment_of(params, algorithm=algorithm, max_trials=50, parallel=3)

    def measure(x, size, mode, fixed):
        return None if mode == "b" else {"y": -float(x) - (size == "1Gi") - 1}

    await search(experiment, measure, restart_at=7)
    assert len({tuple(trial.values.values()) for trial in experiment.trials}) == 16
    assert (len(experiment.trials), experiment.reason) == (16, "SpaceSpent")
    assert experiment.best.values == {"x": "0.1", "size": "512Mi", "mode": "a", "fixed": "z"}


@pytest.mark.parametrize("algorithm", ["BayesianOpt", "tpe", "cmaes"])
async def test_a_learning_algorithm_closes_in_on_a_log_range(algorithm):
    experiment = experiment_of(
        {"rate": "1e-6..1:log", "share": "0.0..1.0"}, algorithm=algorithm, max_trials=40
    )

    def measure(rate, share):
        ratio = float(rate) / 1e-3
        return {"y": -max(ratio, 1 / ratio) - 5 * abs(float(share) - 0.3)}

    await search(experiment, measure)
    assert experiment.best.metrics["y"] > -2.5
    assert all(len(trial.values["share"]) <= 12 for trial in experiment.trials)


async def test_a_lucky_measurement_does_not_win():
    lucky = [100.0]

    def measure(x):
        return {"y": lucky.pop() if x == "1" and lucky else float(x) + random.random() / 10}

    experiment = await search(experiment_of({"x": "1..6"}, algorithm="grid"), measure)
    assert experiment.best.values == {"x": "6"}
    assert [len(trial.runs) for trial in experiment.trials] == [3, 1, 1, 1, 3, 6]
    assert 0 < experiment.best.spread["y"] < 0.1


async def test_a_leader_that_breaks_the_limit_or_fails_when_measured_again_is_passed_over():
    seen = set()

    def measure(x):
        again = x in seen
        seen.add(x)
        if again and x == "6":
            return None
        return {"y": float(x), "ms": 99.0 if again and x in "45" else 1.0}

    experiment = experiment_of({"x": "1..6"}, algorithm="grid", limits=["ms<=10"])
    await search(experiment, measure)
    assert experiment.best.values == {"x": "3"}
    assert len(experiment.best.runs) > 1


async def test_the_pareto_front_has_no_beaten_trial():
    costs = {"1": 1, "2": 5, "3": 3, "4": 9}
    experiment = experiment_of({"x": "1..4"}, minimize=["cost"])
    await search(experiment, lambda x: {"y": float(x), "cost": costs[x]})
    front = {t.values["x"] for t in experiment.trials if t.name in experiment.pareto_front}
    assert front == {"1", "3", "4"}


@given(st.integers(2, 3), st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=30))
def test_the_front_is_all_the_trials_that_no_other_beats(objectives, results):
    spec = experiment_of({"x": "1..4"}, maximize="abc"[:objectives]).spec
    results = [result[:objectives] for result in results]
    trials = [
        api.Trial(number=n, state="succeeded", metrics=dict(zip("abc", result, strict=False)))
        for n, result in enumerate(results)
    ]
    unbeaten = {
        number
        for number, own in enumerate(results)
        if not any(other != own and all(map(operator.ge, other, own)) for other in results)
    }
    assert {trial.number for trial in ranking.pareto_front(spec, trials)} == unbeaten


async def test_a_goal_ends_the_search():
    experiment = experiment_of({"x": "1..50"}, algorithm="grid", goal=4)
    await search(experiment, lambda x: {"y": float(x)})
    assert (len(experiment.trials), experiment.reason) == (4, "GoalReached")


@pytest.mark.parametrize(
    ("baseline", "limit", "verdict", "words"),
    [
        ("2", "y<9", "gain", "100.0% better"),
        ("4.0", "y<9", "no gain", "nothing beat"),
        ("8", "y<8", "baseline unusable", "breaks y<8"),
    ],
)
async def test_the_gain_over_the_baseline(baseline, limit, verdict, words):
    experiment = experiment_of({"x": "1..4"}, baseline={"x": baseline}, limits=[limit])
    await search(experiment, lambda x: {"y": float(x)})
    assert experiment.gain.verdict == verdict
    assert words in experiment.gain.message
    assert len(experiment.trials) == (5 if baseline == "8" else 4)


@pytest.mark.parametrize("algorithm", ["cmaes", "sobol"])
@pytest.mark.parametrize(("parallel", "baseline"), [(1, {}), (3, {"x": "0.5", "n": "2"})])
async def test_a_sequence_goes_on_after_a_restart_as_it_would_have(algorithm, parallel, baseline):
    def measure(x, n):
        return None if n == "7" else {"y": -abs(float(x) - 0.3) - abs(int(n) - 20)}

    async def tried(restart_at):
        options = {"algorithm": algorithm, "parallel": parallel, "baseline": baseline}
        experiment = experiment_of({"x": "0.0..1.0", "n": "1..50"}, max_trials=26, **options)
        await search(experiment, measure, restart_at=restart_at)
        return [trial.values for trial in experiment.trials]

    assert await tried(15) == await tried(None)


async def test_nothing_meets_the_limit():
    experiment = experiment_of({"x": "2..4"}, limits=["y<=1"])
    await search(experiment, lambda x: {"y": float(x)})
    assert (experiment.state, experiment.best) == ("failed", None)
    assert "nothing meets the limit y<=1" in experiment.message
    assert "y=2" in experiment.message


async def test_a_related_search_starts_warm_and_an_unrelated_one_is_left_out():
    params = {"memory": "1Gi,2Gi,4Gi,8Gi,16Gi", "threads": "1..16", "mode": "a,b,c"}

    def model(scale):
        def measure(memory, threads, mode, **_):
            distance = abs(int(threads) - 11) + abs(int(memory[:-2]) - 4) + 4 * (mode != "c")
            return {"y": scale / (1 + distance)}

        return measure

    first = await search(experiment_of(params, "a/first", max_trials=30), model(1))
    apart = {"memory": "1Mi,2Mi", "threads": "100..104", "mode": "x,y"}
    other = await search(experiment_of(apart, "a/other", max_trials=4), model(1))
    wider = {**params, "threads": "1..24", "extra": "1,2"}
    second = await search(experiment_of(wider, max_trials=5), model(70), earlier=[other, first])
    assert [each.experiment for each in second.warm_start] == ["a/first"]
    assert second.best.metrics["y"] >= 70 * first.best.metrics["y"]
