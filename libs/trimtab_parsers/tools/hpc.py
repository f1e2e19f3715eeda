"""The tables of Gloo, GROMACS, HPL and the OSU micro-benchmarks.

Other output may come between a table's rows, so a row is known by its shape.
"""

import re

from trimtab_parsers.result import Labelled, NoResultError, Result
from trimtab_parsers.text import lines, numbers

_COLUMN = re.compile(r"([^\s(]++)(?: ?\(([^()]*+)\))?")
_GLOO_LABELS: tuple[str, ...] = ("size_B", "elements")
_HPL_SETTINGS = ("variant", "N", "NB", "P", "Q")
_OSU_COLUMN = re.compile(r"[^()]*+\([^()]*+\)|[^()]++")
_OSU_SIZE = "1048576"


def gloo(text: str) -> Result:
    values: dict[str, list[Labelled]] = {}
    columns: list[str] = []
    for line in lines(text):
        cells = line.split()
        if re.match(r"(size \(B\) )?elements min ", line):
            columns = [
                f"{name}_{unit.replace('/', 'p')}" if unit else name
                for name, unit in _COLUMN.findall(line)
            ]
        elif len(cells) == len(columns) and numbers(cells):
            row = dict(zip(columns, cells, strict=True))
            labels = {name: row.pop(name) for name in _GLOO_LABELS if name in row}
            for name, cell in row.items():
                values.setdefault(name, []).append(Labelled(labels, float(cell)))
    key = "bandwidth_GBps"
    if key not in values:
        raise NoResultError("the log has no table of Gloo's with a `bandwidth (GB/s)` column")
    return Result(key, max(point.value for point in values[key]), values)


def gromacs(text: str) -> Result:
    values: dict[str, float] = {}
    headers: list[str] = []
    for line in lines(text):
        name, _, cells = line.partition(":")
        if line.endswith(")") and ("(ns/day)" in line or " t (s)" in line):
            # CPE's keys lack the closing parenthesis.
            headers = [header.strip() for header in line.split(")")[:-1]]
        elif name in ("Time", "Performance") and len(row := numbers(cells.split())) == len(headers):
            values |= {f"{name.lower()}_{h}": v for h, v in zip(headers, row, strict=True)}
            headers = []
    if (speed := values.get("performance_(ns/day")) is None:
        raise NoResultError("the log has no `Performance:` row under (ns/day); did mdrun finish?")
    return Result("ns/day", speed, values)


def linpack(text: str) -> Result:
    """One run may solve with several settings, and HPL's score is that of the best."""
    columns: list[str] = []
    rows: list[tuple[dict[str, str], dict[str, float]]] = []
    for line in lines(text):
        cells, width = line.split(), len(_HPL_SETTINGS) + len(columns)
        if line.startswith("T/V N NB P Q "):
            # NVIDIA's build adds "( per GPU)" to the header and "( 1.2e+04)" to each row.
            columns = line.partition("(")[0].split()[5:]
        elif line[:1].isalpha() and len(row := numbers(cells[1:width])) == width - 1:
            settings = dict(zip(_HPL_SETTINGS, cells, strict=False))
            rows.append((settings, dict(zip(columns, row[4:], strict=True))))
    key = next((name for name in columns if "flops" in name.lower()), "")
    if not (rows := [(labels, values) for labels, values in rows if key in values]):
        raise NoResultError("the log has no row under HPL's `T/V` header; did the solve finish?")
    settings, best = max(rows, key=lambda each: each[1][key])
    if len(rows) == 1:
        return Result(key, best[key], best)
    series = {f"{key}_by_row": [Labelled(labels, values[key]) for labels, values in rows]}
    chosen = " ".join(f"{name}={value}" for name, value in settings.items())
    note = f"the best of {len(rows)} rows counts: {chosen}"
    return Result(key, best[key], {**best, **series}, notes=[note])


def osu(text: str) -> Result:
    """Of several columns, the first is read: the average, or the bandwidth."""
    values: dict[str, list[Labelled]] = {}
    started, invalid = False, ""
    key, width, last_size = "", 0, -1.0
    for line in lines(text):
        cells = line.split()
        if "# OSU " in line:
            started, key = True, ""
        elif started and (header := re.match(r"# ?Size (.+)", line)):
            first = _OSU_COLUMN.match(header[1])
            title = first[0] if first and "(" in first[0] else header[1].split()[0]
            key, width, last_size = title.replace(" ", ""), 0, -1.0
        elif key and len(row := numbers(cells[:2])) == 2 and cells[0].isdigit():
            if {"Fail", "Failed", "failed"} & set(cells):
                invalid = f"OSU's validation failed at size {cells[0]}"
            if row[0] <= last_size or width not in (0, len(cells)):
                continue
            width, last_size = len(cells), row[0]
            values.setdefault(key, []).append(Labelled({"Size": cells[0]}, row[1]))
    if not values:
        raise NoResultError("the log has no table of sizes after `# OSU MPI`")
    for name, points in reversed(values.items()):
        for point in reversed(points):
            if point.labels["Size"] == _OSU_SIZE:
                return Result(name, point.value, values, invalid)
    raise NoResultError(invalid or f"the table has no row for size {_OSU_SIZE}; include it with -m")
