"""Puts a run's inquiries together into one answer."""

import dataclasses
from datetime import UTC, datetime

from trimtab_analysis import Analysis, Verdict
from trimtab_collector.diagnosis.decisions.state import (
    CHANGED,
    ENDED,
    HEALTHY,
    RECOVERED,
    SLOW,
    TRACING,
    Case,
)
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

# A slowdown that passed is part of a finished run's story if it held for this share of its steps.
_MEMORABLE_SHARE = 0.1


def what_is_wrong(case: Case) -> Diagnosis | None:
    """The worst of what holds the run back, or held it back, with the findings of the rest too."""
    chosen = _of_finished_run(case) if case.is_closed else case.alarms
    if not chosen:
        return None
    findings: dict[tuple[str, tuple[int, ...]], Finding] = {}
    for diagnosis in sorted(chosen, key=lambda each: each.first_step):
        findings |= {(each.cause, tuple(each.ranks)): each for each in diagnosis.findings}
    worst = max(chosen, key=lambda each: each.findings[0].slowdown if each.findings else 0.0)
    return dataclasses.replace(
        worst, findings=sorted(findings.values(), key=lambda each: -each.slowdown)
    )


def from_trace(case: Case, so_far: Diagnosis | None, traced: Analysis) -> Diagnosis:
    """The answer where no inquiry has named a cause."""
    # One checkpoint among a few steps says nothing of what they cost in the long run.
    findings = [each for each in traced.findings if each.cause != "checkpoint"]
    if so_far is not None and not findings:
        return so_far
    if not findings and (opening := case.inquiries.get("standing")) and opening.suspects:
        return opening.diagnosis
    answer = case.new_diagnosis("request", datetime.now(UTC))
    answer.findings, answer.splits = findings, traced.splits
    answer.step_seconds = traced.step_seconds or answer.step_seconds
    answer.state = (ENDED if case.is_closed else SLOW) if findings else HEALTHY
    return answer


def in_the_light_of(verdict: Verdict, answer: Diagnosis, case: Case) -> Diagnosis:
    """Weigh what the inquiries found against the profiles, which have seen the whole run."""
    answer.findings = verdict.weigh(answer.findings)
    changed = [each for each in case.diagnoses() if each.state == CHANGED]
    # Where there are profiles, their own notes say whether steps have grown.
    noted = [
        each for each in changed if not verdict.watched_seconds or each.trigger == "earlier_runs"
    ]
    answer.notes = [] if answer.findings else [note for each in noted[:1] for note in each.notes]
    verdict.describe(answer)
    own = next((each for each in verdict.found if [each.finding] == answer.findings[:1]), None)
    if own is not None:
        answer.state = SLOW if own.last_step is None else RECOVERED
        answer.first_step, answer.last_step = own.finding.first_step or 0, own.last_step
        if case.is_closed and own.last_step is None:
            answer.state, answer.last_step = ENDED, case.pace.last_step
        answer.step_seconds, answer.usual_step_seconds = own.step_seconds, own.usual_step_seconds
    elif not answer.findings:
        is_judged = verdict.watched_seconds if verdict.time else answer.splits or case.pace.usual
        if answer.state != TRACING or (verdict.watched_seconds and answer.trigger == "opening"):
            answer.state = HEALTHY if is_judged else "unknown"
            answer.first_step, answer.last_step = 0, None
        answer.step_seconds = verdict.step_seconds or answer.step_seconds
    return answer


def _of_finished_run(case: Case) -> list[Diagnosis]:
    def is_memorable(diagnosis: Diagnosis) -> bool:
        last_step = diagnosis.last_step or 0
        held_to_the_end = diagnosis.state == ENDED and last_step == case.pace.last_step
        if held_to_the_end and diagnosis.findings[0].cause != "unexplained":
            return True
        return last_step - diagnosis.first_step >= _MEMORABLE_SHARE * case.pace.seen

    return [each for each in case.diagnoses() if each.findings and is_memorable(each)]
