"""What an inquiry concludes from its trace and the run's profiles together."""

from collections.abc import Sequence
from datetime import datetime

from trimtab_analysis import Verdict, may_be_by_plan
from trimtab_collector.diagnosis.decisions.state import (
    SLOW,
    TRACING,
    Case,
    Inquiry,
)
from trimtab_core.units import format_seconds
from trimtab_protos.trimtab.collector.v1 import Finding

# The triggers of steps that have become slower than they were.
GROWTH = ("sudden", "creeping")


def raise_from_profiles(
    case: Case, findings: Sequence[Finding], verdict: Verdict, now: datetime
) -> None:
    first_step = findings[0].first_step or 0
    inquiry = case.open("profile", "profile" if first_step else "opening", now)
    diagnosis = inquiry.diagnosis
    diagnosis.first_step = first_step
    diagnosis.step_seconds = diagnosis.step_seconds or verdict.step_seconds
    diagnosis.usual_step_seconds = diagnosis.usual_step_seconds if first_step else 0.0
    case.raise_alarm(inquiry, findings, now)


def settle(case: Case, inquiry: Inquiry, verdict: Verdict, now: datetime) -> None:
    """Say what the inquiry's trace and the profiles show together, if in the end only nothing."""
    diagnosis = inquiry.diagnosis
    traced = [Finding.parse(each) for each in inquiry.traced]
    # What has been so from the start is not why steps have grown.
    standing = {each.id for each in verdict.current if not each.first_step}
    findings = [
        each
        for each in verdict.weigh(traced, only_current=True)
        if diagnosis.trigger not in GROWTH or each.id not in standing
    ]
    if any(map(is_named, findings)):
        diagnosis.notes = []
        revise(case, inquiry, findings, now)
    elif diagnosis.state == TRACING and now >= (inquiry.settle_at or now):
        usual, seconds = diagnosis.usual_step_seconds, diagnosis.step_seconds
        if diagnosis.trigger in GROWTH:
            diagnosis.notes = [may_be_by_plan(usual, seconds, diagnosis.first_step)]
            findings = []
        elif verdict.watched_seconds:
            diagnosis.notes = _unexplained(inquiry).evidence
        else:
            findings = findings or [_unexplained(inquiry)]
        case.conclude(inquiry, findings, now)


def revise(case: Case, inquiry: Inquiry, findings: Sequence[Finding], now: datetime) -> None:
    """Only a new cause is worth an event, and not a new figure for an old one."""
    known = {each.id for each in inquiry.diagnosis.findings}
    if inquiry.diagnosis.state != SLOW or findings[0].id not in known:
        case.conclude(inquiry, findings, now)
    else:
        inquiry.diagnosis.findings = list(findings)


def is_named(finding: Finding) -> bool:
    return finding.cause != "unexplained" or bool(finding.where)


def _unexplained(inquiry: Inquiry) -> Finding:
    diagnosis = inquiry.diagnosis
    advice = "It was not traced. While it is slow, run `trimtab trace on --steps 20` on it."
    if inquiry.was_traced:
        advice = "Take a profile with `trimtab trace capture`, and compare it with an earlier one."
    usual, seconds = diagnosis.usual_step_seconds, diagnosis.step_seconds
    when = {"earlier_runs": "in earlier runs", "lagging": "on other ranks"}
    return Finding(
        cause="unexplained",
        slowdown=seconds / usual,
        summary=f"Steps take {seconds / usual - 1:.0%} longer, for no cause that is clear.",
        evidence=[
            f"A step takes {format_seconds(seconds)}, and {format_seconds(usual)} "
            f"{when.get(diagnosis.trigger, 'before')}."
        ],
        advice=advice,
    )
