"""Tunes the example's medium model with and without what was learned on the small one.

It runs real load tests for several minutes a round, and means nothing on a busy machine.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import yaml

import trimtab
from tests.support.stack import Stack
from trimtab_protos.trimtab.optimizer.v1 import Trial

_EXAMPLE = Path("examples/model_server")
_GOOD_SHARE = 0.9


def _search(client: "trimtab.Client", model: str, seed: int, *, cold: bool) -> list[Trial]:
    manifest = yaml.safe_load((_EXAMPLE / f"{model}.yaml").read_text())
    spec = manifest["spec"]
    spec["algorithm"]["algorithmSettings"] = [{"name": "seed", "value": seed}]
    spec["trimtab"] |= {"coldStart": cold, "confirmations": 0, "baseline": None}
    (experiment,) = client.apply(json.dumps(manifest), wait=True)
    if model == "medium":
        # The next search must learn from the small model alone.
        client.delete_experiment(experiment.name)
    figures = " ".join(f"{'/'.join(t.values.values())}={_qps(t):.0f}" for t in experiment.trials)
    print(f"{model}, {'cold' if cold else 'warm'}: qps {figures}", file=sys.stderr, flush=True)
    return experiment.trials


def _qps(trial: Trial) -> float:
    return trial.metrics["qps"] if trial.state == "succeeded" and not trial.broken_limits else 0


def measure(rounds: int) -> dict[str, object]:
    """A search's count is None if it never came that close."""
    searches: dict[str, list[list[Trial]]] = {"warm": [], "cold": []}
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        _search(client, "small", 0, cold=True)
        for seed in range(1, rounds + 1):
            for start, done in searches.items():
                done.append(_search(client, "medium", seed, cold=start == "cold"))
    # A configuration is judged by all its measurements, so that one lucky run decides less.
    rates = defaultdict(list)
    for trial in (trial for done in searches.values() for trials in done for trial in trials):
        rates[frozenset(trial.values.items())].append(_qps(trial))
    rate = {point: statistics.mean(each) for point, each in rates.items()}
    best = max(rate.values())

    def needed(trials: list[Trial]) -> int | None:
        good = (t for t in trials if rate[frozenset(t.values.items())] >= _GOOD_SHARE * best)
        return next((trial.number for trial in good), None)

    figures: dict[str, object] = {"best_qps": round(best)}
    for start, done in searches.items():
        figures[f"{start}_trials"] = [needed(trials) for trials in done]
        figures[f"{start}_best_qps_after"] = {
            count: round(statistics.mean(max(map(_qps, trials[:count])) for trials in done))
            for count in (1, 2, 4, 8, 12)
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    # The manifests run `python` and `trimtab`, which must be this environment's.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    figures = measure(arguments.rounds)
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
