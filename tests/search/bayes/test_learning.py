"""What the search learns from results, failures, limits and earlier studies."""

import itertools
import math
from statistics import median

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from trimtab_optimizer import TransferSampler

PLANE = {"x": FloatDistribution(0, 1), "y": FloatDistribution(0, 1)}
GRID = {"x": IntDistribution(0, 19), "y": IntDistribution(0, 19)}
SEEDS = range(3)


def search(space, objective, trials, history=(), seed=0, **options):
    study = optuna.create_study(sampler=TransferSampler(space, history, seed), **options)
    for _ in range(trials):
        trial = study.ask(space)
        value = objective(**trial.params)
        if isinstance(value, TrialState):
            study.tell(trial, state=value)
        else:
            study.tell(trial, value)
    return study


def earlier(space, objective, trials=60, **options):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), **options)
    for _ in range(trials):
        trial = study.ask(space)
        value = objective(**trial.params)
        study.tell(trial, *((None, value) if isinstance(value, TrialState) else (value,)))
    return study


def bowl(x, y):
    return (x - 14) ** 2 + (y - 5) ** 2


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_closes_in_on_a_continuous_optimum(direction, sign):
    space = {"x": FloatDistribution(-5, 5), "y": FloatDistribution(1e-6, 1, log=True)}

    def objective(x, y):
        return sign * ((x - 1) ** 2 + (math.log10(y) + 4) ** 2)

    assert abs(search(space, objective, 25, direction=direction).best_value) < 0.02


def test_searches_a_grid_too_large_to_list():
    space = {f"p{i}": IntDistribution(0, 999) for i in range(5)}
    study = search(space, lambda **params: math.dist(params.values(), [300] * 5) ** 2, 45)
    assert study.best_value < 60**2


def test_a_wide_range_of_counts_is_searched_by_ratios():
    space = {"threads": IntDistribution(1, 512)}
    assert search(space, lambda threads: 1 + math.log(threads / 6) ** 2, 8).best_value == 1


def test_numeric_choices_are_ordered_however_they_are_listed():
    choices = np.random.default_rng(0).permutation(np.arange(1, 201)).tolist()
    study = search({"n": CategoricalDistribution(choices)}, lambda n: (n - 60) ** 2, 14)
    assert abs(study.best_params["n"] - 60) <= 1


@pytest.mark.parametrize("failure", [TrialState.FAIL, TrialState.PRUNED, math.inf, -math.inf])
@pytest.mark.slow
def test_avoids_the_region_where_trials_come_to_nothing(failure):
    def objective(x, y):
        return failure if x > 0.4 else (x - 0.2) ** 2 + (y - 0.5) ** 2

    later = [t for seed in SEEDS for t in search(PLANE, objective, 18, seed=seed).trials[8:]]
    assert sum(trial.params["x"] > 0.4 for trial in later) < len(later) / 3


def test_finds_the_best_point_beside_a_cliff():
    space = {
        "batch": CategoricalDistribution([2**n for n in range(12)]),
        "n": IntDistribution(1, 8),
    }

    def rate(batch, n):
        return TrialState.FAIL if batch * n > 800 else batch**0.5 * n

    for seed in SEEDS:
        study = search(space, rate, 20, seed=seed, direction="maximize")
        assert study.best_params == {"batch": 128, "n": 6}


@pytest.mark.parametrize("over_limit", [TrialState.COMPLETE, TrialState.FAIL])
def test_follows_a_limit_to_the_best_point_within_it(over_limit):
    study = optuna.create_study(sampler=TransferSampler(PLANE, seed=0), direction="maximize")
    for _ in range(25):
        trial = study.ask(PLANE)
        x, y = trial.params.values()
        trial.set_constraint("p99_ms", 500 * (x * x + y * y) - 250)
        state = over_limit if x * x + y * y > 0.5 else TrialState.COMPLETE
        study.tell(trial, x + y if state == TrialState.COMPLETE else None, state)
    assert 0.98 < study.best_value <= 1


def test_learns_that_powers_of_two_are_fast_or_that_they_are_not():
    space = {"block": CategoricalDistribution(range(8, 1032, 8)), "n": IntDistribution(1, 4)}
    powers = {2**n for n in range(11)}
    for bonus, best in [(2, {256}), (0.5, {288, 296, 304, 312})]:

        def rate(block, n, bonus=bonus):
            return (bonus if block in powers else 1) * n / (1 + math.log(block / 300) ** 2)

        assert search(space, rate, 20, direction="maximize").best_params["block"] in best


@pytest.mark.parametrize("corner", [(0, 0), (0, 19), (19, 19)])
def test_leaves_the_middle_for_a_best_point_in_a_corner(corner):
    assert search(GRID, lambda x, y: 1 + math.dist((x, y), corner), 14).best_value == 1


def test_spreads_along_the_pareto_front():
    def objectives(x, y):
        return x + 4 * (y - 0.5) ** 2, 1000 * (x - 4 * (y - 0.5) ** 2)

    study = search(PLANE, objectives, 35, directions=["minimize", "maximize"])
    on_front = [t.params["x"] for t in study.trials if abs(t.params["y"] - 0.5) < 0.1]
    assert len(on_front) > 15
    assert {min(int(3 * x), 2) for x in on_front} == {0, 1, 2}


@pytest.mark.parametrize("finished", [0, 6])
def test_parallel_suggestions_spread_out(finished):
    study = search(PLANE, lambda x, y: math.sin(5 * x) * math.cos(4 * y), finished)
    points = [[*study.ask(PLANE).params.values()] for _ in range(4)]
    assert min(math.dist(a, b) for a, b in itertools.combinations(points, 2)) > 0.05


def test_a_study_of_thousands_of_trials_still_improves():
    study = optuna.create_study(sampler=TransferSampler(PLANE, seed=0))
    study.add_trials(
        create_trial(params={"x": x, "y": y}, distributions=PLANE, value=bowl(20 * x, 20 * y))
        for x, y in np.random.default_rng(0).random((3000, 2)).tolist()
    )
    x, y = study.ask(PLANE).params.values()
    assert bowl(20 * x, 20 * y) < 1


HISTORIES = {
    "same": lambda: earlier(GRID, bowl),
    "opposite direction and another scale": lambda: earlier(
        GRID, lambda x, y: 1e9 - 1e4 * bowl(x, y), direction="maximize"
    ),
    "other ranges": lambda: earlier(
        {"x": FloatDistribution(8, 30), "y": CategoricalDistribution([-4, 0, 4, 6, 12])}, bowl
    ),
    "an extra parameter": lambda: earlier(
        {**GRID, "z": FloatDistribution(0, 1)}, lambda x, y, z: bowl(x, y) + z
    ),
    "each lacks a parameter": lambda: [
        earlier({"x": GRID["x"]}, lambda x: bowl(x, 5)),
        earlier({"y": GRID["y"]}, lambda y: bowl(14, y)),
    ],
    "several objectives": lambda: earlier(
        GRID, lambda x, y: (bowl(x + 1, y), -bowl(x - 1, y)), directions=["minimize", "maximize"]
    ),
}


@pytest.mark.parametrize("kind", HISTORIES)
def test_history_gives_a_good_first_suggestion(kind):
    history = HISTORIES[kind]()
    study = search(GRID, bowl, 1, history if isinstance(history, list) else [history])
    assert study.best_value <= 8


def test_history_guides_a_continuous_space():
    history = [earlier(PLANE, lambda x, y: bowl(20 * x + 1, 20 * y))]
    assert search(PLANE, lambda x, y: bowl(20 * x, 20 * y), 2, history).best_value < 5


def test_short_studies_that_each_saw_a_part_give_the_whole():
    def strip(low):
        space = {"x": IntDistribution(low, low + 6), "y": GRID["y"]}
        return earlier(space, lambda x, y: 10 + bowl(x, y), trials=10)

    assert search(GRID, bowl, 3, [strip(low) for low in (0, 4, 9, 13)]).best_value <= 5


def test_history_warns_of_failures():
    def objective(x, y):
        return TrialState.FAIL if x > 7 else bowl(x, y)

    study = search(GRID, objective, 3, [earlier(GRID, objective)])
    assert all(trial.params["x"] <= 9 for trial in study.trials)
    assert study.best_value <= bowl(6, 5)


def test_recovers_from_a_misleading_history():
    history = [earlier(GRID, bowl, direction="maximize", study_name="misleading")]
    studies = [search(GRID, bowl, 20, history, seed) for seed in SEEDS]
    assert median(study.best_value for study in studies) <= 1
    assert all(study.sampler.history_weights(study)["misleading"] < 0.1 for study in studies)


def test_recovers_where_history_wrongly_reports_failures():
    history = [earlier(GRID, lambda x, y: TrialState.FAIL if x > 7 else bowl(x, y))] * 3
    assert search(GRID, bowl, 30, history).best_value <= 2


def test_weights_start_equal_and_move_to_the_study_that_fits():
    history = [
        earlier(GRID, lambda x, y: bowl(x, y + 1), study_name="related"),
        earlier(GRID, lambda x, y: bowl(y, x), study_name="unrelated"),
        earlier({"other": GRID["x"]}, lambda other: other, study_name="no shared parameter"),
        earlier(GRID, lambda x, y: TrialState.FAIL, study_name="all failed"),
        earlier(GRID, bowl, trials=0, study_name="empty"),
    ]
    fresh = search(GRID, bowl, 0, history)
    assert fresh.sampler.history_weights(fresh) == {"related": 0.5, "unrelated": 0.5}
    study = search(GRID, bowl, 6, history)
    weights = study.sampler.history_weights(study)
    assert weights["related"] > 0.8 > 0.2 > weights["unrelated"]
