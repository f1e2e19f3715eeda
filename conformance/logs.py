"""Benchmark logs: each gives its expected result, however it was saved and whatever surrounds it.

Where `expected.json` marks a defect and still lists upstream's answer, the correct one is read
from the log here, by other means than the parsers use.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.parsers.disguises import DISGUISES
from trimtab_parsers import NoResultError, Result, find_parser

Expected = dict[str, Any]

_NO_VALUE = -1
# sysbench's rates, in the order in which they stand for the run.
_SYSBENCH_RATES = {
    "transfered_mib_per_sec": r"transferred \(\s*([\d.]+) MiB/sec",
    "written_throughput": r"written, MiB/s:\s*([\d.]+)",
    "read_throughput": r"read, MiB/s:\s*([\d.]+)",
    "cpu_eps": r"events per second:\s*([\d.]+)",
}
_VALUES_UPSTREAM_MISREADS = {
    "sysbench": {"total_operations_per_sec": r"\(\s*([\d.]+) per second\)"},
    "tpcc": {"efc": r"tpmC.*\n.*?([\d.]+)%"},
}


def cases(folder: Path) -> Iterator[Case]:
    listing = folder / "logs" / "expected.json"
    if not listing.exists():
        return
    expectations = json.loads(listing.read_bytes())
    for name in sorted({*expectations, *(file.name for file in listing.parent.glob("*.log"))}):
        file, expected = listing.parent / name, expectations.get(name)
        yield Case(name, partial(_check, file, expected))
        if expected:
            yield Case(f"{name} disguised", partial(_check_disguises, file, expected["parser"]))


def _check(file: Path, expected: Expected | None) -> None:
    if expected is None:
        raise AssertionError("expected.json does not list it")
    log = file.read_bytes()
    key, value, values = _correct(log.decode(errors="replace"), expected)
    result = _outcome(expected["parser"], log)
    if value == _NO_VALUE:
        if isinstance(result, Result) and "upstream_defect" not in expected:
            raise AssertionError(f"expected no result, found {result.key} = {result.value}")
        if isinstance(result, Result) and not _printed_in(log, result.value):
            raise AssertionError(f"upstream has no result, and ours, {result.value}, is not shown")
        return
    if not isinstance(result, Result):
        raise AssertionError(f"expected {key} = {value}, found none: {result}")
    if result.key != key or not math.isclose(result.value, value, rel_tol=1e-9):
        raise AssertionError(f"expected {key} = {value}, found {result.key} = {result.value}")
    keys, found = set(expected.get("keys", result.values)), set(result.values)
    # A defect may have cost upstream some keys.
    if keys - found or (found - keys and "upstream_defect" not in expected):
        raise AssertionError(f"keys: {sorted(keys - found)} missing, {sorted(found - keys)} extra")
    for name, number in values.items():
        if result.values.get(name) != number:
            raise AssertionError(f"{name}: expected {number}, found {result.values.get(name)}")


def _correct(text: str, expected: Expected) -> tuple[str, float, dict[str, float]]:
    key, value = expected["performance_key"], expected["performance_value"]
    if "upstream_defect" not in expected:
        return key, value, {}
    if expected["parser"] == "sysbench":
        rates = _last_matches(_SYSBENCH_RATES, text)
        key, value = next(((name, rate) for name, rate in rates.items() if rate), (key, value))
    return key, value, _last_matches(_VALUES_UPSTREAM_MISREADS.get(expected["parser"], {}), text)


def _last_matches(patterns: dict[str, str], text: str) -> dict[str, float]:
    found = {key: re.findall(pattern, text) for key, pattern in patterns.items()}
    return {key: float(matches[-1]) for key, matches in found.items() if matches}


def _printed_in(log: bytes, value: float) -> bool:
    """Whether the log shows this number, perhaps in thousands or thousandths."""
    shown = map(float, re.findall(rb"\d+(?:\.\d+)?", log))
    return any(math.isclose(n * scale, value) for n in shown for scale in (1, 1e3, 1e-3))


def _check_disguises(file: Path, parser: str) -> None:
    log = file.read_bytes()
    plain = _outcome(parser, log)
    for name, disguise in DISGUISES.items():
        found = _outcome(parser, disguise(log.decode(errors="replace")))
        if found != plain and Result in (type(found), type(plain)):
            raise AssertionError(f"with {name}: expected {plain}, found {found}")


def _outcome(parser: str, log: bytes) -> Result | NoResultError:
    try:
        return find_parser(parser)(log)
    except NoResultError as error:
        return error
