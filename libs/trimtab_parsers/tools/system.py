"""Short reports about a machine or a database: CoreMark, stress-ng, `time` and TPC-C."""

import math
import re

from trimtab_parsers.result import Labelled, NoResultError, Result
from trimtab_parsers.text import lines, numbers, pair, scaled

_COREMARK_KEYS = {
    "Total ticks": "total_ticks",
    "Total time (secs)": "total_sec",
    "Iterations/Sec": "iterations_per_sec",
}
_STRESS_COLUMNS = (
    "bogo ops",
    "real time (secs)",
    "usr time (secs)",
    "sys time (secs)",
    "(real time) bogo ops/s",
    "(usr/sys time) bogo ops/s",
)
_STRESS_ROW = re.compile(r"(?:^|\] )(\w[\w-]*+) (\d++(?: \d++\.\d++){5})(?: [\d.]++)*+$")
_SECONDS = r"\d{1,9}(?:[.,]\d{1,9})?"
_TIME_ROW = re.compile(rf"(real|user|sys) (?:(\d{{1,9}})h ?)?(?:({_SECONDS})m ?)?({_SECONDS})s?")
_GNU_TIME = re.compile(
    rf"({_SECONDS})user ({_SECONDS})system (?:(\d{{1,9}}):)?(\d\d?):({_SECONDS})elapsed"
)
_GNU_NAMES = {"User": "user", "System": "sys", "Elapsed": "real"}
_GNU_VERBOSE = re.compile(
    r"(User|System|Elapsed) (?:time \(seconds\)|\(wall clock\) time \(h:mm:ss or m:ss\)): "
    rf"((?:\d{{1,9}}:){{0,2}}{_SECONDS})"
)
_GNU_FAILURE = re.compile(r"Command (?:exited with non-zero status|terminated by signal) \d+")


def default(text: str) -> Result:
    return Result("SimpleValue", 1, {"SimpleValue": [1.0]})


def coremark(text: str) -> Result:
    values: dict[str, list[float]] = {}
    invalid = ""
    for line in lines(text):
        if line == "Errors detected":
            invalid = "CoreMark found errors"
        elif (found := pair(line, ":")) and found[0] in _COREMARK_KEYS:
            values.setdefault(_COREMARK_KEYS[found[0]], []).append(found[1])
    if not (rates := values.get("iterations_per_sec")):
        raise NoResultError("the log has no `Iterations/Sec` line of CoreMark")
    return Result("iterations_per_sec", sum(rates) / len(rates), values, invalid)


def stress(text: str) -> Result:
    values: dict[str, float] = {}
    in_table = False
    for line in lines(text):
        if "stressor bogo ops real time" in line:
            in_table = True
        elif in_table and (row := _STRESS_ROW.search(line)):
            for column, cell in zip(_STRESS_COLUMNS, row[2].split(), strict=True):
                values[f"{row[1]} {column}"] = float(cell)
    if not values:
        raise NoResultError("the log has no table of stress-ng's; run it with --metrics-brief")
    key = min(values)
    if not values[key]:
        raise NoResultError(f"{key} is zero, so the stressor did no work")
    notes = ["of several stressors, the first by name counts"] * (
        len(values) > len(_STRESS_COLUMNS)
    )
    return Result(key, values[key], values, notes=notes)


def time(text: str) -> Result:
    found: dict[str, int] = {}
    invalid = ""
    for line in lines(text):
        if _GNU_FAILURE.fullmatch(line):
            invalid = f"the timed command failed: {line}"
        elif row := _GNU_VERBOSE.fullmatch(line):
            found[_GNU_NAMES[row[1]]] = _milliseconds(*row[2].split(":"))
        elif row := _TIME_ROW.fullmatch(line):
            if row[1] == "real":
                found = {}
            found[row[1]] = _milliseconds(*row.groups()[1:])
        elif row := _GNU_TIME.search(line):
            found = {
                "real": _milliseconds(*row.groups()[2:]),
                "user": _milliseconds(row[1]),
                "sys": _milliseconds(row[2]),
            }
        if len(found) == 3:
            point = Labelled({"user": str(found["user"]), "sys": str(found["sys"])}, found["real"])
            return Result("milliseconds", point.value, {"milliseconds": point}, invalid)
    raise NoResultError("the log has no real, user and sys times; `time` prints them on stderr")


def _milliseconds(*clock: str | None) -> int:
    """From seconds, or from hours, minutes and seconds."""
    seconds = 0.0
    for part in clock:
        seconds = seconds * 60 + float((part or "0").replace(",", "."))
    return math.floor(scaled(seconds, 1000))


def tpcc(text: str) -> Result:
    values: dict[str, float] = {}
    columns: list[str] = []
    audit = 1.0
    for line in lines(text):
        if "Audit check" in line and "FAIL" in line:
            audit = 0.0
        elif "_tpmC_" in line:
            columns = re.findall(r"[^_\s]+", line[line.index("tpmC") :])
        elif columns:
            row = numbers(cell.removesuffix("%") for cell in line.split()[1:])
            if len(row) == len(columns) and line[0].isdigit():
                values, columns = dict(zip(columns, row, strict=True)), []
    if "tpmC" not in values:
        raise NoResultError("the log has no row under a tpmC header; did the workload finish?")
    return Result("tpmC", values["tpmC"], {**values, "audit": audit})
