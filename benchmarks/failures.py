"""Whether Trimtab says why real, unedited jobs crash, hang, leak or are killed.

It uses default settings and only the CLI. The jobs mostly wait, so they run side by side.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.harness.failing import CASES, Failing
from benchmarks.harness.scoring import Json, functions
from benchmarks.harness.watching import Watcher
from tests.support.stack import Stack

# A busy machine really does slow a healthy job down, so only these count as accusing it.
_ACCUSATIONS = {"crash", "out_of_memory", "preempted", "interrupted", "hang", "memory_growth"}
_HANG_SECONDS = 120


def score(case: Failing, seen: Json) -> Json:
    """A hang is judged by what was said while it lasted, and must still come first afterwards."""
    final = seen["final"].get("findings", [])
    announced, causes = seen["announced_after"], [each["cause"] for each in final]
    if not case.cause:
        wrong = sorted(_ACCUSATIONS & {*causes, *announced})
        wrong += [f"status {seen['status']}"] * bool(seen["status"])
        return {"right": not wrong, "said": ", ".join(wrong) or "nothing"}
    findings = (seen["live"] or {}).get("findings", []) if case.cause == "hang" else final
    first = findings[0] if findings else {"cause": "nothing", "ranks": []}
    is_told = announced.get("memory_growth", float("inf")) < seen["ended_after"] - 2
    checks = {
        "cause": first["cause"] == case.cause and causes[:1] == [case.cause],
        "rank": case.world == 1 or case.rank is None or first["ranks"] == [case.rank],
        "function": not case.function or functions(first)[:1] == [case.function],
        "growth": ("memory_growth" in causes) == case.leaks and (is_told or not case.is_told_live),
    }
    said = f"{first['cause']} {first['ranks']} {' < '.join(functions(first)[:2])}".strip()
    wrong = [name for name, is_right in checks.items() if not is_right]
    return {
        "right": not wrong,
        "checks": checks,
        "said": said + f"; wrong: {', '.join(wrong)}" * bool(wrong),
        "reported_after": announced.get(case.cause) if case.is_long or case.is_told_live else None,
    }


def measure(names: Sequence[str], options: argparse.Namespace) -> Iterator[Json]:
    with (
        tempfile.TemporaryDirectory(prefix="trimtab-") as scratch,
        Stack(Path(scratch, "home"), TRIMTAB_AUTO_TRACE="on") as stack,
    ):
        watcher = Watcher(stack, options.python, options.keep or Path(scratch, "jobs"))
        with watcher.listening(), ThreadPoolExecutor(options.at_once) as pool:
            longest_first = sorted(names, key=lambda name: not CASES[name].is_long)
            runs = {pool.submit(watcher.watch, name, CASES[name]): name for name in longest_first}
            for run in as_completed(runs):
                name, case = runs[run], CASES[runs[run]]
                (watcher.folder / name / "seen.json").write_text(json.dumps(run.result(), indent=2))
                yield {"name": name, "kind": case.kind, **score(case, run.result())}


def summarise(runs: Sequence[Json]) -> Json:
    faulty = [run for run in runs if "checks" in run]
    named = [run for run in faulty if CASES[run["name"]].function]
    hangs = [run for run in faulty if CASES[run["name"]].cause == "hang"]
    awaited = [run for run in hangs if CASES[run["name"]].world > 1]
    tallies = {
        "cause and rank": [run["checks"]["cause"] and run["checks"]["rank"] for run in faulty],
        "function": [run["checks"]["function"] for run in named],
        "hangs of several ranks reported within two minutes": [
            (run["reported_after"] or float("inf")) <= _HANG_SECONDS for run in awaited
        ],
        "healthy and not accused": [run["right"] for run in runs if "checks" not in run],
    }
    kinds = defaultdict(list)
    for run in runs:
        kinds[run["kind"]].append(run["right"])
    return {
        "totals": {name: [sum(each), len(each)] for name, each in tallies.items()},
        "by_kind": {kind: [sum(each), len(each)] for kind, each in sorted(kinds.items())},
        "runs": list(runs),
    }


def line(run: Json) -> str:
    after = f", after {run['reported_after']:.0f} s" if run.get("reported_after") else ""
    return f"{run['name']:<26}{'right' if run['right'] else 'WRONG'} ({run['said']}{after})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Not resolved: a virtual environment's Python is a link.
    add = parser.add_argument
    add("--python", type=os.path.abspath, default=".venv-frameworks/bin/python")
    add("--only", type=re.compile, default="", metavar="PATTERN", help="a regex for jobs' names")
    add("--at-once", type=int, default=20, help="the most jobs that are alive together")
    add("--keep", type=Path, metavar="DIR", help="a new folder for each job's output and verdicts")
    add("--json", action="store_true")
    options = parser.parse_args()
    names = [name for name in CASES if options.only.search(name)]
    if not names:
        parser.error(f"--only: no job is chosen; their names are like {next(iter(CASES))}")
    if not Path(options.python).exists():
        parser.error(f"--python: no {options.python}; name a Python that has the frameworks")
    if options.keep and any((options.keep / name).exists() for name in names):
        parser.error(f"--keep: {options.keep} holds an earlier run's jobs; name another folder")
    runs = []
    for run in measure(names, options):
        print(line(run), file=sys.stderr if options.json else sys.stdout, flush=True)
        runs.append(run)
    result = summarise(runs)
    if options.json:
        print(json.dumps(result, indent=2))
        return
    for table in (result["by_kind"], result["totals"]):
        print()
        for name, (right, count) in table.items():
            print(f"{name:<52}{right:>3} of {count}")


if __name__ == "__main__":
    main()
