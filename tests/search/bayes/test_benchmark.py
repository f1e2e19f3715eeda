"""The benchmark, on made-up tables."""

import json

import pytest

from benchmarks.search import joined_figures, main, task_figures
from benchmarks.search_replay import METHODS, Conditions, Replayer, Run
from benchmarks.tuning_tables import load_families


@pytest.fixture
def tables(tmp_path):
    folder = tmp_path / "serving"
    folder.mkdir()
    space = {
        "parameters": [
            {"name": "batch", "type": "discrete", "values": [1, 2, 4, 8, 16, 32]},
            {"name": "mode", "type": "categorical", "values": ["eager", "graph"]},
        ],
        "objective": "rate",
        "direction": "maximize",
        "limits": {"small": {"latency": {"max": 10}}, "large": {"latency": {"max": 10}}},
    }
    (folder / "space.json").write_text(json.dumps(space))
    for task, scale in [("small", 100), ("large", 3)]:
        rows = [
            f"{batch},{mode},{batch},{scale * batch * gain if batch <= 10 else ''}"
            for batch in (1, 2, 4, 8, 16)
            for mode, gain in [("eager", 1), ("graph", 1.25)]
        ]
        (folder / f"{task}.csv").write_text("\n".join(["batch,mode,latency,rate", *rows]))
    return tmp_path


def test_rows_that_are_missing_or_over_a_limit_are_failures(tables):
    task = load_families(tables)["serving"][0]
    regrets = [task.regret((batch, "eager")) for batch in (8, 16, 32)]
    assert regrets == pytest.approx([0.2, 1, 1])
    assert task.excesses[16, "eager"] == {"latency max": 6}


def test_figures_are_medians_over_seeds_and_geometric_means_over_tasks():
    easy = task_figures([Run(1, True, [0, 0]), Run(2, True, [0, 0]), Run(9, True, [1, 0])])
    hard = task_figures([Run(50, False, [0.44, 0.21])])
    assert joined_figures([easy, hard]) == pytest.approx(
        {"trials": 10, "reached": 0.5, "regret_10": 0.2, "regret_20": 0.1}
    )


def test_a_task_is_never_its_own_history(tables):
    task = load_families(tables)["serving"][0]
    alone = Replayer([task], Conditions())
    for seed in range(3):
        assert alone.run("warm-complete", task, seed) == alone.run("cold", task, seed)


def test_noise_and_parallel_trials_reach_the_sampler(tables):
    tasks = load_families(tables)["serving"]

    def runs(**conditions):
        replayer = Replayer(tasks, Conditions(**conditions))
        return [replayer.run("cold", task, seed).trials for task in tasks for seed in range(8)]

    assert runs() == runs()
    assert runs(noise=0.2) != runs() != runs(parallel=4)


def test_reports_each_method_as_json(tables, capsys):
    without_torch = [f"--method={name}" for name in METHODS if name != "gp-worst"]
    main([str(tables), "--json", "--seeds", "2", *without_torch])
    report = json.loads(capsys.readouterr().out)
    methods = report["methods"]
    assert methods["random"]["reached"] == methods["cold"]["reached"] == 1
    assert methods["warm-complete"]["trials"] == 1
    assert {"tpe", "tpe-worst", "warm-20"} < methods.keys()
    assert {"tpe-worst", "cold", "warm-20"} < report["suggestion_ms"]["serving"].keys()


def test_prints_tables(tables, capsys):
    main([str(tables), "--method", "warm-complete", "--seeds", "1"])
    assert "all families 1.0 (100%)" in " ".join(capsys.readouterr().out.split())


def test_a_folder_without_tables_is_bad_input(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])
    assert "found no tables" in capsys.readouterr().err
