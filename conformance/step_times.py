"""Step times of real runs with no fault, reported to a collector as a live job reports them.

A flat run raises no alarm. One that grows by plan is said to have grown, and nothing is blamed.
"""

import asyncio
import csv
import gzip
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.support.reports import MadeUpRank, linked
from tests.support.stack import Stack
from trimtab import Client
from trimtab_protos.trimtab.collector.v1 import ReportsStub

# As often as a calm job reports.
_REPORT_SECONDS = 8.0
# The scripts stop their clocks to validate, so the pauses are put back at about their real length.
_VALIDATION_STEPS = 8


def cases(folder: Path) -> Iterator[Case]:
    file = folder / "step-times" / "step-times.csv.gz"
    if not file.exists():
        return
    expected = json.loads(file.with_name("expected.json").read_bytes())["runs"]
    runs: dict[str, list[tuple[int, float]]] = {}
    with gzip.open(file, "rt", encoding="utf-8-sig") as text:
        for row in csv.DictReader(text):
            runs.setdefault(row["run"], []).append((int(row["step"]), float(row["ms"]) / 1000))
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        asyncio.run(_report_all(stack, runs, expected))
        for name in runs:
            yield Case(name, partial(_check, client, f"steps/{name}", expected[name]["label"]))


async def _report_all(
    stack: Stack, runs: dict[str, list[tuple[int, float]]], expected: dict[str, Any]
) -> None:
    with linked(stack, ReportsStub) as reports:
        await asyncio.gather(
            *(
                _report(MadeUpRank(reports, f"steps/{name}"), steps, expected[name])
                for name, steps in runs.items()
            )
        )


async def _report(rank: MadeUpRank, steps: Sequence[tuple[int, float]], about: Any) -> None:
    await rank.join()
    validates_after, unsent = set(about["validation_after_steps"]), []
    for number, seconds in steps:
        unsent.append(seconds)
        if sum(unsent) >= _REPORT_SECONDS or number in validates_after or number == steps[-1][0]:
            await rank.reports.report(rank.next_report(unsent))
            unsent = []
        if number in validates_after:
            rank.clock_ns += round(_VALIDATION_STEPS * seconds * 1e9)
    await rank.leave()


def _check(client: Client, job: str, label: str) -> None:
    verdict = client.diagnose(job)
    diagnoses = client.diagnoses(job)
    if blamed := [finding for each in (verdict, *diagnoses) for finding in each.findings]:
        raise AssertionError(f"expected no finding: {blamed[0].summary}")
    if label == "flat" and (diagnoses or verdict.notes):
        raise AssertionError(f"expected no alarm: {diagnoses or verdict.notes}")
    said = " ".join(verdict.notes)
    if label != "flat" and not ("grew" in said and "by plan" in said):
        raise AssertionError(f"expected a note that steps grew, perhaps by plan: {said!r}")
