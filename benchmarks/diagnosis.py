"""Whether the first finding names the culprit in real, unedited jobs, beside TraceML.

The jobs run one at a time on two cores, in a Python that has the frameworks and not the SDK.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import scoring, traceml
from benchmarks.harness.cases import CASES, script
from benchmarks.harness.running import run_case
from benchmarks.harness.scoring import Json
from tests.support.stack import TRIMTAB, Shell, Stack


def diagnose(shell: Shell, *subject: str | Path) -> Json:
    done = shell.cli("diagnose", "--json", *subject, status=None)
    try:
        diagnosis: Json = json.loads(done.stdout)
    except ValueError:
        diagnosis = {}
    if "findings" in diagnosis:
        return diagnosis
    return {"unreadable": " ".join((done.stderr or done.stdout).split())[-200:]}


def keep(folder: Path | None, name: str, content: Json) -> None:
    if folder:
        (folder / name).write_text(json.dumps(content, indent=2))


def under_trimtab(shell: Shell, name: str, out: Path, options: argparse.Namespace) -> Json:
    case, kept = CASES[name], options.keep
    command = [TRIMTAB, "run", "--name", name, "--", *case.program(options.python)]
    command += case.arguments(out, options.seconds, options.seed + list(CASES).index(name))
    expected = case.expected() | run_case(shell, case, command, out, options.seconds)
    diagnosis = diagnose(shell, name)
    keep(kept, f"{name}.expected.json", expected)
    keep(kept, f"{name}.diagnosis.json", diagnosis)
    if kept:
        (kept / f"{name}.json").unlink(missing_ok=True)
        shell.cli("trace", "export", name, "-o", kept / f"{name}.json", status=None)
        for path in (out / "stderr", *out.glob("steps-*.jsonl")):
            shutil.copy(path, kept / f"{name}.{path.name}")
    return {**expected, "trimtab": scoring.score(expected, diagnosis)}


def under_traceml(shell: Shell, name: str, out: Path, options: argparse.Namespace) -> Json:
    case = CASES[name]
    arguments = case.arguments(out, options.seconds, options.seed + list(CASES).index(name))
    command = traceml.command(options.traceml, script(case.job), out, arguments)
    expected = case.expected() | run_case(shell, case, command, out, options.seconds)
    summary = traceml.read_summary(out)
    keep(options.keep, f"{name}.traceml.json", summary)
    if options.keep:
        shutil.copy(out / "stderr", options.keep / f"{name}.traceml.stderr")
    return {**expected, "traceml": traceml.score(expected, summary)}


def measure(names: list[str], options: argparse.Namespace) -> Iterator[Json]:
    with ExitStack() as alive:
        folder = Path(alive.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-")))
        shell = Shell()
        if not options.traceml_only:
            shell = alive.enter_context(Stack(folder / "home", TRIMTAB_AUTO_TRACE="on"))
        # On a larger machine, a rival would find a core of its own.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        for name in names:
            result: Json = {"name": name}
            if options.traceml and CASES[name].job in traceml.JOBS:
                result |= under_traceml(shell, name, folder / "run/traceml", options)
            if not options.traceml_only:
                result |= under_trimtab(shell, name, folder / "run/trimtab", options)
            shutil.rmtree(folder / "run")
            yield result


def replay(names: list[str], folder: Path) -> Iterator[Json]:
    for name in names:
        expected = json.loads((folder / f"{name}.expected.json").read_text())
        diagnosis = diagnose(Shell(), "--file", folder / f"{name}.json")
        result = {"name": name, **expected, "trimtab": scoring.score(expected, diagnosis)}
        if (summary := folder / f"{name}.traceml.json").exists():
            result["traceml"] = traceml.score(expected, json.loads(summary.read_text()))
        yield result


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    # Not resolved: a virtual environment's Python is a link.
    add, absolute = parser.add_argument, os.path.abspath
    add("--python", type=absolute, default=".venv-frameworks/bin/python")
    add("--only", type=re.compile, default="", metavar="PATTERN", help="a regex for runs' names")
    add("--seconds", type=float, default=10.0, help="how long each run steps for")
    add("--seed", type=int, default=0)
    add("--keep", type=Path, metavar="DIR", help="keep each run's export, verdict and right answer")
    add("--replay", type=Path, metavar="DIR", help="score kept exports, and run nothing")
    add("--traceml", type=absolute, metavar="PYTHON", help="one with TraceML and the frameworks")
    add("--traceml-only", action="store_true")
    add("--json", action="store_true")
    options = parser.parse_args()
    names = [name for name in CASES if options.only.search(name)]
    if options.replay:
        names = [name for name in names if (options.replay / f"{name}.expected.json").exists()]
    elif options.traceml_only:
        names = [name for name in names if CASES[name].job in traceml.JOBS]
        if not options.traceml:
            parser.error("--traceml-only needs --traceml PYTHON")
    elif not Path(options.python).exists():
        parser.error(f"--python: no {options.python}; name a Python that has the frameworks")
    if not names:
        parser.error(f"no run is chosen; their names are like {next(iter(CASES))}")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    return options, names


def main() -> None:
    options, names = parse_options()
    runs = []
    for each in replay(names, options.replay) if options.replay else measure(names, options):
        print(scoring.line(each), file=sys.stderr if options.json else sys.stdout, flush=True)
        runs.append(each)
    result = scoring.summarise(runs)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        scoring.show(result)


if __name__ == "__main__":
    main()
