"""TransferSampler as a citizen of Optuna."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState, create_trial

from trimtab_optimizer import TransferSampler

GRID = {
    "batch": CategoricalDistribution([8, 1, 4, 2, 16]),
    "threads": IntDistribution(1, 4),
    "mode": CategoricalDistribution(["sync", "async"]),
}
MIXED = {
    "rate": FloatDistribution(1e-5, 1, log=True),
    "offset": FloatDistribution(-3, 3),
    "share": FloatDistribution(-0.3, 0.7, step=0.1),
    "rows": IntDistribution(1, 10**12, log=True),
    "width": IntDistribution(-64, 64, step=16),
    "clip": CategoricalDistribution([None, 1.0, "auto"]),
    "fused": CategoricalDistribution([True, False]),
    "nodes": IntDistribution(2, 2),
    "decay": FloatDistribution(0.5, 0.5),
    "device": CategoricalDistribution(["cpu"]),
}


def new_study(space=GRID, history=(), seed=0, **options):
    return optuna.create_study(sampler=TransferSampler(space, history, seed), **options)


def cost(params):
    return math.sin(sum(value for value in params.values() if isinstance(value, int | float)))


def run(study, space, trials):
    for _ in range(trials):
        trial = study.ask(space)
        if trial.number % 4 == 3:
            study.tell(trial, state=TrialState.FAIL)
        else:
            study.tell(trial, cost(trial.params))
    return study


def distinct(trials):
    return len({tuple(sorted(trial.params.items())) for trial in trials})


def test_a_grid_is_spent_before_anything_repeats_and_the_study_can_go_on():
    study = run(new_study(), GRID, 43)
    assert distinct(study.trials[:40]) == 40


@pytest.mark.parametrize("size", [900, 21_000])
@pytest.mark.slow
def test_the_last_free_points_of_a_large_grid_are_found(size):
    space = {"x": IntDistribution(1, size // 3), "y": IntDistribution(0, 2)}
    free = {(17, 0), (250, 2)}
    study = new_study(space)
    study.add_trials(
        create_trial(params={"x": x, "y": y}, distributions=space, value=x + y)
        for x in range(1, size // 3 + 1)
        for y in range(3)
        if (x, y) not in free
    )
    assert {tuple(study.ask(space).params.values()) for _ in free} == free


def test_stepped_floats_are_tidy_and_not_repeated():
    space = {"share": FloatDistribution(-0.3, 0.7, step=0.1)}
    study = new_study(space)
    study.enqueue_trial({"share": 0.3})
    run(study, space, 11)
    assert sorted(t.params["share"] for t in study.trials) == [n / 10 for n in range(-3, 8)]


def test_every_kind_of_distribution_is_sampled_jointly(monkeypatch):
    monkeypatch.setattr(TransferSampler, "sample_independent", None)
    earlier = run(new_study(MIXED), MIXED, 10)
    study = run(new_study(MIXED, [earlier], seed=1), MIXED, 12)
    assert distinct(study.trials) == 12
    for trial in study.trials:
        create_trial(params=trial.params, distributions=MIXED, value=0)  # Checks each value.
        assert type(trial.params["rows"]) is int
        assert type(trial.params["fused"]) is bool


@pytest.mark.parametrize("finished", [0, 8])
def test_running_trials_are_not_repeated(finished):
    study = run(new_study(), GRID, finished)
    for _ in range(40 - finished):
        study.ask(GRID)
    assert distinct(study.trials) == 40


def test_a_trial_that_has_drawn_only_some_parameters_keeps_its_configuration():
    study = run(new_study(), GRID, 10)
    trials = [study.ask({"mode": GRID["mode"]}) for _ in range(30)]
    for trial in trials:
        trial.suggest_int("threads", 1, 4)
        trial.suggest_categorical("batch", GRID["batch"].choices)
    assert distinct(study.trials) == 40


def test_threads_do_not_repeat_each_other():
    def objective(trial):
        batch = trial.suggest_categorical("batch", GRID["batch"].choices)
        trial.suggest_categorical("mode", GRID["mode"].choices)
        return batch / trial.suggest_int("threads", 1, 4)

    study = new_study()
    study.optimize(objective, n_trials=40, n_jobs=4)
    assert distinct(study.trials) == 40


def test_a_conditional_space_is_not_repeated():
    def objective(trial):
        if trial.suggest_categorical("mode", GRID["mode"].choices) == "sync":
            return trial.suggest_int("threads", 1, 4)
        return trial.suggest_categorical("batch", GRID["batch"].choices)

    study = new_study()
    study.optimize(objective, n_trials=9)
    assert distinct(study.trials) == 9


def test_hyperband_brackets_do_not_repeat_each_other():
    study = new_study(pruner=optuna.pruners.HyperbandPruner(1, 27))
    for _ in range(40):
        trial = study.ask(GRID)
        trial.report(cost(trial.params), 1)
        trial.should_prune()
        study.tell(trial, cost(trial.params))
    assert distinct(study.trials) == 40


def test_one_sampler_serves_several_studies_at_once():
    sampler = TransferSampler(GRID, seed=0)
    studies = [optuna.create_study(sampler=sampler, direction=d) for d in ("minimize", "maximize")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda study: run(study, GRID, 12), studies))
    for study in studies:
        alone = run(new_study(direction=study.direction), GRID, 12)
        assert [t.params for t in study.trials] == [t.params for t in alone.trials]


def test_enqueued_trials_run_and_partial_ones_are_completed_without_repeats():
    study = new_study()
    for _ in range(7):
        study.enqueue_trial({"batch": 4})
    study.enqueue_trial({"batch": 4, "threads": 2, "mode": "sync"})
    run(study, GRID, 40)
    assert all(trial.params["batch"] == 4 for trial in study.trials[:8])
    assert distinct(study.trials) == 40


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_an_enqueued_value_may_lie_outside_the_space():
    study = run(new_study(), GRID, 4)
    study.enqueue_trial({"threads": 9})
    run(study, GRID, 5)
    assert [trial.params["threads"] > 4 for trial in study.trials[4:]] == [True] + [False] * 4


def test_other_parameters_are_drawn_at_random_but_repeatably():
    def extras(seed):
        study = new_study(seed=seed)
        study.optimize(
            lambda t: t.suggest_float("a", 0, 1) + t.suggest_float("b", 0, 1), n_trials=6
        )
        return [value for trial in study.trials for value in trial.params.values()]

    assert len(set(extras(1))) == 12
    assert extras(1) == extras(1) != extras(2)


@pytest.mark.parametrize("space", [GRID, MIXED], ids=["grid", "mixed"])
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_a_rebuilt_or_unpickled_study_continues_as_the_original(space, warm):
    history = [run(new_study(space, seed=5), space, 8)] if warm else []
    original = run(new_study(space, history), space, 15)
    original.ask(space)
    rebuilt = new_study(dict(reversed(space.items())), history)
    rebuilt.add_trials(original.trials)
    unpickled = pickle.loads(pickle.dumps(original))
    endings = [
        [trial.params for trial in run(study, space, 4).trials]
        for study in (original, rebuilt, unpickled)
    ]
    assert endings[0] == endings[1] == endings[2]


def test_a_stored_study_gives_the_same_search_as_one_in_memory(tmp_path):
    stored = run(
        new_study(storage=JournalStorage(JournalFileBackend(str(tmp_path / "log")))), GRID, 7
    )
    assert [t.params for t in stored.trials] == [t.params for t in run(new_study(), GRID, 7).trials]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [[None], [1.0], [0.0], [math.inf, -math.inf, 1], [1e308, -1e308, 0], [1e-320, 1e308, 5]],
    ids=str,
)
def test_degenerate_results_neither_break_nor_stall_the_search(values):
    study = new_study()
    for number in range(14):
        trial, value = study.ask(GRID), values[number % len(values)]
        if value is not None:
            trial.set_constraint("limit", value)
        study.tell(trial, value, TrialState.FAIL if value is None else None)
    assert distinct(study.trials) == 14
    assert distinct(run(new_study(history=[study]), GRID, 6).trials) == 6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([GRID],), TypeError, "search_space: got list; pass a mapping"),
        (({},), ValueError, "search_space: it is empty"),
        (({1: GRID["mode"]},), TypeError, "search_space: the name 1"),
        (({"x": [1, 2]},), TypeError, r"search_space\['x'\].*CategoricalDistribution"),
        (({"x": FloatDistribution(0, math.inf)},), ValueError, "give finite ends"),
        ((GRID, optuna.create_study()), TypeError, "history: got Study; pass a list"),
        ((GRID, ["name"]), TypeError, r"history\[0\]: got str; pass a Study"),
        ((GRID, (), 1.5), TypeError, "seed: 1.5 is not an integer"),
        ((GRID, (), -1), ValueError, "seed: -1 is negative"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        TransferSampler(*arguments)
