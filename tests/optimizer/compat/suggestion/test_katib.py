import itertools
import math
import statistics

import pytest

from tests.optimizer.compat.suggestion import wire
from tests.optimizer.compat.suggestion.wire import DOUBLE, INT, listed, ranged, trial

ALGORITHMS = [
    "random",
    "bayesianoptimization",
    "trimtab",
    "tpe",
    "multivariate-tpe",
    "cmaes",
    "sobol",
]
MIXED = [
    ranged("lr", DOUBLE, "1e-5", "0.1", distribution=wire.LOG_UNIFORM),
    ranged("layers", INT, "-2", "9", "3"),
    ranged("width", INT, "1", "4096", distribution=wire.LOG_NORMAL),
    ranged("fixed", DOUBLE, "0.5", "0.5"),
    listed("optimizer", ["sgd", "adam"]),
    listed("batch", ["32", "64"], wire.DISCRETE),
]
PLANE = [ranged("x", DOUBLE, "0", "1"), ranged("y", DOUBLE, "0", "1")]
SEEDED = {"random_state": "3"}


def values(points, name="x"):
    return [point[name] for point in points]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_points_are_new_and_within_a_mixed_space(katib, algorithm):
    assert katib.validate(algorithm, MIXED, max_trials=100) == b""
    outcomes = itertools.cycle(
        [
            *((0.5, wire.SUCCEEDED), (None, wire.RUNNING), (None, wire.FAILED)),
            *(("unavailable", wire.SUCCEEDED), (0.9, wire.EARLY_STOPPED), (None, wire.KILLED)),
            *((None, wire.CREATED), ("nan", wire.SUCCEEDED), (-1e300, wire.SUCCEEDED)),
        ]
    )
    points, trials = [], []
    for _ in range(4):
        new = katib.suggest(algorithm, MIXED, 7, trials)
        points += new
        trials += [trial(point, *next(outcomes)) for point in new]
    assert len({tuple(point.items()) for point in points}) == 28
    for point in points:
        assert 1e-5 <= float(point["lr"]) <= 0.1
        assert point["layers"] in ("-2", "1", "4", "7")
        assert 1 <= int(point["width"]) <= 4096
        assert point["fixed"] == "0.5"
        assert point["optimizer"] in ("sgd", "adam")
        assert point["batch"] in ("32", "64")


@pytest.mark.parametrize("algorithm", ["grid", *ALGORITHMS])
def test_a_trial_in_any_state_keeps_its_point(katib, refused, algorithm):
    space = [ranged("x", INT, "0", "9")]
    trials = [trial({"x": str(condition)}, 1, condition) for condition in range(8)]
    assert sorted(values(katib.suggest(algorithm, space, 2, trials))) == ["8", "9"]
    with refused("only 2 of the space's 10"):
        katib.suggest(algorithm, space, 3, trials)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (("0.1", "0.3", "0.1"), ["0.1", "0.2", "0.3"]),
        (("1", "2", "0.25"), ["1", "1.25", "1.5", "1.75", "2"]),
        (("100", "109", "5"), ["100", "105"]),
        (("-1e-7", "1E-7", "1e-7"), ["-0.0000001", "0", "0.0000001"]),
    ],
)
def test_steps_are_exact(katib, bounds, expected):
    assert values(katib.suggest("grid", [ranged("x", DOUBLE, *bounds)], len(expected))) == expected


def test_a_value_with_a_rounding_error_is_recognised(katib):
    space = [ranged("x", DOUBLE, "0.3", "0.4", "0.1")]
    assert values(katib.suggest("grid", space, 1, [trial({"x": str(0.1 + 0.2)}, 1)])) == ["0.4"]


@pytest.mark.parametrize("algorithm", ["grid", "sobol", "random"])
def test_trials_that_katib_leaves_out_are_not_repeated(katib, algorithm):
    space = [ranged("x", DOUBLE, "0", "1", "0.0001")]
    first = katib.suggest(algorithm, space, 4, settings=SEEDED)
    second = katib.suggest(algorithm, space, 4, [trial(first[2], 1)], total=8, settings=SEEDED)
    assert len(set(values(first + second))) == 8


def test_a_restart_changes_no_sequence(stack, katib):
    def following(api):
        return [api.suggest(name, PLANE, 3, history[name], settings=SEEDED) for name in history]

    history = {
        algorithm: [
            trial(point, float(point["x"]))
            for point in katib.suggest(algorithm, PLANE, 14, settings=SEEDED)
        ]
        for algorithm in ("sobol", "cmaes")
    }
    before = following(katib)
    stack.kill("optimizer-service")
    with wire.dial(stack, "katib") as channel:
        assert following(wire.Katib(channel)) == before


def test_sobol_stays_even_across_calls(katib):
    points = []
    for count in (3, 5, 8):
        points += katib.suggest("sobol", PLANE, count, [trial(point, 1) for point in points])
    assert len({(int(4 * float(p["x"])), int(4 * float(p["y"]))) for p in points}) == 16


@pytest.mark.parametrize(
    ("distribution", "scale", "share"),
    [
        (wire.UNIFORM, lambda x: x / 1e6, 1 / 3),
        (wire.LOG_UNIFORM, lambda x: math.log10(x) / 6, 1 / 3),
        (wire.NORMAL, lambda x: x / 1e6, 0.68),
        (wire.LOG_NORMAL, lambda x: math.log10(x) / 6, 0.68),
    ],
)
def test_random_values_follow_the_distribution(katib, distribution, scale, share):
    space = [ranged("x", DOUBLE, "1", "1e6", distribution=distribution)]
    drawn = values(katib.suggest("random", space, 1000, settings=SEEDED))
    middle = statistics.mean(1 / 3 < scale(float(x)) < 2 / 3 for x in drawn)
    assert middle == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    ("algorithm", "rounds", "direction"),
    [
        ("bayesianoptimization", 8, wire.MINIMIZE),
        ("tpe", 20, wire.MAXIMIZE),
        ("cmaes", 30, wire.MINIMIZE),
    ],
)
def test_a_stateless_search_closes_in_on_the_optimum(katib, algorithm, rounds, direction):
    trials, distances = [], []
    for _ in range(rounds):
        for point in katib.suggest(
            algorithm, PLANE, 3, trials, direction=direction, settings=SEEDED
        ):
            distances.append(math.dist((float(point["x"]), float(point["y"])), (0.8, 0.15)))
            trials.append(trial(point, distances[-1] * (1 if direction == wire.MINIMIZE else -1)))
    # One random point in thirty is this close, and a search may go on exploring too.
    assert sum(distance < 0.1 for distance in distances[-12:]) >= 4


def test_the_first_points_are_random_for_as_long_as_asked(katib):
    trials = [trial({"x": f"0.{n}", "y": f"0.{n}"}, n) for n in range(10)]
    settings = SEEDED | {"n_initial_points": "12", "base_estimator": "GP"}
    assert katib.validate("bayesianoptimization", PLANE, settings=settings) == b""
    learning = katib.suggest("bayesianoptimization", PLANE, 3, trials, settings=settings)
    random = katib.suggest("random", PLANE, 3, trials, settings=settings)
    assert learning[:2] == random[:2]
    assert learning[2] != random[2]


@pytest.mark.parametrize(
    ("algorithm", "parameter", "words"),
    [
        ("hyperband", PLANE[0], "algorithm_name: 'hyperband' is unknown"),
        ("grid", PLANE[0], "give it a step"),
        ("grid", ranged("x", INT, "0", "1e12"), "values for a grid"),
        ("random", ranged("x", 0, "0", "1"), "parameters[0].parameter_type"),
        ("random", ranged("x", INT, "0.5", "3"), "feasible_space.min"),
        ("random", ranged("x", INT, "3", "2"), "min 3 exceeds max 2"),
        ("random", ranged("x", DOUBLE, "0", ""), "feasible_space.max"),
        ("random", ranged("x", DOUBLE, "nan", "1"), "feasible_space.min"),
        ("random", ranged("x", DOUBLE, "0", "1e999999999"), "feasible_space.max"),
        ("random", ranged("x", DOUBLE, "0", "1", "0"), "feasible_space.step"),
        ("random", ranged("x", DOUBLE, "0", "1", "1e-99"), "feasible_space.step"),
        ("random", ranged("x", DOUBLE, "1", "1.0000000000000002"), "nearly equal"),
        ("random", ranged("x", DOUBLE, "0", "1", distribution=wire.LOG_UNIFORM), "log scale"),
        ("random", ranged("x", DOUBLE, "0", "1", distribution=9), "distribution"),
        ("random", listed("x", []), "feasible_space.list"),
    ],
    ids=itertools.count(),
)
def test_both_methods_refuse_a_bad_experiment(katib, refused, algorithm, parameter, words):
    with refused(words):
        katib.validate(algorithm, [parameter])
    with refused(words):
        katib.suggest(algorithm, [parameter], 1)


def test_validation_refuses_what_would_go_wrong_later(katib, refused):
    with refused("lower it to 2"):
        katib.validate("grid", [listed("x", ["a", "b"])], max_trials=3)
    with refused("'random_sate' is unknown"):
        katib.validate("random", PLANE, settings={"random_sate": "1"})
    with refused("objective.type"):
        katib.validate("tpe", PLANE, direction=0)


def test_oversized_requests_are_refused(katib, refused):
    with refused("current_request_number"):
        katib.suggest("tpe", PLANE, 2**31 - 1)
    with refused("total_request_number"):
        katib.suggest("sobol", PLANE, 1, total=2**31 - 1)
