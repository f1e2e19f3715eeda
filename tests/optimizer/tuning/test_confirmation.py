"""How a search chooses its winner, and what it then says of it."""

import random
from collections import Counter
from statistics import fmean

import pytest
from scipy import stats

from benchmarks.winners import figures_of
from tests.support.searching import experiment_of, search
from trimtab_protos.trimtab.optimizer import v1 as api


def noisy(truth, noise, seed=0):
    rng = random.Random(seed)
    return lambda x: {"y": rng.gauss(truth(int(x)), noise)}


def runs_of(trial, stage):
    return [run.metrics["y"] for run in trial.runs if run.stage == stage]


@pytest.mark.slow
async def test_pure_noise_seldom_shows_a_gain_and_its_best_is_not_flattered():
    figures = await figures_of("pure noise", range(100), "grid")
    assert figures["gain claimed"] <= 0.05
    assert figures["reported / true"] == pytest.approx(1, abs=0.02)
    assert figures["interval holds"] >= 0.9
    assert figures["tie reported"] >= 0.95


@pytest.mark.slow
async def test_a_true_gain_is_found_in_that_noise():
    figures = await figures_of("one is 30% better", range(40), "grid")
    assert figures["gain claimed"] >= 0.8
    assert figures["tie reported"] < 0.5


@pytest.mark.parametrize("maximize", [True, False])
async def test_the_figures_come_from_final_runs_alone(maximize):
    direction = {} if maximize else {"maximize": (), "minimize": "y"}
    truth = {True: lambda x: 100 * x, False: lambda x: 900 - 100 * x}[maximize]
    experiment = experiment_of({"x": "1..5"}, algorithm="grid", baseline={"x": "1"}, **direction)
    await search(experiment, noisy(truth, 3))
    own, other = runs_of(experiment.best, "final"), runs_of(experiment.trials[0], "final")
    assert (experiment.best.number, len(own), len(other)) == (5, 3, 3)
    assert experiment.best.metrics["y"] == pytest.approx(fmean(own))
    assert experiment.gain.baseline == pytest.approx(fmean(other))
    expected = stats.ttest_1samp(own, 0).confidence_interval()
    assert experiment.confirmation.interval == pytest.approx(list(expected))
    low, high = experiment.gain.interval
    assert 0 < low < (4 if maximize else 0.5) < high
    assert (experiment.gain.verdict, experiment.confirmation.tied) == ("gain", [])


async def test_equal_leaders_are_said_to_be_tied():
    experiment = experiment_of({"x": "1..4"}, algorithm="grid")
    await search(experiment, lambda x: {"y": min(float(x), 3)})
    assert experiment.best.number == 3
    assert experiment.confirmation.tied == [experiment.trials[3].name]
    assert "cannot be told apart from trial 4" in experiment.confirmation.message


async def test_a_metric_that_does_not_vary_needs_five_further_runs():
    experiment = experiment_of({"x": "1..6"}, algorithm="grid", baseline={"x": "1"})
    await search(experiment, lambda x: {"y": float(x)})
    assert [len(trial.runs) - 1 for trial in experiment.trials] == [1, 0, 0, 1, 1, 2]
    assert (experiment.gain.verdict, experiment.gain.interval) == ("gain", [5, 5])


async def test_without_final_runs_no_gain_is_claimed():
    experiment = experiment_of({"x": "1..6"}, baseline={"x": "1"}, confirmations=0, repeats=3)
    await search(experiment, noisy(lambda x: 100 * x, 1))
    assert (experiment.gain.verdict, experiment.confirmation.runs) == ("unconfirmed", 0)


async def test_a_winner_that_proves_worse_than_the_baseline_gives_way_to_it():
    runs = Counter()

    def measure(x):
        runs[x] += 1
        return {"y": runs[x] / 100 + {"1": 5, "2": 9 if runs[x] <= 3 else 2}[x]}

    experiment = await search(experiment_of({"x": "1,2"}, baseline={"x": "1"}), measure)
    assert (experiment.best.number, experiment.gain.verdict) == (1, "no gain")


async def test_a_winner_whose_final_runs_break_a_limit_gives_way_to_the_next():
    runs = Counter()

    def measure(x):
        runs[x] += 1
        return {"y": float(x) + runs[x] / 100, "ms": 99 if x == "4" and runs[x] > 3 else 1}

    experiment = experiment_of({"x": "1..4"}, algorithm="grid", limits=["ms<=10"])
    await search(experiment, measure)
    assert (experiment.best.number, experiment.confirmation.runs) == (3, 3)


async def test_a_resumed_search_measures_its_winner_anew():
    experiment = experiment_of({"x": "1..9"}, algorithm="grid", max_trials=4)
    measure = noisy(lambda x: 500 if x == 2 else 100, 3)
    await search(experiment, measure)
    experiment.spec.max_trials = 6
    await search(experiment, measure)
    finals = runs_of(experiment.best, "final")
    assert (len(finals), experiment.best.metrics["y"]) == (6, pytest.approx(fmean(finals[3:])))


async def test_a_lucky_run_does_not_reach_a_goal():
    lucky = [50.0]
    experiment = experiment_of({"x": "1..50"}, algorithm="grid", goal=6)
    await search(experiment, lambda x: {"y": lucky.pop() if x == "1" and lucky else float(x)})
    assert (experiment.reason, experiment.best.values) == ("GoalReached", {"x": "6"})


async def test_a_time_limit_leaves_room_to_confirm_the_winner():
    options = {"algorithm": "grid", "baseline": {"x": "1"}, "timeout_seconds": 600}
    experiment = await search(experiment_of({"x": "1..999"}, **options), noisy(lambda _: 100, 10))
    assert (experiment.reason, experiment.state) == ("TimeLimit", "succeeded")
    assert experiment.confirmation.runs >= 3
    assert 400 < experiment.seconds < 600


def server(batch, threads, cores):
    """Threads beyond the cores get in each other's way."""
    speed = min(int(threads), cores) / max(1, int(threads) / cores)
    return {"qps": speed * int(batch) ** 0.5, "p99_ms": 6 * int(batch) / speed}


@pytest.mark.parametrize(
    ("cores", "parallel", "threads", "best"),
    [(8, 2, "1..8", ("64", "8")), (2, 2, "1..8", ("16", "2")), (32, 4, "1..64", ("64", "32"))],
)
async def test_a_search_in_parallel_names_what_is_best_on_the_whole_machine(
    cores, parallel, threads, best
):
    experiment = experiment_of(
        {"batch": "16,32,64", "threads": threads},
        maximize=["qps"],
        limits=["p99_ms<=50"],
        parallel=parallel,
        command=api.Command(["bench", "{batch}", "{threads}"]),
    )
    await search(experiment, server, cores=cores)
    assert (len(experiment.trials), tuple(experiment.best.values.values())) == (20, best)
    assert experiment.best.metrics == server(*best, cores)
