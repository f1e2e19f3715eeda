"""When an inquiry opens, what a trace settles, and when the inquiry closes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from trimtab_analysis import Analysis, Verdict
from trimtab_collector.diagnosis.decisions.conclusions import (
    GROWTH,
    is_named,
    raise_from_profiles,
    revise,
    settle,
)
from trimtab_collector.diagnosis.decisions.hang import find_hang, is_silent
from trimtab_collector.diagnosis.decisions.pace import LEAST_SLOWDOWN
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_collector.diagnosis.decisions.state import (
    CHANGED,
    ENDED,
    HEALTHY,
    RECOVERED,
    SLOW,
    TRACING,
    Case,
    Inquiry,
    Subject,
)
from trimtab_collector.jobs.summary import RUNNING
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

_LONGEST_COOL_DOWN = timedelta(hours=1)
# How much slower again a slow job must become to be looked into anew.
_WORSE = 1.25
_BLOCKS_BEFORE_A_SECOND_OPENING = 2
_BLOCKS_BEFORE_EARLIER_RUNS = 3
_STEPS_BEFORE_A_HANG = 10
# An opening that a run ended too soon to confirm stands if it lasted so long, or showed so much.
_TELLING_SECONDS = 0.2
_TELLING_SLOWDOWN = 1.5
# Profiles come a little after the trace, and may yet name what it could not.
_WAIT_FOR_PROFILES = timedelta(seconds=6)
# One evaluation is most of a run's first seconds.
_WATCHED_BEFORE_AN_ALARM_SECONDS = 5.0


@dataclass(frozen=True)
class Policy:
    cool_down: timedelta
    hang_after: timedelta


@dataclass(frozen=True)
class Reading:
    """What came of looking for an inquiry's trace."""

    diagnosis_id: str
    after: datetime
    is_late: bool
    # When the trace ended, if there was one.
    until: datetime | None = None
    analysis: Analysis = field(default_factory=Analysis)


def begin(case: Case, now: datetime) -> None:
    """Ranks trace their opening steps unasked."""
    if case.auto_trace:
        case.open("standing", "opening", now)


def after_steps(case: Case, policy: Policy, now: datetime) -> None:
    pace = case.pace
    subjects: tuple[Subject, ...] = ("standing", "change")
    for subject in subjects:
        if (inquiry := case.inquiries.get(subject)) and _has_recovered(case, inquiry.diagnosis):
            case.close(subject, RECOVERED, now)
    opening = case.inquiries.get("standing")
    if (
        opening
        and opening.suspects
        and not opening.diagnosis.trace_steps
        and len(pace.first_blocks) >= _BLOCKS_BEFORE_A_SECOND_OPENING
    ):
        opening.diagnosis.step_seconds = pace.current
        case.ask_for_trace(opening, "job.profiling", now)
    slowdown = pace.slowdown()
    if slowdown and pace.more_work_explains(slowdown):
        pace.forget_usual()
    elif slowdown and _is_news(case, slowdown.level, now):
        inquiry = case.open("change", "creeping" if slowdown.is_creeping else "sudden", now)
        inquiry.diagnosis.first_step = slowdown.first_step
        inquiry.diagnosis.step_seconds = slowdown.level
        _look_into(case, inquiry, policy, now)


def after_ranks(case: Case, ranks: Sequence[Rank], policy: Policy, now: datetime) -> None:
    case.rank_count = len({rank.rank for rank in ranks})
    heard = [rank for rank in ranks if rank.state == RUNNING and not is_silent(rank, now)]
    if heard and all(rank.member_id != case.witness for rank in heard):
        case.witness = ""
    case.lag.look(ranks)
    change = case.inquiries.get("change")
    if change is None and case.lag.is_lasting and now >= case.cool_until:
        inquiry = case.open("change", "lagging", now)
        inquiry.diagnosis.first_step = case.pace.last_step
        inquiry.diagnosis.usual_step_seconds = case.lag.peers
        inquiry.diagnosis.step_seconds = case.lag.slowest
        _look_into(case, inquiry, policy, now)
    reported = min((rank.last_step for rank in heard or ranks if rank.steps), default=0)
    case.checkpoints.add(ranks, reported)
    finding = case.checkpoints.finding(case.pace.usual, case.earlier_checkpoint_seconds)
    if finding is None:
        if "checkpoints" in case.inquiries:
            case.close("checkpoints", RECOVERED, now)
    elif "checkpoints" not in case.inquiries:
        inquiry = case.open("checkpoints", "checkpoints", now)
        inquiry.diagnosis.first_step = case.checkpoints.first_slow_step
        inquiry.diagnosis.step_seconds = case.pace.usual * finding.slowdown
        case.raise_alarm(inquiry, [finding], now)


def look_for_hang(case: Case, ranks: Sequence[Rank], policy: Policy, now: datetime) -> None:
    step_seconds = case.pace.current or max(
        (rank.stepping_seconds / rank.steps for rank in ranks if rank.steps), default=0.0
    )
    patience = max(
        policy.hang_after.total_seconds(),
        _STEPS_BEFORE_A_HANG * step_seconds,
        2 * case.pace.longest_pause,
    )
    finding = find_hang(ranks, now, patience=patience, step_seconds=step_seconds)
    inquiry = case.inquiries.get("hang")
    if inquiry is None:
        if finding is not None:
            inquiry = case.open("hang", "hang", now)
            inquiry.diagnosis.first_step = case.pace.last_step + 1
            case.raise_alarm(inquiry, [finding], now)
    elif finding is None:
        if case.pace.last_step >= inquiry.diagnosis.first_step:
            case.close("hang", RECOVERED, now)
    elif finding.ranks == inquiry.diagnosis.findings[0].ranks:
        inquiry.diagnosis.findings = [finding]


def is_ready_for_earlier_runs(case: Case) -> bool:
    blocks = len(case.pace.first_blocks)
    return not case.has_met_earlier_runs and blocks >= _BLOCKS_BEFORE_EARLIER_RUNS


def compare_with(case: Case, earlier: Sequence[Case], policy: Policy, now: datetime) -> None:
    """`earlier` are runs of the same job with as many ranks, newest first."""
    case.has_met_earlier_runs = True
    saves = sorted(filter(None, (each.checkpoints.usual for each in earlier)))
    case.earlier_checkpoint_seconds = saves[len(saves) // 2] if saves else 0.0
    usual = case.pace.level_of_earlier_runs([each.pace for each in earlier])
    standing = case.inquiries.get("standing")
    if usual is None or (standing and standing.diagnosis.state == SLOW):
        return
    # The opening has raised no alarm, and this inquiry's trace will show the same and more.
    case.inquiries.pop("standing", None)
    inquiry = case.open("standing", "earlier_runs", now)
    inquiry.diagnosis.usual_step_seconds = usual
    inquiry.usual_id = min(earlier, key=lambda each: abs(each.pace.usual - usual)).opening_id
    _look_into(case, inquiry, policy, now)


def wants_a_trace(inquiry: Inquiry) -> bool:
    diagnosis = inquiry.diagnosis
    if diagnosis.state == TRACING:
        return inquiry.settle_at is None and (not inquiry.suspects or diagnosis.trace_steps > 0)
    # It takes a second look if the user traces the job.
    return not any(map(is_named, diagnosis.findings))


def awaits_a_verdict(case: Case) -> bool:
    return any(
        inquiry.diagnosis.state == TRACING or wants_a_trace(inquiry)
        for inquiry in case.inquiries.values()
    )


def expected_slowdown(case: Case, diagnosis: Diagnosis) -> float | None:
    if diagnosis.trigger == "opening":
        return None
    seconds = diagnosis.step_seconds
    if diagnosis.trigger != "lagging":
        seconds = max(seconds, case.pace.current)
    return seconds / diagnosis.usual_step_seconds


def after_reading(case: Case, reading: Reading, verdict: Verdict, now: datetime) -> None:
    """Does nothing if the inquiry has moved on since the trace was looked for."""
    for subject, inquiry in list(case.inquiries.items()):
        if (inquiry.diagnosis.id, inquiry.trace_after) != (reading.diagnosis_id, reading.after):
            continue
        inquiry.trace_after = reading.until or reading.after
        if reading.analysis.steps:
            after_trace(case, subject, reading.analysis, now, verdict)
        elif reading.is_late and inquiry.diagnosis.state == TRACING:
            without_trace(case, subject, now, verdict)


def after_trace(
    case: Case, subject: Subject, analysis: Analysis, now: datetime, verdict: Verdict | None = None
) -> None:
    inquiry, verdict = case.inquiries[subject], verdict or Verdict()
    diagnosis, findings, step_seconds = inquiry.diagnosis, analysis.findings, analysis.step_seconds
    inquiry.was_traced = True
    if diagnosis.trigger == "opening":
        diagnosis.step_seconds = step_seconds
        _after_opening(
            case, inquiry, verdict.what_stands(findings), step_seconds * analysis.steps, now
        )
    elif _has_passed(case, diagnosis, step_seconds):
        case.close(subject, RECOVERED, now)
    else:
        inquiry.traced = list(map(bytes, findings))
        inquiry.settle_at = now + _WAIT_FOR_PROFILES * bool(verdict.watched_seconds)
        settle(case, inquiry, verdict, now)


def after_verdict(case: Case, verdict: Verdict, version: str, now: datetime) -> None:
    """`version` tells new profiles from those that have been judged before."""
    for each in case.inquiries.values():
        if each.settle_at is not None:
            settle(case, each, verdict, now)
    if version == case.profiles_judged:
        return
    seen_before = set(case.in_profiles)
    case.profiles_judged, case.in_profiles = version, [each.id for each in verdict.current]
    others = [each.diagnosis for subject, each in case.inquiries.items() if subject != "profile"]
    is_tracing = any(each.state == TRACING and each.trigger in GROWTH for each in others)
    named = {finding.id for each in others for finding in each.findings}
    findings = [
        each
        for each in verdict.current
        if each.id in seen_before - named and not (is_tracing and each.first_step)
    ]
    inquiry = case.inquiries.get("profile")
    if inquiry is None:
        if findings and verdict.watched_seconds >= _WATCHED_BEFORE_AN_ALARM_SECONDS:
            raise_from_profiles(case, findings, verdict, now)
    elif findings:
        revise(case, inquiry, findings, now)
    elif not seen_before & {each.id for each in inquiry.diagnosis.findings} - named:
        case.close("profile", RECOVERED, now)


def without_trace(
    case: Case, subject: Subject, now: datetime, verdict: Verdict | None = None
) -> None:
    """The trace has not come, and will not."""
    inquiry, verdict = case.inquiries[subject], verdict or Verdict()
    diagnosis = inquiry.diagnosis
    if diagnosis.trigger != "opening":
        inquiry.settle_at = now
        settle(case, inquiry, verdict, now)
    elif (
        inquiry.is_telling
        and diagnosis.step_seconds < _WORSE * (case.pace.usual or float("inf"))
        and (findings := verdict.what_stands([Finding.parse(each) for each in inquiry.suspects]))
    ):
        _confirm_opening(case, inquiry, findings, now)
    elif inquiry.suspects:
        case.close(subject, HEALTHY, now)
    else:
        del case.inquiries[subject]


def end(case: Case, now: datetime, *, succeeded: bool, verdict: Verdict | None = None) -> None:
    if succeeded and "hang" in case.inquiries:
        case.close("hang", RECOVERED, now)
    for subject, inquiry in list(case.inquiries.items()):
        if inquiry.diagnosis.state == TRACING:
            without_trace(case, subject, now, verdict)
        if subject in case.inquiries:
            case.close(subject, ENDED, now)
    # A short run may end before its profiles have raised the alarm.
    named = {finding.id for each in case.diagnoses() for finding in each.findings}
    if verdict and (unnamed := [each for each in verdict.current if each.id not in named]):
        raise_from_profiles(case, unnamed, verdict, now)
        case.close("profile", ENDED, now)
    case.is_closed = True


def _is_news(case: Case, level: float, now: datetime) -> bool:
    known = case.inquiries.get("change")
    if now < case.cool_until or (known and known.diagnosis.state == TRACING):
        return False
    if known is None or level > _WORSE * known.diagnosis.step_seconds:
        return True
    # A trace that an outage or a long pause kept from coming is worth another try.
    return case.auto_trace and not known.was_traced


def _look_into(case: Case, inquiry: Inquiry, policy: Policy, now: datetime) -> None:
    case.ask_for_trace(inquiry, "job.degraded", now)
    if now > case.cool_until + _LONGEST_COOL_DOWN:
        case.cool_downs = 0
    wait = min(policy.cool_down * 2 ** min(case.cool_downs, 16), _LONGEST_COOL_DOWN)
    diagnosis = inquiry.diagnosis
    tracing = timedelta(seconds=diagnosis.trace_steps * diagnosis.step_seconds)
    case.cool_until, case.cool_downs = now + tracing + wait, case.cool_downs + 1
    if not case.auto_trace and case.profiles_judged:
        inquiry.settle_at = now + _WAIT_FOR_PROFILES
    elif not case.auto_trace:
        subject = next(name for name, each in case.inquiries.items() if each is inquiry)
        without_trace(case, subject, now)


def _has_recovered(case: Case, diagnosis: Diagnosis) -> bool:
    if diagnosis.state not in (SLOW, CHANGED):
        return False
    if diagnosis.trigger == "lagging":
        return not case.lag.behind
    usual = diagnosis.usual_step_seconds
    margin = max(usual * LEAST_SLOWDOWN / 2, (diagnosis.step_seconds - usual) / 4)
    return case.pace.has_stayed_below(usual + margin, diagnosis.first_step)


def _has_passed(case: Case, diagnosis: Diagnosis, traced_step_seconds: float) -> bool:
    limit = diagnosis.usual_step_seconds * (1 + LEAST_SLOWDOWN / 2)
    return diagnosis.trigger != "lagging" and min(traced_step_seconds, case.pace.current) < limit


def _after_opening(
    case: Case, inquiry: Inquiry, findings: Sequence[Finding], seconds: float, now: datetime
) -> None:
    # One checkpoint among a few steps says nothing of what they cost in the long run.
    findings = [each for each in findings if each.cause not in ("checkpoint", "unexplained")]
    case.opening_id = inquiry.diagnosis.id
    if inquiry.suspects:
        suspected = {Finding.parse(each).cause for each in inquiry.suspects}
        findings = [each for each in findings if each.cause in suspected]
    if not findings:
        case.close("standing", HEALTHY, now)
    elif inquiry.suspects:
        _confirm_opening(case, inquiry, findings, now)
    else:
        inquiry.suspects = list(map(bytes, findings))
        inquiry.is_telling = seconds > _TELLING_SECONDS or findings[0].slowdown > _TELLING_SLOWDOWN


def _confirm_opening(
    case: Case, inquiry: Inquiry, findings: Sequence[Finding], now: datetime
) -> None:
    diagnosis = inquiry.diagnosis
    diagnosis.usual_step_seconds = diagnosis.step_seconds / findings[0].slowdown
    case.raise_alarm(inquiry, findings, now)
