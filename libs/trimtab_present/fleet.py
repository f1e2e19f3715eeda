"""The fleet's report as a table, as sentences and as CSV."""

import csv
import dataclasses
import io
from collections.abc import Callable
from typing import NamedTuple

from trimtab_core.spreadsheets import not_a_formula
from trimtab_present.wording import counted
from trimtab_protos.trimtab.collector.v1 import FleetReport, FleetRow, HurtJob, Mend


class Column(NamedTuple):
    title: str
    cell: Callable[[FleetRow], str]
    # Whether a narrow screen can do without it.
    is_detail: bool = False


def hours(value: float) -> str:
    """Three significant digits at least, so that a job of seconds does not show as nothing."""
    if value >= 99.95 or not value:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 0.001 else f"{value:.7f}".rstrip("0").removesuffix(".")


def money(value: float | None, currency: str) -> str:
    value = value or 0.0
    return f"{f'{value:,.2f}' if 0.1 <= value < 99.95 else hours(value)} {currency}".strip()


def share(part: float, whole: float) -> str:
    if not whole:
        return "-"
    return "<1%" if 0 < part < 0.005 * whole else f"{part / whole:.0%}"


def label(cause: str) -> str:
    return cause.replace("_", " ")


def columns(report: FleetReport) -> list[Column]:
    """Those after the name. GPU-hours and core-hours are never added up in one."""
    total, currency = report.total or FleetRow(), report.currency
    found = []
    if total.gpu_hours:
        found += [
            Column("GPU-hours", lambda row: hours(row.gpu_hours)),
            Column("Used", lambda row: share(row.used_gpu_hours, row.gpu_hours), is_detail=True),
            Column("Wasted", lambda row: hours(row.wasted_gpu_hours)),
        ]
    is_minor = bool(total.gpu_hours)
    found += [
        Column("Core-hours", lambda row: hours(row.core_hours), is_minor),
        Column("Used", lambda row: share(row.used_core_hours, row.core_hours), is_detail=True),
        Column("Wasted", lambda row: hours(row.wasted_core_hours), is_minor),
    ]
    if total.cost is not None:
        found += [
            Column(f"Cost, {currency}", lambda row: money(row.cost, ""), is_detail=True),
            Column(f"Wasted, {currency}", lambda row: money(row.wasted_cost, "")),
        ]
    return found


def main_wastes(row: FleetRow) -> str:
    largest = sorted(row.waste_shares.items(), key=lambda each: -each[1])[:2]
    return ", ".join(f"{label(cause)} {part:.0%}" for cause, part in largest if part >= 0.005)


def headline(report: FleetReport, since: str) -> str:
    total = report.total or FleetRow()
    parts = [
        f"{hours(wasted)} of {hours(held)} {unit} ({share(wasted, held)})"
        for unit, held, wasted in (
            ("GPU-hours", total.gpu_hours, total.wasted_gpu_hours),
            ("core-hours", total.core_hours, total.wasted_core_hours),
        )
        if held
    ]
    cost = f", worth {money(total.wasted_cost, report.currency)}" if total.wasted_cost else ""
    return f"In the last {since}, jobs wasted {' and '.join(parts)}{cost}."


def notes(report: FleetReport) -> list[str]:
    total = report.total or FleetRow()
    unmeasured = (
        f"Nothing measured the use of {share(total.unmeasured_hours, total.hours)} of the hours, "
        "so those count as neither used nor wasted."
    )
    return [*report.notes, *[unmeasured] * (total.unmeasured_hours > 0.005 * total.hours)]


def loss(mend: Mend, currency: str) -> str:
    """Such as "120 GPU-hours (300.00 USD) in 3 runs"."""
    gpus, cores = mend.wasted_gpu_hours, mend.wasted_core_hours
    amount = f"{hours(gpus)} GPU-hours" if gpus else f"{hours(cores)} core-hours"
    cost = f" ({money(mend.wasted_cost, currency)})" if mend.wasted_cost else ""
    return f"{amount}{cost} in {counted(mend.runs, 'run')}"


def record(job: HurtJob) -> str:
    fates = [f"{n:,} {fate}" for fate, n in (("died or hung", job.died), ("slow", job.slow)) if n]
    elsewhere = f"{job.troubled_elsewhere:,} in {job.runs_elsewhere:,} elsewhere"
    return (
        f"{' and '.join(fates)} in {counted(job.runs, 'run')} here; "
        f"{elsewhere if job.runs_elsewhere else 'it has run nowhere else'}"
    )


def as_csv(report: FleetReport) -> str:
    """A line for each row, with its hours and costs. A column adds up to the report's total."""
    fields = [field.name for field in dataclasses.fields(FleetRow) if field.name != "waste_shares"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(fields)
    for row in report.rows:
        writer.writerow([not_a_formula(row.name), *(getattr(row, name) for name in fields[1:])])
    return text.getvalue()
