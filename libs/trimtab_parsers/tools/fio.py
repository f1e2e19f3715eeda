"""fio's report, as text or JSON. The jobs and directions of one group are added up."""

import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from trimtab_parsers.result import NoResultError, Result
from trimtab_parsers.text import NUMBER, json_numbers, json_objects, lines, scaled

_JOB = re.compile(r"(.*?): \(groupid=(\d{1,9}), jobs=\d+\): err=")
_DIRECTION = re.compile(r"(read|write|trim|mixed) ?: (?=.*\b(?:IOPS|iops)=)")
_HEADLINE_IOPS = re.compile(rf"(?:IOPS|iops)= ?({NUMBER})([kKMG]?)")
_HEADLINE_BANDWIDTH = re.compile(rf"(?:BW|bw)= ?({NUMBER})([kKMGT]?i?B) ?/s")
_ROW = re.compile(r"(slat|clat|lat|bw|iops) ?(?:\(([\w /]+)\))? ?: (min=.*)")
_STATISTIC = re.compile(rf"\b(min|max|avg|stdev|per|samples)= ?({NUMBER})([kKMG]?)")
_DIRECTIONS = ("read", "write", "trim", "mixed")
# With `--client`, this job is the sum of the others.
_ALL_CLIENTS = "All clients"

_SUFFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_MICROSECONDS = {"nsec": 1e-3, "usec": 1, "msec": 1e3, "sec": 1e6}
_KIBIBYTES = {
    "B": 1 / 1024,
    # fio 2 wrote KB for 1024 bytes.
    "KiB": 1,
    "KB": 1,
    "MiB": 2**10,
    "GiB": 2**20,
    "TiB": 2**30,
    "kB": 1e3 / 1024,
    "MB": 1e6 / 1024,
    "GB": 1e9 / 1024,
}
_JSON_PATHS = {
    **{
        f"{row}_{stat}": (f"{source}_{name}", 1.0)
        for row, source in (("iops", "iops"), ("bw_kib_per_sec", "bw"))
        for stat, name in (("min", "min"), ("max", "max"), ("avg", "mean"), ("samples", "samples"))
    },
    "iops_stdev": ("iops_stddev", 1.0),
    "bw_kib_per_sec_stdev": ("bw_dev", 1.0),
    "bw_kib_per_sec_per": ("bw_agg", 1.0),
    **{
        f"{row}_usec_{stat}": (f"{row}_ns.{name}", 1e-3)
        for row in ("slat", "clat", "lat")
        for stat, name in (("min", "min"), ("max", "max"), ("avg", "mean"), ("stdev", "stddev"))
    },
}


class _Part(NamedTuple):
    """One direction of one job, or of all a group's jobs with `group_reporting`."""

    job: str
    group: int
    direction: str
    values: dict[str, float]


def fio(text: str) -> Result:
    reports, invalid = _from_text(text), ""
    if not reports:
        reports, invalid = _from_json(text)
    parts = [part for part in (reports[-1] if reports else []) if part.values.get("iops_avg")]
    if not parts:
        raise NoResultError(
            invalid or "the log has no fio report with IOPS above zero; did the job finish?"
        )
    notes = [f"of {len(reports)} reports, the last counts"] * (len(reports) > 1)
    groups: dict[int, list[_Part]] = {}
    for part in [part for part in parts if part.job == _ALL_CLIENTS] or parts:
        groups.setdefault(part.group, []).append(part)
    totals = {number: _group(members) for number, members in groups.items()}
    values = dict(totals[max(totals)])
    if len(totals) > 1:
        # `stonewall` starts a group, so theirs may be rates that were never reached together.
        notes.append(f"of {len(totals)} groups of jobs, the last counts")
        values |= {f"group{number}_iops_avg": total["iops_avg"] for number, total in totals.items()}
    return Result("iops_avg", values["iops_avg"], values, invalid, notes)


def _group(parts: list[_Part]) -> dict[str, float]:
    # `unified_rw_reporting=both` prints the directions, and their sum as well.
    parts = [part for part in parts if part.direction != "mixed"] or parts
    values = _together([part.values for part in parts])
    if len(directions := dict.fromkeys(part.direction for part in parts)) > 1:
        for direction in directions:
            own = _together([part.values for part in parts if part.direction == direction])
            values |= {f"{direction}_{key}": value for key, value in own.items()}
    return values


def _together(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    """Rates add up, and latencies are those of all operations. What does neither is left out."""
    if len(parts) == 1:
        return dict(parts[0])
    weights = [part["iops_avg"] for part in parts]
    values = {}
    for key in parts[0]:
        found = [part[key] for part in parts if key in part]
        if len(found) < len(parts):
            continue
        if key in ("iops_avg", "bw_kib_per_sec_avg"):
            values[key] = sum(found)
        elif key.endswith("_usec_avg"):
            values[key] = sum(map(operator.mul, found, weights)) / (sum(weights) or math.nan)
        elif key.endswith(("_usec_min", "_usec_max")):
            values[key] = min(found) if key.endswith("min") else max(found)
    return {key: scaled(value, 1) for key, value in values.items()}


def _from_text(text: str) -> list[list[_Part]]:
    reports: list[list[_Part]] = []
    job, group, is_closed = "", 0, True
    for line in lines(text):
        if header := _JOB.match(line):
            job, group = header[1], int(header[2])
        elif line.startswith("Run status group") or re.fullmatch(r"Starting \d+ \w+", line):
            is_closed = True
        elif direction := _DIRECTION.match(line):
            if is_closed:
                reports.append([])
            is_closed = False
            reports[-1].append(_Part(job, group, direction[1], _headline(line)))
        elif reports and (row := _ROW.match(line)):
            unit = (row[2] or "").replace(" ", "")
            reports[-1][-1].values.update(_statistics(row[1], unit, row[3]))
    return reports


def _headline(line: str) -> dict[str, float]:
    """The averages, for a run too short to have the rows of samples that replace them."""
    values = {}
    if iops := _HEADLINE_IOPS.search(line):
        values["iops_avg"] = scaled(float(iops[1]), _SUFFIXES[iops[2]])
    if (bandwidth := _HEADLINE_BANDWIDTH.search(line)) and bandwidth[2] in _KIBIBYTES:
        values["bw_kib_per_sec_avg"] = scaled(float(bandwidth[1]), _KIBIBYTES[bandwidth[2]])
    return values


def _statistics(row: str, unit: str, cells: str) -> dict[str, float]:
    factor: float | None
    if row == "iops":
        name, factor = row, 1
    elif row == "bw":
        name, factor = "bw_kib_per_sec", _KIBIBYTES.get(unit.removesuffix("/s"))
    else:
        name, factor = f"{row}_usec", _MICROSECONDS.get(unit)
    if factor is None:
        return {}
    return {
        f"{name}_{stat}": scaled(
            float(found), _SUFFIXES[suffix] * (1 if stat in ("per", "samples") else factor)
        )
        for stat, found, suffix in _STATISTIC.findall(cells)
    }


def _from_json(text: str) -> tuple[list[list[_Part]], str]:
    reports, invalid = [], ""
    for found in json_objects(text):
        jobs = isinstance(found, dict) and (found.get("jobs") or found.get("client_stats"))
        parts = []
        for job in jobs if isinstance(jobs, list) else ():
            name, figures = isinstance(job, dict) and job.get("jobname"), json_numbers(job)
            if error := figures.get("error"):
                invalid = f"a job of fio's ended with an error: {name} has err={error:g}"
            group = int(number) if abs(number := figures.get("groupid", 0)) < 2**31 else 0
            parts += [
                _Part(str(name), group, direction, _json_values(figures, f"{direction}."))
                for direction in _DIRECTIONS
                if figures.get(f"{direction}.iops")
            ]
        reports += [parts] if parts else []
    return reports, invalid


def _json_values(job: dict[str, float], section: str) -> dict[str, float]:
    values = {
        key: scaled(job[section + name], factor)
        for key, (name, factor) in _JSON_PATHS.items()
        if section + name in job
    }
    if not values.get("iops_avg"):
        values = {key: value for key, value in values.items() if "_usec_" in key}
        values["iops_avg"] = job[section + "iops"]
        if section + "bw" in job:
            values["bw_kib_per_sec_avg"] = job[section + "bw"]
    return values
