"""Fills in what a client that reports only its steps has left out, and our own probe would send."""

from datetime import datetime, timedelta

from trimtab_collector.jobs.heartbeat import SILENT_AFTER, excused_until
from trimtab_core.errors import InvalidInputError
from trimtab_core.rpc.pacing import NEWS_AFTER_SECONDS
from trimtab_protos.native import collector as native
from trimtab_runtime.store import Document


def fill_in(
    report: native.ReportRequest, member: Document, hang_after: timedelta, now: datetime
) -> Document:
    """Completes the report from the member's document, and returns the fields to set in that."""
    has_probe = report.HasField("profile") or member.get("has_probe")
    if has_probe and report.counters.steps:
        return {"has_probe": True}
    steps, counters = report.batch.steps, report.counters
    known = member.get("counters") or {"steps": 0, "last_step": 0}
    fields: Document = {}
    if steps.number and not counters.steps:
        is_repeat = report.sequence <= member["sequence"]
        counters.steps = known["steps"] + (0 if is_repeat else len(steps.number))
        counters.last_step = max(0, steps.number[-1])
    if not counters.steps:
        return _without_a_step(report, member, hang_after, now) if known["steps"] else {}
    counters.last_step = counters.last_step or counters.steps
    if report.sequence == member["sequence"] == 0 and counters.last_step != known["last_step"]:
        raise InvalidInputError("sequence: give each new report a higher one, from 1")
    if member["rank"] is None:
        fields["rank"] = 0
    if not counters.stepping_seconds and steps.number:
        first_ns = fields["first_step_ns"] = member.get("first_step_ns", steps.start_ns[0])
        last_ns = steps.start_ns[-1] + steps.duration_ns[-1]
        counters.stepping_seconds = max(0, last_ns - first_ns) / 1e9
    elif not counters.stepping_seconds:
        is_new = counters.steps != known["steps"]
        joined_for = max(0.0, (now - member["joined_at"]).total_seconds())
        counters.stepping_seconds = joined_for if is_new else known["stepping_seconds"]
    if steps.number or counters.steps != known["steps"]:
        return fields | {"stepless_seconds": 0.0}
    return fields | _without_a_step(report, member, hang_after, now)


def _without_a_step(
    report: native.ReportRequest, member: Document, hang_after: timedelta, now: datetime
) -> Document:
    """Counts no time in which the member was silent, since that may be an outage of ours."""
    if report.status.HasField("stall"):
        return {"stepless_seconds": 0.0}
    heard_for = min(now, excused_until(member) + SILENT_AFTER) - member["seen_at"]
    seconds = member.get("stepless_seconds", 0.0) + max(0.0, heard_for.total_seconds())
    if seconds >= min(hang_after.total_seconds(), NEWS_AFTER_SECONDS):
        step = member["counters"]["last_step"]
        stall = native.Stall(seconds=seconds, still_seconds=seconds, step=step, is_inferred=True)
        report.status.stall.CopyFrom(stall)
    return {"stepless_seconds": seconds}
