"""What leaving out hopeless runs saves, and whether it costs a search its winner.

Usage: python -m benchmarks.early_stopping [--searches N] [--model MODEL.gguf]. Each search is made
with and without it. The repeats are simulated through the real plan, on the same noise. The timed
runs are real, and with a model so is the load of a llama.cpp server that has too few slots.
"""

import argparse
import asyncio
import random
import tempfile
from statistics import fmean

from tests.support.llama import llama_server
from tests.support.searching import experiment_of, search
from tests.support.stack import TRIMTAB, Stack
from trimtab_protos.trimtab.optimizer.v1 import Command

_NOISES = (0.03, 0.1, 0.2)
# Each takes 1.5 times as long as the one before, as a batch size or a thread count may make it.
_SECONDS = [f"{0.2 * 1.5**step:.2f}" for step in range(12)]


async def _repeated(seed: int, noise: float, *, finish_hopeless: bool) -> tuple[int, str]:
    """The runs and the winner of a search of 20 configurations, with means from 52.5 to 100."""
    streams = {str(x): random.Random(f"{seed}/{x}") for x in range(1, 21)}
    experiment = experiment_of(
        {"x": "1..20"},
        seed=seed,
        algorithm="random",
        repeats=5,
        command=Command(["simulated"]),
        finish_hopeless=finish_hopeless,
    )
    await search(experiment, lambda x: {"y": (50 + 2.5 * int(x)) * streams[x].gauss(1, noise)})
    return sum(len(trial.runs) for trial in experiment.trials), experiment.best.values["x"]


def repeats(searches: int) -> None:
    for noise in _NOISES:
        cut, full = (
            [asyncio.run(_repeated(n, noise, finish_hopeless=finish)) for n in range(searches)]
            for finish in (False, True)
        )
        share = fmean(runs for runs, _ in cut) / fmean(runs for runs, _ in full)
        same = sum(one[1] == other[1] for one, other in zip(cut, full, strict=True))
        print(
            f"5 repeats, {noise:.0%} noise: {share:.2f} of the runs, {same}/{searches} same winner"
        )


def timed() -> None:
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        cut, full = (
            client.tune(
                ["sleep", "{seconds}"],
                {"seconds": _SECONDS},
                minimize="wall_seconds",
                seed=0,
                cold_start=True,
                algorithm="random",
                finish_hopeless=finish,
            )
            for finish in (False, True)
        )
    print(
        f"least wall_seconds: {cut.seconds:.0f} s against {full.seconds:.0f} s, "
        f"{cut.counts.killed} of {len(cut.trials)} trials stopped, "
        f"{'the same' if cut.best.values == full.best.values else 'another'} winner"
    )


def loaded(model: str) -> None:
    load = "--api openai --concurrency 4 --prompt-tokens 64 --output-tokens 16"
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        cut, full = (
            client.tune(
                [TRIMTAB, "load", "http://127.0.0.1:{port}", *load.split()],
                {"slots": "1"},
                serve=[
                    llama_server(),
                    "-m",
                    model,
                    "--port",
                    "{port}",
                    "-t",
                    "1",
                    "-np",
                    "{slots}",
                ],
                maximize="output_tokens_per_second",
                limits="ttft_p95_ms<=500",
                finish_hopeless=finish,
            )
            .trials[0]
            .runs[0]
            for finish in (False, True)
        )
    print(
        f"a load far over its limit: {cut.seconds:.0f} s against {full.seconds:.0f} s, "
        f"ttft_p95_ms {cut.metrics['ttft_p95_ms']:.0f} against {full.metrics['ttft_p95_ms']:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=50)
    parser.add_argument("--model")
    options = parser.parse_args()
    repeats(options.searches)
    timed()
    if options.model:
        loaded(options.model)


if __name__ == "__main__":
    main()
