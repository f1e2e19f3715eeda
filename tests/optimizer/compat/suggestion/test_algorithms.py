import asyncio
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.waiting import PATIENCE_SECONDS, wait_for
from trimtab.errors import OverloadedError
from trimtab_search.search import suggest
from trimtab_optimizer.compat.suggestion.parameters import Choices, Interval, Steps
from trimtab_optimizer.compat.suggestion.problem import Problem, Space, Trial
from trimtab_optimizer.compat.suggestion.settings import Algorithm, Settings
from trimtab_optimizer.compat.suggestion.workers import Worker


def problem(algorithm, parameters, count, trials=()):
    space = Space(parameters, algorithm, "parameters")
    return Problem(space, Settings(algorithm, seed=0), trials, count, issued=len(trials))


@st.composite
def steps(draw):
    low = Decimal(draw(st.integers(-1000, 1000))).scaleb(draw(st.integers(-12, 6)))
    step = Decimal(draw(st.integers(1, 1000))).scaleb(draw(st.integers(-12, 6)))
    high = low + step * draw(st.integers(0, 7))
    return Steps(
        "x", low, high, step, log=low > 0 and draw(st.booleans()), bell=draw(st.booleans())
    )


@settings(max_examples=150)
@given(st.sampled_from(Algorithm), steps(), st.lists(st.text(max_size=2), min_size=1, max_size=3))
def test_two_calls_cover_any_small_space_exactly(algorithm, stepped, texts):
    parameters = [stepped, Choices("y", texts)]
    size = stepped.size * len(set(texts))
    first = suggest(problem(algorithm, parameters, size // 2))
    trials = [Trial.finished(point, n, maximize=False) for n, point in enumerate(first)]
    second = suggest(problem(algorithm, parameters, size - len(first), trials))
    whole = [
        (str(stepped.low + n * stepped.step), y) for n in range(stepped.size) for y in {*texts}
    ]
    assert sorted((Decimal(x), y) for x, y in first + second) == sorted(
        (Decimal(x), y) for x, y in whole
    )


@pytest.mark.parametrize("algorithm", [each for each in Algorithm if each.learns])
def test_a_long_history_that_no_algorithm_drew_is_survived(algorithm):
    parameters = [Interval(name, 0, 1, log=False, bell=False) for name in "xy"]
    points = [("0.5", "0.5")] * 1100 + [("0.0", "1.0"), ("1.0", "0.0")] * 50
    trials = [Trial.finished(point, n % 7, maximize=True) for n, point in enumerate(points)]
    chosen = suggest(problem(algorithm, parameters, 3, trials))
    assert len({*chosen} - {*points}) == 3
    assert all(0 <= float(value) <= 1 for point in chosen for value in point)


def test_a_search_that_runs_out_of_time_still_answers_in_full():
    parameters = [Choices("x", [str(n) for n in range(50)])]
    clock = iter(range(1000))
    points = suggest(problem(Algorithm.BAYESIAN, parameters, 50), lambda: next(clock) > 3)
    assert len(set(points)) == 50
    assert next(clock) == 5, "the model should not have been asked again"


async def test_a_worker_refuses_a_long_queue_and_hurries_when_its_caller_leaves():
    worker = Worker("test", queue_length=2, seconds=10 * PATIENCE_SECONDS)
    started, hurried = threading.Event(), threading.Event()

    def work(hurry):
        started.set()
        wait_for(hurry)
        hurried.set()

    first = asyncio.create_task(worker.run(work))
    second = asyncio.create_task(worker.run(lambda hurry: hurry()))
    assert await asyncio.to_thread(started.wait, PATIENCE_SECONDS)
    with pytest.raises(OverloadedError):
        await worker.run(work)
    first.cancel()
    assert await second is False
    assert hurried.is_set()
    await worker.close()


def test_serving_imports_no_search_library():
    script = "import sys, trimtab_optimizer.compat.suggestion; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"optuna", "scipy", "cmaes"} & set(modules)
