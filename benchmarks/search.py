"""Replays TransferSampler, random search, TPE and GPSampler on tables of measured configurations.

Usage: python -m benchmarks.search FOLDER [--json]. docs/performance.md describes the method.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

import optuna

from benchmarks.search_replay import (
    METHODS,
    REGRET_CHECKPOINTS,
    TIMED_TRIALS,
    Conditions,
    Replayer,
    Run,
)
from benchmarks.tuning_tables import Task, load_families

Figures = dict[str, float]
_REGRETS = [f"regret_{trials}" for trials in REGRET_CHECKPOINTS]


def task_figures(runs: Sequence[Run]) -> Figures:
    regrets = zip(*(run.regrets for run in runs), strict=True)
    return {
        "trials": median(run.trials for run in runs),
        "reached": fmean(run.reached for run in runs),
        **{name: median(values) for name, values in zip(_REGRETS, regrets, strict=True)},
    }


def joined_figures(parts: Sequence[Figures]) -> Figures:
    return {
        "trials": geometric_mean(part["trials"] for part in parts),
        "reached": fmean(part["reached"] for part in parts),
        **{name: geometric_mean(1 + part[name] for part in parts) - 1 for name in _REGRETS},
    }


def measure(
    families: dict[str, list[Task]],
    methods: Sequence[str],
    seeds: int | None,
    first_seed: int,
    conditions: Conditions,
) -> dict[str, Any]:
    by_family: dict[str, dict[str, Any]] = {method: {} for method in methods}
    timings = {}
    for family, tasks in families.items():
        replayer = Replayer(tasks, conditions)
        for method in methods:
            print(f"{family}: {method}", file=sys.stderr, flush=True)
            chosen = range(first_seed, first_seed + (seeds or METHODS[method].seeds))
            by_task = {
                task.name: task_figures([replayer.run(method, task, seed) for seed in chosen])
                for task in tasks
            }
            by_family[method][family] = {**joined_figures([*by_task.values()]), "tasks": by_task}
        timings[family] = replayer.suggestion_ms(methods, first_seed)
    return {
        "optuna": optuna.__version__,
        "first_seed": first_seed,
        **conditions._asdict(),
        "methods": {
            method: {
                **joined_figures([*by_family[method].values()]),
                "seeds": seeds or METHODS[method].seeds,
                "families": by_family[method],
            }
            for method in methods
        },
        "suggestion_ms": timings,
    }


def render(report: dict[str, Any]) -> str:
    methods, timings = report["methods"], report["suggestion_ms"]
    rows = {
        family: [method["families"][family] for method in methods.values()] for family in timings
    }
    rows["all families"] = list(methods.values())
    trials = {
        name: [f"{cell['trials']:.1f} ({cell['reached']:.0%})" for cell in row]
        for name, row in rows.items()
    }
    regrets = {
        name: [" / ".join(f"{100 * cell[key]:.1f}" for key in _REGRETS) for cell in row]
        for name, row in rows.items()
    }
    times = {
        family: [f"{ms:.2f} ({ms / row['tpe-worst']:.1f}x)" for ms in row.values()]
        for family, row in timings.items()
    }
    checkpoints = " / ".join(map(str, REGRET_CHECKPOINTS))
    timed = [*next(iter(timings.values()))]
    return "\n\n".join(
        [
            "Trials to come within 5% of the best (and the share of runs that did):",
            _table([*methods], trials),
            f"Regret in percent after {checkpoints} trials:",
            _table([*methods], regrets),
            f"CPU milliseconds for a suggestion around trial {TIMED_TRIALS} (and against TPE):",
            _table(timed, times),
        ]
    )


def _table(columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["family", *columns], *([name, *cells] for name, cells in rows.items())]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in lines
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds FAMILY/space.json and FAMILY/TASK.csv")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--method", action="append", choices=METHODS, help="only this; repeatable")
    parser.add_argument("--seeds", type=int, help="runs per task (default: 9; random 101, GP 5)")
    parser.add_argument("--first-seed", type=int, default=0, help="where the seeds start")
    parser.add_argument("--noise", type=float, default=0, help="of a measurement, such as 0.03")
    parser.add_argument("--parallel", type=int, default=1, help="trials that run at once")
    options = parser.parse_args(arguments)
    if not 0 <= options.noise <= 0.2:
        parser.error(f"--noise: {options.noise} is out of range; give a share from 0 to 0.2")
    if options.parallel < 1:
        parser.error(f"--parallel: {options.parallel} is too few; give 1 or more")
    if options.seeds is not None and options.seeds < 1:
        parser.error(f"--seeds: {options.seeds} is too few; give 1 or more")
    try:
        families = load_families(options.folder)
    except KeyError as error:
        parser.error(f"{options.folder}: a space.json or a table lacks {error}; add it")
    except (OSError, ValueError) as error:
        parser.error(f"{options.folder}: {error}")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    methods = [*dict.fromkeys(options.method or METHODS)]
    if "gp-worst" in methods and not find_spec("torch"):
        parser.error("gp-worst needs PyTorch; install it, or choose other methods with --method")
    conditions = Conditions(options.noise, options.parallel)
    report = measure(families, methods, options.seeds, options.first_seed, conditions)
    print(json.dumps(report, indent=2) if options.json else render(report))


if __name__ == "__main__":
    main()
