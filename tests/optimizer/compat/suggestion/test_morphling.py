import itertools
import math
import statistics

import grpc
import pytest

from tests.optimizer.compat.suggestion.wire import TIMEOUT, is_serving

ALGORITHMS = ["grid", "random", "BayesianOpt", "TPE", "multivariate-tpe", "CMA-ES", "Sobol"]
SPACE = {"memory": ["512Mi", "2Gi"], "batch": ["2", "16", "4"], "Mode": ["fast", "100%s"]}
LINE = {"x": [str(n) for n in range(1, 101)]}
SEEDED = {"random_state": "1"}


def distinct(points):
    return {tuple(sorted(point.items())) for point in points}


@pytest.mark.parametrize("health_name", ["algorithm.probe", "manager.v1beta1.Suggestion"])
def test_the_controllers_probes_pass(channel, health_name):
    assert is_serving(channel, health_name)


def test_a_grid_sorts_names_and_values_as_text(morphling):
    points = morphling.suggest("grid", SPACE, 12)
    assert all(list(point) == ["Mode", "batch", "memory"] for point in points)
    assert [tuple(point.values()) for point in points] == list(
        itertools.product(["100%s", "fast"], ["16", "2", "4"], ["2Gi", "512Mi"])
    )


def test_a_grid_fills_the_gaps_between_results(morphling):
    first, second, third, fourth = morphling.suggest("grid", SPACE, 4)
    assert morphling.suggest("grid", SPACE, 2, [(third, 1), (first, 0)]) == [second, fourth]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_point_comes_once_and_then_the_space_is_spent(morphling, refused, algorithm):
    assert morphling.validate(algorithm, SPACE, budget=100) == b""
    results = []
    for count in (5, 0, 1, 4, 2):
        points = morphling.suggest(algorithm, SPACE, count, results, budget=100)
        assert len(points) == count
        results += zip(points, itertools.cycle([3, 0, math.nan, 1, math.inf]))
    assert distinct(p for p, _ in results) == distinct(morphling.suggest("grid", SPACE, 12))
    with refused("only 0 of the space's 12"):
        morphling.suggest(algorithm, SPACE, 1, results, budget=100)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_space_too_large_to_list_is_searched(morphling, algorithm):
    space = {f"p{n}": [str(value) for value in range(50)] for n in range(20)}
    results = [(point, n) for n, point in enumerate(morphling.suggest("random", space, 15))]
    assert len(distinct(morphling.suggest(algorithm, space, 3, results))) == 3


def test_repeated_and_foreign_results_do_not_spend_the_space(morphling):
    results = [({"x": "1"}, 5), ({"x": "1.0"}, 6), ({"x": "9"}, 1), ({"y": "2"}, 1)]
    assert morphling.suggest("grid", {"x": ["1", "2", "2"]}, 1, results) == [{"x": "2"}]


def test_a_result_is_recognised_in_another_spelling(morphling):
    space = {"cpu": ["2000m", "500m"]}
    assert morphling.suggest("grid", space, 1, [({"cpu": "2"}, 1)]) == [{"cpu": "500m"}]


def test_the_budget_is_kept(morphling, refused):
    results = [({"x": "1"}, 1)]
    assert len(morphling.suggest("random", LINE, 2, results, budget=3)) == 2
    with refused("budget of 3"):
        morphling.suggest("random", LINE, 3, results, budget=3)


def test_random_is_repeatable_only_with_a_seed(morphling):
    assert morphling.suggest("random", LINE, 20) != morphling.suggest("random", LINE, 20)
    once, again = (morphling.suggest("random", LINE, 20, settings=SEEDED) for _ in range(2))
    assert once == again


@pytest.mark.parametrize("algorithm", ["BayesianOpt", "tpe", "cmaes"])
def test_the_direction_is_followed(morphling, algorithm):
    def typical(maximize):
        results = [({"x": str(x)}, x) for x in (n * 37 % 100 + 1 for n in range(24))]
        points = morphling.suggest(algorithm, LINE, 5, results, maximize=maximize, settings=SEEDED)
        return statistics.median(int(point["x"]) for point in points)

    assert typical(maximize=False) < 50 < typical(maximize=True)


@pytest.mark.parametrize("algorithm", ["BayesianOpt", "tpe"])
def test_a_failure_reported_as_zero_does_not_win_a_minimisation(morphling, algorithm):
    results = [({"x": str(x)}, 0 if x > 60 else 1 + abs(x - 20)) for x in range(2, 100, 5)]

    def choice(**settings):
        options = {"maximize": False, "settings": SEEDED | settings}
        return int(morphling.suggest(algorithm, LINE, 1, results, **options)[0]["x"])

    assert choice() < 40
    assert choice(zero_is_failure="false") > 60


def test_unknown_settings_are_ignored(morphling):
    assert morphling.validate("grid", SPACE, settings={"anything": "at all"}) == b""


@pytest.mark.parametrize(
    ("algorithm", "space", "options", "words"),
    [
        ("annealing", SPACE, {}, "algorithm_name: 'annealing' is unknown; choose from grid"),
        ("x" * 100_000, SPACE, {}, "choose from grid"),
        ("grid", {}, {}, "parameters: there are none"),
        ("grid", {"a": []}, {}, "parameters[0].feasible_space"),
        ("grid", {"": ["1"]}, {}, "has no name"),
        ("grid", [("a", ["1"]), ("a", ["2"])], {}, "'a' appears twice"),
        ("grid", SPACE, {"budget": -1}, "sampling_number_specified"),
        ("random", SPACE, {"settings": {"random_state": "-1"}}, "random_state"),
        ("random", SPACE, {"settings": {"zero_is_failure": "maybe"}}, "true or false"),
        ("grid", {f"p{n}": ["1"] for n in range(101)}, {}, "101 parameters"),
        ("grid", {"a": ["1"] * 100_001}, {}, "100,001 values"),
        ("BayesianOpt", {"a": [f"v{n}" for n in range(1001)]}, {}, "not numbers"),
    ],
    ids=itertools.count(),
)
def test_both_methods_refuse_a_bad_experiment(morphling, refused, algorithm, space, options, words):
    with refused(words):
        morphling.validate(algorithm, space, **options)
    with refused(words):
        morphling.suggest(algorithm, space, 1, **options)


def test_oversized_requests_are_refused(morphling, refused):
    for count in (-1, 2**31 - 1):
        with refused("required_sampling"):
            morphling.suggest("BayesianOpt", LINE, count)
    with refused("existing_results"):
        morphling.suggest("BayesianOpt", LINE, 1, [({}, 1)] * 20_001)
    with refused("points of this length"):
        morphling.suggest("grid", {**LINE, "long": ["x" * 2**20]}, 100)


def test_a_long_search_delays_no_other_kind_of_call_and_ends_with_its_caller(
    morphling, channel, refused
):
    space = {f"p{n}": [str(value) for value in range(50)] for n in range(60)}
    results = [(point, n) for n, point in enumerate(morphling.suggest("random", space, 100))]
    slow = morphling.get.future(morphling.request("BayesianOpt", space, 1000, results), TIMEOUT)
    for _ in range(20):
        assert is_serving(channel, "algorithm.probe")
        assert len(morphling.suggest("grid", SPACE, 1)) == 1
        with refused("algorithm_name"):
            morphling.suggest("annealing", SPACE, 1)
    assert slow.cancel(), "the search should still have been running"
    assert len(morphling.suggest("BayesianOpt", SPACE, 1)) == 1


def test_bytes_that_are_no_request_are_refused(morphling):
    with pytest.raises(grpc.RpcError) as caught:
        morphling.get(b"\x12\xff", timeout=TIMEOUT)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
