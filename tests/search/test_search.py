"""What `Search` promises of every registered algorithm."""

import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab_search.algorithms import ALGORITHMS, BAYESIAN, NAMES
from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.search import Search
from trimtab_search.space import Choices, Range, Space

LEARNING = [each.name for each in ALGORITHMS if each.learns]
UNIT = Range(Decimal(0), Decimal(1), None, rounded=False)
PLANE = {"x": UNIT, "y": UNIT}


def search_of(algorithm, dimensions, maximize=(False,), **options):
    return Search(algorithm, Problem(Space.of(dimensions), maximize, seed=0, **options))


def measured(values, *results, **excesses):
    return Observation(values, Outcome.MEASURED, results, excesses)


def points(configurations):
    return [tuple(values.values()) for values in configurations]


@st.composite
def steps(draw):
    low = Decimal(draw(st.integers(-1000, 1000))).scaleb(draw(st.integers(-12, 6)))
    step = Decimal(draw(st.integers(1, 1000))).scaleb(draw(st.integers(-12, 6)))
    high = low + step * draw(st.integers(0, 7))
    return Range(low, high, step, log=low > 0 and draw(st.booleans()), bell=draw(st.booleans()))


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from(NAMES), steps(), st.lists(st.text(max_size=2), min_size=1, max_size=3))
def test_two_calls_cover_any_small_space_exactly(algorithm, stepped, texts):
    dimensions = {"x": stepped, "y": Choices(tuple(dict.fromkeys(texts)))}
    size = stepped.size * len(set(texts))
    first = search_of(algorithm, dimensions).suggest([], size // 2)
    trials = [measured(values, n) for n, values in enumerate(first)]
    second = search_of(algorithm, dimensions).suggest(trials, size - len(first))
    whole = [(stepped.low + n * stepped.step, y) for n in range(stepped.size) for y in {*texts}]
    assert sorted((Decimal(x), y) for x, y in points(first + second)) == sorted(whole)


@pytest.mark.parametrize("algorithm", NAMES)
def test_a_spent_space_gives_no_more(algorithm):
    chosen = search_of(algorithm, {"x": Choices(("a", "b"))}).suggest([], 3)
    assert sorted(points(chosen)) == [("a",), ("b",)]


@pytest.mark.parametrize("algorithm", LEARNING)
def test_a_long_history_that_no_algorithm_drew_is_survived(algorithm):
    tried = [("0.5", "0.5")] * 1100 + [("0.0", "1.0"), ("1.0", "0.0")] * 50
    trials = [measured({"x": x, "y": y}, n % 7) for n, (x, y) in enumerate(tried)]
    chosen = points(search_of(algorithm, PLANE, [True], most_modelled=1000).suggest(trials, 3))
    assert len({*chosen} - {*tried}) == 3
    assert all(0 <= float(value) <= 1 for point in chosen for value in point)


@pytest.mark.parametrize(
    "algorithm", [each.name for each in ALGORITHMS if each.learns and each.takes_several_objectives]
)
def test_several_objectives_are_searched_through_every_outcome(algorithm):
    search, trials = search_of(algorithm, PLANE, [True, False]), []
    for number in range(18):
        (values,) = search.suggest(trials)
        x, y = map(float, values.values())
        outcome = [*Outcome][number % len(Outcome)]
        is_measured = outcome is Outcome.MEASURED
        trials.append(
            measured(values, x, y, ms=x - 0.5) if is_measured else Observation(values, outcome)
        )
    assert len({*points(trial.values for trial in trials)}) == 18


def test_cma_es_replays_a_long_search_to_where_it_was():
    """Far enough for the replay to leave out its first generations."""
    search, trials = search_of("cmaes", PLANE), []
    for _ in range(26):
        trials += [measured(values, float(values["x"])) for values in search.suggest(trials, 50)]
    assert search.suggest(trials, 3) == search_of("cmaes", PLANE).suggest(trials, 3)


def test_a_parameter_with_one_value_does_not_change_what_cma_es_tries():
    def tried(dimensions):
        search, trials = search_of("cmaes", dimensions), []
        for _ in range(20):
            trials += [measured(values, float(values["x"])) for values in search.suggest(trials)]
        return [(trial.values["x"], trial.values["y"]) for trial in trials]

    assert tried({"fixed": Choices(("a",)), **PLANE}) == tried(PLANE)


def test_a_search_that_runs_out_of_time_still_answers_in_full():
    search = search_of(BAYESIAN, {"x": Choices(tuple(map(str, range(50))))})
    clock = iter(range(1000))
    chosen = search.suggest([], 50, out_of_time=lambda: next(clock) > 3)
    assert len({*points(chosen)}) == 50
    assert next(clock) == 5, "the model should not have been asked again"


@pytest.mark.slow
def test_neither_the_optimizer_nor_a_command_imports_a_search_library_to_start():
    script = "import sys, trimtab_optimizer.__main__, trimtab_cli.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "trimtab_optimizer.compat.suggestion" in modules
    assert not {"optuna", "scipy", "cmaes"} & set(modules)
