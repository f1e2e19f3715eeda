"""Multi-rank traces: `trimtab diagnose --file` agrees with the analysis of those who recorded them.

Beside `trace-NAME.csv.gz` lie their results: the slowdown, and the share of it that goes with the
slowest worker (`mw`) or with the last stage (`ms`). A trace without them need only be read.
"""

import csv
import gzip
import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.support.stack import TRIMTAB

Row = dict[str, str]

_TOLERANCE = 0.10
# Of a slowdown, the share from which one worker or stage is its cause.
_MOST_OF_IT = 0.8
# Below this, the authors too call a job sound.
_LEAST_SLOWDOWN = 1.1


def cases(folder: Path) -> Iterator[Case]:
    for file in sorted((folder / "traces").glob("trace-*.csv*")):
        name = file.name.removeprefix("trace-").partition(".")[0]
        yield Case(name, partial(_check, file, name, relabel=False))
        yield Case(f"{name} relabelled and shuffled", partial(_check, file, name, relabel=True))


def _check(file: Path, name: str, *, relabel: bool) -> None:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as text:
        rows = list(csv.DictReader(text))
    with tempfile.TemporaryDirectory() as scratch:
        given = _relabelled(rows, Path(scratch) / "trace.csv") if relabel else file
        command = [str(TRIMTAB), "diagnose", "--json", "--file", str(given)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise AssertionError(done.stderr.strip())
    findings = json.loads(done.stdout)["findings"]
    results = {kind: file.with_name(f"{kind}-{name}.json") for kind in ("result", "mw", "ms")}
    if all(result.exists() for result in results.values()):
        figures = {
            k: v for each in results.values() for k, v in json.loads(each.read_bytes()).items()
        }
        _compare(findings, figures, rows)


def _compare(findings: list[dict[str, Any]], figures: dict[str, Any], rows: list[Row]) -> None:
    found = [(each["cause"], each["ranks"], each["stage"]) for each in findings]
    slowdown = figures["blocking_slowdown"]
    expected: list[tuple[str, list[int], int | None]]
    if slowdown < _LEAST_SLOWDOWN:
        expected = []
    elif figures["Mw"] >= _MOST_OF_IT:
        expected = [("slow_rank", [_busiest_rank(rows)], None)]
    elif figures["Ms"] >= _MOST_OF_IT:
        expected = [("stage_imbalance", [], max(int(row["stage"]) for row in rows))]
    else:
        if not found or found[0][0] in ("slow_rank", "stage_imbalance", "unexplained"):
            raise AssertionError(f"expected a cause that is no one rank or stage, found {found}")
        return
    if found != expected:
        raise AssertionError(f"expected {expected}, found {found}")
    if findings and abs(findings[0]["slowdown"] / slowdown - 1) > _TOLERANCE:
        raise AssertionError(f"expected a slowdown of {slowdown:.2f}: {findings[0]['slowdown']}")


def _busiest_rank(rows: list[Row]) -> int:
    totals: dict[int, float] = {}
    for row in rows:
        if row["optype"].endswith("-compute"):
            totals[int(row["rank"])] = totals.get(int(row["rank"]), 0) + float(row["duration"])
    return max(totals, key=totals.__getitem__)


def _relabelled(rows: list[Row], file: Path) -> Path:
    """Each replica takes the next one's numbers, in `rows` too, and the rows lose their order."""
    replicas = sorted({row["dp_rank"] for row in rows}, key=int)
    successor = dict(zip(replicas, replicas[1:] + replicas[:1], strict=True))
    rank_at = {(row["dp_rank"], row["stage"]): row["rank"] for row in rows}
    for row in rows:
        row["dp_rank"] = successor[row["dp_rank"]]
        row["rank"] = rank_at[row["dp_rank"], row["stage"]]
    random.Random(0).shuffle(rows)
    with file.open("w", newline="") as output:
        writer = csv.DictWriter(output, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file
