"""What the engine adds to a trial, over starting its command directly, and the service's size."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import pairwise

import psutil

import trimtab
from tests.support.stack import Stack

_TRIALS = 40
_COMMAND = ("sh", "-c", "echo y=$(( {a} * (40 - {a}) + {b} ))")
_PARAMS = {"a": "1..32", "b": "1..16"}


def _direct_ms() -> float:
    words = [word.replace("{a}", "1").replace("{b}", "1") for word in _COMMAND]
    times = []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        subprocess.run(words, capture_output=True, check=True)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def _cpu_seconds(service: psutil.Process) -> float:
    """With that of its descendants, living or not."""
    total = 0.0
    for process in (service, *service.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def _search(client: "trimtab.Client", service: psutil.Process, algorithm: str) -> dict[str, float]:
    """From the start of one trial to the start of the next, with a client following them."""
    before = _cpu_seconds(service)
    experiment = client.tune(
        _COMMAND, _PARAMS, maximize="y", trials=_TRIALS, algorithm=algorithm, confirmations=0
    )
    starts = [trial.started_at for trial in experiment.trials if trial.started_at]
    cycle = 1000 * statistics.median((b - a).total_seconds() for a, b in pairwise(starts))
    direct = _direct_ms()
    return {
        "direct_ms": direct,
        "added_ms": cycle - direct,
        "cpu_ms": 1000 * (_cpu_seconds(service) - before) / _TRIALS,
    }


def measure() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        service = psutil.Process(stack.process("optimizer-service")["pid"])
        # The first search imports Optuna.
        client.tune(["echo", "y={c}"], {"c": "1..4"}, maximize="y")
        figures = {
            "BayesianOpt, cold": _search(client, service, "BayesianOpt"),
            "grid": _search(client, service, "grid"),
            "BayesianOpt, warm": _search(client, service, "BayesianOpt"),
        }
        client.export_experiment(client.experiments()[0].name, "optuna")
        return {**figures, "service": {"resident_mb": service.memory_info().rss / 1e6}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    figures = measure()
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, row in figures.items():
        print(f"{name:18}", *(f"{key} {value:6.1f}" for key, value in row.items()), sep="  ")


if __name__ == "__main__":
    main()
