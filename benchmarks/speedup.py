"""What `trimtab speedup` gains on real, unedited jobs, beside a cure by hand and a plain grid.

Every figure but the claim itself comes from the scripts' own stopwatch, on whole runs in
alternating order. A gain is a speedup less 1, and each job counts alike in the mean.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.harness.cases import ENVIRONMENT
from benchmarks.harness.curable import JOBS, Job
from tests.support.stack import Stack

# A point of the grid runs for this share of the job's steps.
_GRID_SHARE = 0.25
_HUNG_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    name: str
    claim: float
    interval: tuple[float, float]
    changes: list[str]
    seconds: float
    grid_choice: str
    grid_seconds: float
    # The baseline's time over that of "tuned", "hand" and "grid", in each round.
    ratios: dict[str, list[float]]

    def speedup(self, way: str) -> float:
        return statistics.geometric_mean(self.ratios.get(way, [1.0]))

    def share_of_hand_gain(self, way: str) -> float:
        """At most 1, so that luck in one job cannot hide a miss in another."""
        return min(1.0, (self.speedup(way) - 1) / (self.speedup("hand") - 1))

    @property
    def is_confirmed(self) -> bool:
        """Whether every round was faster, and the rounds' range meets the claimed interval."""
        rounds, (low, high) = self.ratios["tuned"], self.interval
        return 1 < min(rounds) <= high and max(rounds) >= low

    def __str__(self) -> str:
        claim = "nothing helps"
        if self.changes:
            claim = (
                f"claims {self.claim:.2f} ({self.interval[0]:.2f} to {self.interval[1]:.2f}) "
                f"for {', '.join(self.changes)}, {'' if self.is_confirmed else 'NOT '}confirmed"
            )
        timed = ", ".join(
            f"{way} {self.speedup(way):.2f} ({min(rounds):.2f} to {max(rounds):.2f})"
            for way, rounds in self.ratios.items()
        )
        grid = f"; grid in {self.grid_seconds:.0f} s: {self.grid_choice}" * bool(self.grid_choice)
        return f"{self.name}: in {self.seconds:.0f} s {claim}; stopwatch: {timed or 'none'}{grid}"


class Bench:
    def __init__(self, stack: Stack, options: argparse.Namespace) -> None:
        self._stack, self._options = stack, options

    def measure(self, name: str, job: Job) -> Outcome:
        python, began = self._options.python, time.monotonic()
        command = job.command(python)
        search = self._stack.cli("speedup", "--name", name, "--json", "--", *command)
        seconds, began = time.monotonic() - began, time.monotonic()
        result = json.loads(search.stdout)
        print(search.stderr, result["message"], sep="", file=sys.stderr, flush=True)
        choice = self._search_grid(job) if job.cure and self._options.grid else ""
        grid_seconds = time.monotonic() - began
        ways = {
            "tuned": ["--name", name, "--tuned", "--", *command] if result["changes"] else None,
            "hand": ["--", *job.command(python, job.cure)] if job.cure else None,
            "grid": ["--", *job.command(python, choice)] if choice else None,
        }
        ratios = self._ratios(["--", *command], {k: v for k, v in ways.items() if v})
        changes = [f"{change['setting']}={change['to']}" for change in result["changes"]]
        claim, interval = result["speedup"], result["interval"]
        return Outcome(name, claim, interval, changes, seconds, choice, grid_seconds, ratios)

    def _search_grid(self, job: Job) -> str:
        def time_of(point: str) -> float:
            steps = round(job.steps * _GRID_SHARE)
            return self._stopwatch(["--", *job.command(self._options.python, point, steps)])

        return min(job.grid(), key=time_of)

    def _ratios(self, baseline: list[str], ways: dict[str, list[str]]) -> dict[str, list[float]]:
        ratios: dict[str, list[float]] = {way: [] for way in ways}
        order = [("baseline", baseline), *ways.items()]
        for _ in range(self._options.rounds if ways else 0):
            seconds = {way: self._stopwatch(arguments) for way, arguments in order}
            for way in ways:
                ratios[way].append(seconds["baseline"] / seconds[way])
            order.reverse()
        return ratios

    def _stopwatch(self, arguments: list[str]) -> float:
        # A job that fails only as it shuts down has still been timed.
        done = self._stack.cli("run", *arguments, status=None, timeout=_HUNG_SECONDS)
        assert "--tuned" not in arguments or "--tuned: applying" in done.stderr, done.stderr
        times = re.findall(r'"training_seconds": ([\d.]+)', done.stdout)
        assert times, (arguments, done.stderr)
        return float(times[0])


def summarise(outcomes: list[Outcome], failed: list[str]) -> str:
    """A curable job that could not be measured counts as no gain."""
    curable = [each for each in outcomes if JOBS[each.name].cure]
    claims = [each for each in outcomes if each.changes]
    lines = []
    for way in ("tuned", "grid"):
        if any(way in each.ratios for each in curable):
            shares = [each.share_of_hand_gain(way) for each in curable]
            share = statistics.fmean(shares + [0 for name in failed if JOBS[name].cure])
            lines.append(f"{way}: {share:.0%} of the gain of the cure by hand")
    lines.append(f"claims confirmed: {sum(each.is_confirmed for each in claims)} of {len(claims)}")
    longest = max((each.seconds for each in outcomes), default=0)
    lines.append(f"the longest search took {longest:.0f} s")
    if failed:
        lines.append(f"could not be measured: {', '.join(failed)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # Not resolved: a virtual environment's Python is a link.
    add("--python", type=os.path.abspath, default=".venv-frameworks/bin/python")
    add("--only", type=re.compile, default="", metavar="PATTERN", help="a regex for jobs' names")
    add("--rounds", type=int, default=3, help="whole runs of each kind")
    add("--grid", action=argparse.BooleanOptionalAction, default=True)
    add("--json", action="store_true")
    options = parser.parse_args()
    if not (jobs := {name: job for name, job in JOBS.items() if options.only.search(name)}):
        parser.error(f"no job is chosen; their names are like {next(iter(JOBS))}")
    # The jobs' thread counts and cures are those for two cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    outcomes, failed = [], []
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
        work = Path(folder, "work")
        work.mkdir()
        os.chdir(work)
        with Stack(Path(folder, "home"), **ENVIRONMENT) as stack:
            for name, job in jobs.items():
                try:
                    outcomes.append(outcome := Bench(stack, options).measure(name, job))
                except Exception:
                    # The whole takes an hour, which one job's failure must not throw away.
                    traceback.print_exc()
                    failed.append(name)
                    continue
                print(json.dumps(asdict(outcome)) if options.json else outcome, flush=True)
    print(summarise(outcomes, failed), file=sys.stderr if options.json else sys.stdout)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
