"""What programs print and what people type, through `trimtab parse` and `trimtab tune`."""

import json
import math
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, NamedTuple

from conformance import Case
from tests.support.stack import Stack

Listed = dict[str, Any]

_GRID = ("--algorithm", "grid", "--json")
_REMARKS = ("message", "notes", "warnings")


class _Outcome(NamedTuple):
    done: CompletedProcess[str]
    # What the command printed as JSON, if anything.
    document: Any
    is_refused: bool
    # What the keys of `expect` other than the two patterns are compared with.
    facts: dict[str, Any]


def cases(folder: Path) -> Iterator[Case]:
    listing = folder / "output" / "cases.json"
    if not listing.exists():
        return
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack:
        for case in json.loads(listing.read_bytes()):
            yield Case(case["id"], partial(_check, stack, listing.parent.absolute(), case))


def _check(stack: Stack, folder: Path, case: Listed) -> None:
    outcome = {"parse": _parse, "tune": _tune, "param": _param}[case["use"]](stack, folder, case)
    if not any(_holds(outcome, expected) for expected in case["expect"]):
        raise AssertionError(
            f"expected one of {case['expect']}, found {outcome.facts}: {outcome.done.stderr[-600:]}"
        )


def _parse(stack: Stack, folder: Path, case: Listed) -> _Outcome:
    with (folder / case["log"]).open("rb") as log:
        done = stack.cli("parse", "--parser", case["parser"], "--json", "-", stdin=log, status=None)
    result = json.loads(done.stdout or "{}")
    facts = {"value": result.get("value"), "holds": list(_numbers(result.get("values")))}
    return _Outcome(done, result, done.returncode != 0, facts)


def _tune(stack: Stack, folder: Path, case: Listed) -> _Outcome:
    # A shell's own `printf` leaves less time between two writes than any program that it starts.
    pause = "; " if case.get("rush") else "; sleep 0.1; "
    branches = [
        f"{shlex.quote(name)}) "
        + pause.join(_write(stream, (folder / file).read_bytes()) for stream, file in pieces)
        for name, pieces in case["trials"].items()
    ]
    done = stack.cli(
        *("tune", *_GRID, f"--{case['goal']}", case["metric"]),
        *("--param", f"trial={','.join(case['trials'])}"),
        *(("--repeats", "20") if case.get("rush") else ()),
        *("--", "sh", "-c", f'case "$1" in {";; ".join(branches)};; esac', "sh", "{trial}"),
        status=None,
    )
    result = json.loads(done.stdout or "{}")
    failed = any(trial["state"] == "failed" for trial in result.get("trials", ()))
    best = result.get("best") or {"metrics": {}, "values": {}}
    facts = {
        "value": best["metrics"].get(case["metric"]),
        "best": None if failed else best["values"].get("trial"),
    }
    return _Outcome(done, result, failed or done.returncode != 0, facts)


def _write(stream: str, data: bytes) -> str:
    escaped = "".join(f"\\{byte:03o}" for byte in data)
    return f"printf '{escaped}'" + (" >&2" if stream == "stderr" else "")


def _param(stack: Stack, folder: Path, case: Listed) -> _Outcome:
    name = case["param"].partition("=")[0]
    with tempfile.TemporaryDirectory() as calls:
        record = 'for word; do printf "%s\\0" "$word"; done > "$(mktemp -p "$0")"; echo score=1'
        done = stack.cli(
            *("tune", *_GRID, "--maximize", "score", "--param", case["param"]),
            *("--", "sh", "-c", record, calls, f"{{{name}}}"),
            status=None,
        )
        got = {tuple(file.read_text().split("\0")[:-1]) for file in Path(calls).iterdir()}
    facts = {"arguments": sorted(map(list, got))}
    return _Outcome(done, json.loads(done.stdout or "{}"), done.returncode != 0 and not got, facts)


def _holds(outcome: _Outcome, expected: Listed) -> bool:
    said = "\n".join([outcome.done.stderr, *_remarks(outcome.document)])
    found = outcome.facts
    close = partial(math.isclose, rel_tol=expected.get("within", 1e-6))
    checks: dict[str, Callable[[Any], object]] = {
        "within": lambda _: True,
        "value": lambda value: found["value"] is not None and close(found["value"], value),
        "holds": lambda values: all(any(close(n, v) for n in found["holds"]) for v in values),
        "best": lambda name: found["best"] == name,
        "arguments": lambda lists: found["arguments"] == sorted(lists),
        "refused": lambda pattern: outcome.is_refused and re.search(pattern, said, re.IGNORECASE),
        "says": lambda pattern: re.search(pattern, said, re.IGNORECASE),
    }
    return all(checks[key](value) for key, value in expected.items())


def _numbers(node: Any) -> Iterator[float]:
    if isinstance(node, int | float):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _numbers(child)


def _remarks(node: Any, key: str = "") -> Iterator[str]:
    if isinstance(node, str) and key in _REMARKS:
        yield node
    elif isinstance(node, dict):
        for name, child in node.items():
            yield from _remarks(child, name)
    elif isinstance(node, list):
        for child in node:
            yield from _remarks(child, key)
