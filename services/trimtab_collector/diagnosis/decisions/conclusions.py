"""What a diagnosis concludes from its trace and the run's profiles, and when it closes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from trimtab_analysis import Analysis, Verdict
from trimtab_analysis.causes import cause_named
from trimtab_analysis.causes.unexplained import from_step_times, may_be_by_plan
from trimtab_collector.diagnosis.decisions.pace import LEAST_SLOWDOWN
from trimtab_collector.diagnosis.decisions.state import ActiveDiagnosis, RunDiagnoses, Subject
from trimtab_core.states import CauseName, DiagnosisState, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

# The triggers of steps that have become slower than they were.
_GROWTH = (Trigger.SUDDEN, Trigger.CREEPING)
# How much slower again a slow job must become to be diagnosed anew.
WORSE = 1.25
# If a run ends before a second trace, the first one stands if it was this long, or this slow.
_TELLING_SECONDS = 0.2
_TELLING_SLOWDOWN = 1.5
# Profiles come a little after the trace, and may yet name what it could not.
WAIT_FOR_PROFILES = timedelta(seconds=6)
# One evaluation is most of a run's first seconds.
_WATCHED_BEFORE_AN_ALARM_SECONDS = 5.0


@dataclass(frozen=True)
class Reading:
    """The result of looking for a diagnosis's trace."""

    diagnosis_id: str
    after: datetime
    is_late: bool
    # When the trace ended, if there was one.
    until: datetime | None = None
    analysis: Analysis = field(default_factory=Analysis)


def wants_a_trace(active: ActiveDiagnosis) -> bool:
    diagnosis = active.diagnosis
    if diagnosis.state == DiagnosisState.TRACING:
        return active.settle_at is None and (not active.suspects or diagnosis.trace_steps > 0)
    # One that named no cause is taken up again if the user traces the job.
    return not any(map(_is_named, diagnosis.findings))


def awaits_a_verdict(state: RunDiagnoses) -> bool:
    return any(
        active.diagnosis.state == DiagnosisState.TRACING or wants_a_trace(active)
        for active in state.active.values()
    )


def expected_slowdown(state: RunDiagnoses, diagnosis: Diagnosis) -> float | None:
    if diagnosis.trigger == Trigger.OPENING:
        return None
    seconds = diagnosis.step_seconds
    if diagnosis.trigger != Trigger.LAGGING:
        seconds = max(seconds, state.pace.current)
    return seconds / diagnosis.usual_step_seconds


def after_reading(state: RunDiagnoses, reading: Reading, verdict: Verdict, now: datetime) -> None:
    """Does nothing if the diagnosis has moved on since the trace was looked for."""
    for subject, active in list(state.active.items()):
        if (active.diagnosis.id, active.trace_after) != (reading.diagnosis_id, reading.after):
            continue
        active.trace_after = reading.until or reading.after
        if reading.analysis.steps:
            after_trace(state, subject, reading.analysis, now, verdict)
        elif reading.is_late and active.diagnosis.state == DiagnosisState.TRACING:
            without_trace(state, subject, now, verdict)


def after_trace(
    state: RunDiagnoses, subject: Subject, analysis: Analysis, now: datetime, verdict: Verdict
) -> None:
    active = state.active[subject]
    active.was_traced = True
    if active.diagnosis.trigger == Trigger.OPENING:
        _after_opening(state, active, analysis, verdict, now)
    elif _has_passed(state, active.diagnosis, analysis.step_seconds):
        state.close(subject, DiagnosisState.RECOVERED, now)
    else:
        active.traced = list(map(bytes, analysis.findings))
        active.settle_at = now + WAIT_FOR_PROFILES * bool(verdict.watched_seconds)
        _settle(state, active, verdict, now)


def after_verdict(state: RunDiagnoses, verdict: Verdict, version: str, now: datetime) -> None:
    """`version` tells new profiles from those that have been judged before."""
    for each in state.active.values():
        if each.settle_at is not None:
            _settle(state, each, verdict, now)
    if version == state.profiles_judged:
        return
    seen_before = set(state.in_profiles)
    state.profiles_judged, state.in_profiles = version, [each.id for each in verdict.current]
    others = [each.diagnosis for subject, each in state.active.items() if subject != "profile"]
    is_tracing = any(
        each.state == DiagnosisState.TRACING and each.trigger in _GROWTH for each in others
    )
    named = {finding.id for each in others for finding in each.findings}
    findings = [
        each
        for each in verdict.current
        if each.id in seen_before - named and not (is_tracing and each.first_step)
    ]
    active = state.active.get("profile")
    if active is None:
        if findings and verdict.watched_seconds >= _WATCHED_BEFORE_AN_ALARM_SECONDS:
            _raise_from_profiles(state, findings, verdict, now)
    elif findings:
        _revise(state, active, findings, now)
    elif not seen_before & {each.id for each in active.diagnosis.findings} - named:
        state.close("profile", DiagnosisState.RECOVERED, now)


def without_trace(state: RunDiagnoses, subject: Subject, now: datetime, verdict: Verdict) -> None:
    """The trace has not come, and will not."""
    active = state.active[subject]
    diagnosis = active.diagnosis
    if diagnosis.trigger != Trigger.OPENING:
        active.settle_at = now
        _settle(state, active, verdict, now)
    elif (
        active.is_telling
        and diagnosis.step_seconds < WORSE * (state.pace.usual or float("inf"))
        and (findings := verdict.what_stands([Finding.parse(each) for each in active.suspects]))
    ):
        _confirm_opening(state, active, findings, now)
    elif active.suspects:
        state.close(subject, DiagnosisState.HEALTHY, now)
    else:
        del state.active[subject]


def end(state: RunDiagnoses, now: datetime, *, succeeded: bool, verdict: Verdict) -> None:
    if succeeded and "hang" in state.active:
        state.close("hang", DiagnosisState.RECOVERED, now)
    has_hung = "hang" in state.active
    for subject, active in list(state.active.items()):
        if active.diagnosis.state == DiagnosisState.TRACING:
            without_trace(state, subject, now, verdict)
        if subject in state.active:
            state.close(subject, DiagnosisState.ENDED, now)
    # A short run may end before its profiles have raised the alarm.
    named = {finding.id for each in state.diagnoses() for finding in each.findings}
    unnamed = [each for each in verdict.current if each.id not in named]
    if unnamed and not has_hung:
        _raise_from_profiles(state, unnamed, verdict, now)
        state.close("profile", DiagnosisState.ENDED, now)
    state.is_closed = True


def steady(findings: Sequence[Finding]) -> list[Finding]:
    """The findings whose cost in the long run a few traced steps can show."""
    return [each for each in findings if not cause_named(each.cause).is_occasional]


def _raise_from_profiles(
    state: RunDiagnoses, findings: Sequence[Finding], verdict: Verdict, now: datetime
) -> None:
    first_step = findings[0].first_step or 0
    active = state.open("profile", Trigger.PROFILE if first_step else Trigger.OPENING, now)
    diagnosis = active.diagnosis
    diagnosis.first_step = first_step
    diagnosis.step_seconds = diagnosis.step_seconds or verdict.step_seconds
    diagnosis.usual_step_seconds = diagnosis.usual_step_seconds if first_step else 0.0
    state.raise_alarm(active, findings, now)


def _settle(state: RunDiagnoses, active: ActiveDiagnosis, verdict: Verdict, now: datetime) -> None:
    """Concludes as soon as a cause is named, or with none once `settle_at` has passed."""
    diagnosis = active.diagnosis
    traced = [Finding.parse(each) for each in active.traced]
    # What has been so from the start is not why steps have grown.
    standing = {each.id for each in verdict.current if not each.first_step}
    findings = [
        each
        for each in verdict.weigh(traced, only_current=True)
        if diagnosis.trigger not in _GROWTH or each.id not in standing
    ]
    explained = state.explained if diagnosis.trigger == Trigger.EARLIER_RUNS else []
    if any(map(_is_named, findings)):
        diagnosis.notes = list(explained)
        _revise(state, active, findings, now)
    elif diagnosis.state == DiagnosisState.TRACING and now >= (active.settle_at or now):
        usual, seconds = diagnosis.usual_step_seconds, diagnosis.step_seconds
        if diagnosis.trigger in _GROWTH:
            diagnosis.notes = [may_be_by_plan(usual, seconds, diagnosis.first_step)]
            findings = []
        elif verdict.watched_seconds:
            measured = from_step_times(diagnosis, was_traced=active.was_traced).evidence
            diagnosis.notes = [*measured, *explained]
        else:
            findings = findings or [from_step_times(diagnosis, was_traced=active.was_traced)]
        state.conclude(active, findings, now)


def _revise(
    state: RunDiagnoses, active: ActiveDiagnosis, findings: Sequence[Finding], now: datetime
) -> None:
    """Only a new cause is worth an event, and not a new figure for an old one."""
    known = {each.id for each in active.diagnosis.findings}
    if active.diagnosis.state != DiagnosisState.SLOW or findings[0].id not in known:
        state.conclude(active, findings, now)
    else:
        active.diagnosis.findings = list(findings)


def _is_named(finding: Finding) -> bool:
    return finding.cause != CauseName.UNEXPLAINED or bool(finding.where)


def _has_passed(state: RunDiagnoses, diagnosis: Diagnosis, traced_step_seconds: float) -> bool:
    limit = diagnosis.usual_step_seconds * (1 + LEAST_SLOWDOWN / 2)
    is_quick = min(traced_step_seconds, state.pace.current) < limit
    return is_quick and diagnosis.trigger != Trigger.LAGGING


def _after_opening(
    state: RunDiagnoses,
    active: ActiveDiagnosis,
    analysis: Analysis,
    verdict: Verdict,
    now: datetime,
) -> None:
    """The first trace of a run only raises suspicions, which a second must confirm."""
    active.diagnosis.step_seconds = analysis.step_seconds
    findings = steady(verdict.what_stands(analysis.findings))
    findings = [each for each in findings if each.cause != CauseName.UNEXPLAINED]
    state.opening_id = active.diagnosis.id
    if active.suspects:
        suspected = {Finding.parse(each).cause for each in active.suspects}
        findings = [each for each in findings if each.cause in suspected]
    if not findings:
        state.close("standing", DiagnosisState.HEALTHY, now)
    elif active.suspects:
        _confirm_opening(state, active, findings, now)
    else:
        active.suspects = list(map(bytes, findings))
        is_long = analysis.step_seconds * analysis.steps > _TELLING_SECONDS
        active.is_telling = is_long or findings[0].slowdown > _TELLING_SLOWDOWN


def _confirm_opening(
    state: RunDiagnoses, active: ActiveDiagnosis, findings: Sequence[Finding], now: datetime
) -> None:
    diagnosis = active.diagnosis
    diagnosis.usual_step_seconds = diagnosis.step_seconds / findings[0].slowdown
    state.raise_alarm(active, findings, now)
