"""What being watched costs a real job, beside TraceML: step time, losses, start and end.

A plain and a watched copy of one job take short turns, so that the machine's drift falls on both.
A copy and its watcher are frozen outside their turn. That errs against the watcher, whose timers
run on and which may take the pauses for a slowdown and look closer. Two processes of one script
differ, so each fresh set of copies counts as one observation.

Those copies are young, and a young job is watched most closely. So one more job, on every core,
runs until it is at rest. The kernel's accounts then say what each part of Trimtab takes.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks.diagnosis import diagnose
from benchmarks.harness import traceml
from benchmarks.harness.at_rest import shares_of_a_core
from benchmarks.harness.cases import ENVIRONMENT, script
from benchmarks.harness.turns import cpu_seconds, family, started
from tests.support.stack import TRIMTAB, Stack

Json = dict[str, Any]


def command(
    tool: str, path: str, arguments: Sequence[str], out: Path, options: argparse.Namespace
) -> list[str]:
    if tool == "traceml":
        return traceml.command(options.traceml, path, out, arguments)
    watcher = [TRIMTAB, "run", "--name", out.name, *options.run_flag, "--"]
    return [*(watcher if tool == "trimtab" else []), options.python, path, *arguments]


def measure_set(
    stack: Stack, folder: Path, threads: int, number: int, options: argparse.Namespace
) -> dict[str, Json]:
    """One fresh copy for each tool, and the totals of their turns."""
    tools = options.tools
    env = ENVIRONMENT | {"OMP_NUM_THREADS": str(threads), "PYTHONHASHSEED": str(number)}
    services = family(json.loads((stack.home / "run/state.json").read_text())["pid"])
    with ExitStack() as alive:
        copies = {}
        for tool in tools[number % len(tools) :] + tools[: number % len(tools)]:
            out = folder / f"{tool}-{threads}-{number}"
            flags = ["--out", str(out), "--turns", "--threads", str(threads), "--seed", str(number)]
            words = command(tool, script(options.job), flags, out, options)
            copies[tool] = alive.enter_context(started(stack, words, out, env))
        for copy in copies.values():
            copy.warm_up()
        # Only now does each have the machine to itself, and show its real pace.
        pace = min(copy.take_turn(5) / 5 for copy in copies.values())
        steps = max(1, round(options.turn_seconds / pace))
        totals: dict[str, Json] = {
            tool: {"steps": steps * options.rounds, "seconds": 0.0, "services_cpu": 0.0}
            for tool in tools
        }
        used = {tool: cpu_seconds(copy.watchers) for tool, copy in copies.items()}
        for turn in range(options.rounds):
            # There and back again, which cancels a steady drift.
            for tool in list(copies)[:: -1 if turn % 2 else 1]:
                before = cpu_seconds(services)
                totals[tool]["seconds"] += copies[tool].take_turn(steps)
                totals[tool]["services_cpu"] += cpu_seconds(services) - before
        for tool, copy in copies.items():
            totals[tool]["watcher_cpu"] = cpu_seconds(copy.watchers) - used[tool]
            totals[tool]["end_seconds"] = copy.finish()
            totals[tool]["same_losses"] = copy.losses() == copies["plain"].losses()
    findings = diagnose(stack, copies["trimtab"].out.name).get("findings", [])
    totals["trimtab"]["causes"] = [each["cause"] for each in findings]
    return totals


def compare(tool: str, sets: Sequence[dict[str, Json]]) -> Json:
    def total(of: str, key: str) -> float:
        return float(sum(each[of][key] for each in sets))

    logs = [math.log(each[tool]["seconds"] / each["plain"]["seconds"]) for each in sets]
    mean = statistics.fmean(logs)
    margin = stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return {
        "ratio": math.exp(mean),
        "interval": [math.exp(mean - margin), math.exp(mean + margin)],
        "ratios": [math.exp(each) for each in logs],
        "plain_step_seconds": total("plain", "seconds") / total("plain", "steps"),
        "watcher_cores": total(tool, "watcher_cpu") / total(tool, "seconds"),
        "services_cores": total(tool, "services_cpu") / total(tool, "seconds"),
        "services_cores_in_plain_turns": total("plain", "services_cpu") / total("plain", "seconds"),
        "same_losses": all(each[tool]["same_losses"] for each in sets),
        "added_after_seconds": statistics.median(
            each[tool]["end_seconds"] - each["plain"]["end_seconds"] for each in sets
        ),
        "causes": sorted({cause for each in sets for cause in each[tool].get("causes", [])}),
    }


def added_before(stack: Stack, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    """The seconds that each tool adds before a script's first line."""
    stamp = folder / "stamp.py"
    stamp.write_text(
        "import sys, time\nnow = time.time()\nprint(now, file=open(sys.argv[1], 'w'), flush=True)\n"
    )
    waits: dict[str, list[float]] = {tool: [] for tool in options.tools}
    for number in range(options.starts):
        for tool in options.tools:
            out = folder / f"start-{tool}-{number}"
            out.mkdir()
            words = command(tool, str(stamp), [str(out / "began")], out, options)
            with (out / "output").open("w") as output:
                began = time.time()
                with stack.spawn(*words, cwd=out, stdout=output, stderr=output) as process:
                    process.wait(120)
            waits[tool].append(float((out / "began").read_text()) - began)
    plain = statistics.median(waits.pop("plain"))
    return {tool: statistics.median(each) - plain for tool, each in waits.items()}


def at_rest(stack: Stack, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    """Beside a plain copy, which the idle services hold up too."""
    threads, found = str(max(options.threads)), {}
    services = family(json.loads((stack.home / "run/state.json").read_text())["pid"])
    for tool, settle in (("plain", 15), ("trimtab", options.settle_seconds)):
        out = folder / f"{tool}-at-rest"
        flags = ["--out", str(out), "--threads", threads, "--seconds", "86400"]
        words = command(tool, script(options.job), flags, out, options)
        env = ENVIRONMENT | {"OMP_NUM_THREADS": threads}
        found[tool] = shares_of_a_core(stack, words, env, services, settle, options.rest_seconds)
    return {name: share - found["plain"][name] for name, share in found["trimtab"].items()}


def measure(options: argparse.Namespace) -> Json:
    with (
        tempfile.TemporaryDirectory(prefix="trimtab-") as name,
        Stack(Path(name) / "home", TRIMTAB_AUTO_TRACE="on") as stack,
    ):
        folder, by_threads = Path(name), {}
        before = added_before(stack, folder, options)
        for threads in options.threads:
            sets = []
            for number in range(options.sets):
                sets.append(measure_set(stack, folder, threads, number, options))
                seconds = ", ".join(f"{t} {v['seconds']:.2f} s" for t, v in sets[-1].items())
                print(f"threads {threads}, set {number + 1}: {seconds}", file=sys.stderr)
            by_threads[threads] = {tool: compare(tool, sets) for tool in options.tools[1:]}
        rest = at_rest(stack, folder, options) if options.rest_seconds else {}
    return {
        "job": options.job,
        "added_before_seconds": before,
        "by_threads": by_threads,
        "at_rest": rest,
    }


def show(result: Json) -> None:
    print(
        f"{'tool':<9}{'threads':>8}{'step':>8}{'added':>8}{'95% interval':>19}{'watcher':>9}"
        f"{'services':>10}{'losses':>8}{'before':>9}{'after':>9}"
    )
    causes, widest = set(), 0.0
    for threads, rows in result["by_threads"].items():
        for tool, row in rows.items():
            interval = " to ".join(f"{end - 1:+.1%}" for end in row["interval"])
            print(
                f"{tool:<9}{threads:>8}{1000 * row['plain_step_seconds']:>5.0f} ms"
                f"{row['ratio'] - 1:>+8.1%}{interval:>19}{row['watcher_cores']:>9.1%}"
                f"{row['services_cores']:>10.1%}{'same' if row['same_losses'] else 'DIFFER':>8}"
                f"{result['added_before_seconds'][tool]:>7.2f} s"
                f"{row['added_after_seconds']:>7.2f} s"
            )
            causes |= set(row["causes"])
            widest = max(widest, row["interval"][1] - row["ratio"])
    print("\nWatcher and services: the share of a core that they used during that tool's turns.")
    if result["at_rest"]:
        parts = ", ".join(f"{name} {share:+.2%}" for name, share in result["at_rest"].items())
        print(f"At rest, as shares of one core: {parts.replace('_', ' ')}.")
    if widest > 0.01:
        print("An interval is wider than 1% each way. Use a quieter machine, or more --sets.")
    if causes:
        print(f"Trimtab had findings ({', '.join(sorted(causes))}), so it was not at rest.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, absolute = parser.add_argument, os.path.abspath
    every_core = len(os.sched_getaffinity(0))
    add("--python", type=absolute, default=".venv-frameworks/bin/python")
    add("--traceml", type=absolute, metavar="PYTHON", help="one with TraceML and the frameworks")
    add("--job", choices=("torch", "lightning", "infer"), help="torch, or with TraceML lightning")
    add("--threads", type=int, nargs="+", default=sorted({1, every_core}))
    add("--sets", type=int, default=5, help="how many fresh sets of copies")
    add("--rounds", type=int, default=16, help="how many turns each copy takes")
    add("--turn-seconds", type=float, default=0.5)
    add("--settle-seconds", type=float, default=130, help="how long until a job is at rest")
    add("--rest-seconds", type=float, default=60, help="how long to measure it then; 0 skips that")
    add("--starts", type=int, default=7, help="how often to time the start")
    add("--control", action="store_true", help="add a second plain copy, which should show 0%%")
    add("--run-flag", action="append", default=[], help="such as --run-flag=--no-auto-trace")
    add("--json", action="store_true")
    options = parser.parse_args()
    options.job = options.job or ("lightning" if options.traceml else "torch")
    if options.traceml and options.job not in traceml.JOBS:
        parser.error("TraceML does not watch that job unedited; use --job lightning")
    if options.sets < 2:
        parser.error("--sets: an interval needs 2 or more")
    if not Path(options.python).exists():
        parser.error(f"--python: no {options.python}; name a Python that has the frameworks")
    wanted = {"traceml": options.traceml, "control": options.control}
    options.tools = ["plain", "trimtab", *(tool for tool in wanted if wanted[tool])]
    result = measure(options)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
