import math
import pickle

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from trimtab_optimizer import TransferSampler

SPACE = {
    "batch": CategoricalDistribution([1, 2, 4, 8, 16]),
    "threads": IntDistribution(1, 4),
    "mode": CategoricalDistribution(["sync", "async"]),
}


def run(study, space, objective, trials):
    for _ in range(trials):
        trial = study.ask(space)
        value = objective(**trial.params)
        study.tell(trial, value, optuna.trial.TrialState.FAIL if value is None else None)
    return study


def rate(batch, threads, mode):
    return None if batch * threads > 32 else batch * threads**0.5 + (mode == "async")


def test_a_grid_is_spent_before_anything_repeats():
    study = optuna.create_study(sampler=TransferSampler(SPACE, seed=0), direction="maximize")
    run(study, SPACE, rate, 42)
    assert len({tuple(trial.params.values()) for trial in study.trials[:40]}) == 40


@pytest.mark.parametrize("warm", [False, True])
def test_finds_the_minimum_of_a_continuous_bowl(warm):
    space = {"x": FloatDistribution(-5, 5), "y": FloatDistribution(1e-3, 10, log=True)}

    def bowl(x, y):
        return (x - 1) ** 2 + math.log10(y) ** 2

    history = [run(optuna.create_study(), space, bowl, 20)] if warm else []
    sampler = pickle.loads(pickle.dumps(TransferSampler(space, history, seed=0)))
    assert run(optuna.create_study(sampler=sampler), space, bowl, 30).best_value < 0.3
