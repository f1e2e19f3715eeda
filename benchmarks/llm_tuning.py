"""Tunes a real llama.cpp server with the example's command, and checks the winner by itself.

Usage: python -m benchmarks.llm_tuning MODEL.gguf [--checks N] [FLAGS OF trimtab tune], with
llama-server on the PATH. The check uses no service: a shell runs the result's commands, for the
winner and the baseline in turns. It takes minutes, and means nothing on a busy machine.
"""

import argparse
import json
import os
import shlex
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.llama import load_alone
from tests.support.stack import Stack
from trimtab_optimizer.tuning.decisions.commands import serving_lines

_EXAMPLE = Path("examples/llm/llama_cpp.sh")


def measure(model: str, checks: int, flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        with stack.spawn(_EXAMPLE, model, "--name=llama", *flags, stdout=sys.stderr) as tune:
            if tune.wait():
                sys.exit(f"{shlex.join(map(str, tune.args))} named no winner")
        found = client.experiment("llama")
    spec, best = found.spec, found.best
    objective, (limit,) = spec.objectives[0].metric, spec.limits
    lines = {
        "winner": (found.deploy, found.load_command),
        "baseline": serving_lines(spec, found.trials[0], ""),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in lines}
    for _ in range(checks):
        for name, (server, load) in lines.items():
            runs[name].append(load_alone(server, load))
    rates = {name: [run[objective] for run in runs[name]] for name in runs}
    latencies = {name: [run[limit.metric] for run in runs[name]] for name in runs}
    searched = [trial.runs[0] for trial in found.trials if trial.runs]
    return {
        "winner": best.values,
        "reported": {name: best.metrics[name] for name in (objective, limit.metric)},
        "checked": {objective: rates, limit.metric: latencies},
        "checked / reported": statistics.mean(rates["winner"]) / best.metrics[objective],
        "winner / baseline": statistics.mean(rates["winner"]) / statistics.mean(rates["baseline"]),
        "within the limit": statistics.mean(latencies["winner"]) <= limit.bound,
        "seconds": found.seconds,
        "runs": sum(len(trial.runs) for trial in found.trials),
        "seconds of full loads": [r.seconds for r in searched if not r.metrics["stopped_early"]],
        "seconds of stopped loads": [r.seconds for r in searched if r.metrics["stopped_early"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--checks", type=int, default=3)
    options, flags = parser.parse_known_args()
    # The example runs `trimtab`, which must be this environment's.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    figures = measure(options.model, options.checks, flags)
    print(json.dumps(figures, indent=2))
    if not figures["within the limit"]:
        sys.exit("by itself, the winner broke the limit")


if __name__ == "__main__":
    main()
