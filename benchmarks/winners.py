"""How often a search claims a gain that is not there, and how often it finds one that is.

Usage: python -m benchmarks.winners [--searches N] [--first-seed N] [--algorithm NAME] [--json].
The real plan runs with default settings and a baseline, and each run draws from N(mean, 10).
"""

import argparse
import asyncio
import json
import random
from collections.abc import Callable
from statistics import fmean

from tests.support.searching import experiment_of, search

_NOISE = 10
# The true mean of configuration x, from 1 to 20. The baseline is 1.
CASES: dict[str, Callable[[int], float]] = {
    "pure noise": lambda _: 100,
    "one is 30% better": lambda x: 130 if x == 13 else 100,
    "all are 30% better": lambda x: 100 if x == 1 else 130,
    "a slope up to 30%": lambda x: 100 + 30 * (x - 1) / 19,
}


async def figures_of(case: str, seeds: range, algorithm: str = "") -> dict[str, float]:
    truth, rows = CASES[case], []
    for seed in seeds:
        rng = random.Random(f"{case}/{seed}")
        experiment = experiment_of(
            {"x": "1..20"}, baseline={"x": "1"}, seed=seed, algorithm=algorithm
        )
        await search(experiment, lambda x, rng=rng: {"y": rng.gauss(truth(int(x)), _NOISE)})
        true_mean = truth(int(experiment.best.values["x"]))
        low, high = experiment.confirmation.interval
        rows.append(
            {
                "gain claimed": experiment.gain.verdict == "gain",
                "reported / true": experiment.best.metrics["y"] / true_mean,
                "interval holds": low <= true_mean <= high,
                "tie reported": bool(experiment.confirmation.tied),
                "further runs": sum(len(trial.runs) - 1 for trial in experiment.trials),
            }
        )
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--algorithm", default="")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.searches)
    found = {case: asyncio.run(figures_of(case, seeds, options.algorithm)) for case in CASES}
    if options.json:
        print(json.dumps(found, indent=2))
        return
    for case, figures in found.items():
        print(f"{case}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
