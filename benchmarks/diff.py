"""How often the 10% gate of `trimtab diff` is right about real, unedited jobs.

Each job runs four times as it is, once of them against two busy rivals, and once with each
regression of 20%. Every two runs of a job make a pair, so pairs share runs. Beside the gate is a
plain one, which holds the whole slowdown against the same threshold.
"""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.cases import Case
from benchmarks.harness.regressions import JOBS
from benchmarks.harness.running import run_case
from benchmarks.harness.scoring import Json
from tests.support.stack import TRIMTAB, Stack
from trimtab_analysis.diff import diff_runs, read_summary

_THRESHOLD = 0.1


def runs_of(job: str) -> dict[str, Case]:
    """By the names of their files, in the order in which they run."""
    healthy, *regressions = JOBS[job]
    contended = replace(healthy, fault="rival", rivals=2)
    cases = (healthy, healthy, *regressions, contended, healthy)
    return {f"{job}-{n}-{case.fault or 'healthy'}.json": case for n, case in enumerate(cases)}


def record(jobs: list[str], folder: Path, options: argparse.Namespace) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="trimtab-") as scratch,
        Stack(Path(scratch, "home"), TRIMTAB_AUTO_TRACE="on") as stack,
    ):
        # On a larger machine, a rival would find a core of its own.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        for job in jobs:
            for seed, (file, case) in enumerate(runs_of(job).items()):
                out = Path(scratch, file)
                command = [TRIMTAB, "run", "--name", job, "--", *case.program(options.python)]
                command += case.arguments(out, options.seconds, seed)
                facts = run_case(stack, case, command, out, options.seconds)
                if facts["status"]:
                    sys.exit(f"{file} failed:\n{(out / 'stderr').read_text()}")
                stack.cli("diff", job, "--save", folder / file)
                added = f", {facts['size']:+.0%} by its own clock" if case.size else ""
                print(f"{file}: {facts['seconds']:.0f} s{added}", file=sys.stderr, flush=True)


def pairs_of(job: str, folder: Path) -> Iterator[Json]:
    runs = runs_of(job)
    like = [file for file, case in runs.items() if not case.size]
    regressed = [file for file in runs if file not in like]
    for old, new in (*itertools.combinations(like, 2), *itertools.product(like, regressed)):
        diff = diff_runs(read_summary(folder / old), read_summary(folder / new), _THRESHOLD)
        assert diff.gate is not None
        assert diff.slowdown is not None
        yield {
            "old": old,
            "new": new,
            "function": runs[new].function,
            "first": next((each.function for each in diff.changes), None),
            "slowdown": diff.slowdown,
            "rest": diff.rest_slowdown,
            "fails": not diff.gate.passed,
            "plain_gate_fails": diff.slowdown > 1 + _THRESHOLD,
        }


def summarise(pairs: list[Json]) -> Json:
    def counts(chosen: list[Json]) -> Json:
        gates = {gate: sum(each[gate] for each in chosen) for gate in ("fails", "plain_gate_fails")}
        return {"pairs": len(chosen), **gates}

    regressed = [each for each in pairs if each["function"]]
    named = sum(each["first"] == each["function"] for each in regressed)
    return {
        "like": counts([each for each in pairs if not each["function"]]),
        "regressed": counts(regressed) | {"named_first": named},
        "pairs": pairs,
    }


def show(result: Json) -> None:
    for each in result["pairs"]:
        is_named = each["function"] in (None, each["first"])
        if each["fails"] != bool(each["function"]) or not is_named:
            print(
                f"wrong: {each['old']} {each['new']}: slowdown {each['slowdown']:.2f}, "
                f"rest {each['rest']:.2f}, first {each['first']}"
            )
    for kind in ("like", "regressed"):
        counts = result[kind]
        print(
            f"Of {counts['pairs']} {kind} pairs, the gate fails {counts['fails']}, and a plain "
            f"gate {counts['plain_gate_fails']}."
        )
    print(f"The function is named first in {result['regressed']['named_first']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # Not resolved: a virtual environment's Python is a link.
    add("--python", type=os.path.abspath, default=".venv-frameworks/bin/python")
    add("--only", type=re.compile, default="", metavar="PATTERN", help="a regex for jobs' names")
    add("--seconds", type=float, default=5.0, help="how long each run steps for")
    add("--keep", type=Path, metavar="DIR", help="keep each run's saved summary")
    add("--replay", type=Path, metavar="DIR", help="score kept summaries, and run nothing")
    add("--json", action="store_true")
    options = parser.parse_args()
    if not (jobs := list(filter(options.only.search, JOBS))):
        parser.error(f"no job is chosen; they are {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        folder = (options.replay or options.keep or Path(scratch)).absolute()
        if not options.replay:
            folder.mkdir(parents=True, exist_ok=True)
            record(jobs, folder, options)
        result = summarise([pair for job in jobs for pair in pairs_of(job, folder)])
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
