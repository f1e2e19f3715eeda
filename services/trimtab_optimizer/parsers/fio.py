"""fio's report, as text or JSON. Of several jobs or directions, the last one counts."""

import re

from trimtab_optimizer.parsers.result import NoResultError, Result
from trimtab_optimizer.parsers.text import NUMBER, json_reports, lines, scaled

_DIRECTION = re.compile(r"(?:read|write|trim|mixed) ?: (?=.*\b(?:IOPS|iops)=)")
_HEADLINE_IOPS = re.compile(rf"(?:IOPS|iops)= ?({NUMBER})([kKMG]?)")
_HEADLINE_BANDWIDTH = re.compile(rf"(?:BW|bw)= ?({NUMBER})([kKMGT]?i?B) ?/s")
_ROW = re.compile(r"(slat|clat|lat|bw|iops) ?(?:\(([\w /]+)\))? ?: (min=.*)")
_STATISTIC = re.compile(rf"\b(min|max|avg|stdev|per|samples)= ?({NUMBER})([kKMG]?)")
_JSON_IOPS = re.compile(r"(jobs|client_stats)\.\d+\.(read|write|trim|mixed)\.iops")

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


def fio(text: str) -> Result:
    values = _from_text(text) or _from_json(text)
    if not values.get("iops_avg"):
        raise NoResultError("the log has no fio report with IOPS above zero; did the job finish?")
    return Result("iops_avg", values["iops_avg"], values)


def _from_text(text: str) -> dict[str, float]:
    values: dict[str, float] = {}
    for line in lines(text):
        if _DIRECTION.match(line):
            values = _headline(line)
        elif row := _ROW.match(line):
            values |= _statistics(row[1], (row[2] or "").replace(" ", ""), row[3])
    return values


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


def _from_json(text: str) -> dict[str, float]:
    values: dict[str, float] = {}
    for report in json_reports(text):
        for path, iops in report.items():
            if not (iops and _JSON_IOPS.fullmatch(path)):
                continue
            section = path.removesuffix("iops")
            values = {
                key: scaled(report[section + name], factor)
                for key, (name, factor) in _JSON_PATHS.items()
                if section + name in report
            }
            if not values.get("iops_avg"):
                values = {key: value for key, value in values.items() if "_usec_" in key}
                values["iops_avg"] = iops
                if section + "bw" in report:
                    values["bw_kib_per_sec_avg"] = report[section + "bw"]
    return values
