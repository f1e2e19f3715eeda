"""Puts a run's diagnoses together into one answer."""

import dataclasses
from datetime import UTC, datetime

from trimtab_analysis import Analysis, Verdict
from trimtab_collector.diagnosis.decisions.conclusions import steady
from trimtab_collector.diagnosis.decisions.state import RunDiagnoses
from trimtab_core.states import CauseName, DiagnosisState, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

# A slowdown that passed is part of a finished run's story if it held for this share of its steps.
_MEMORABLE_SHARE = 0.1


def what_is_wrong(state: RunDiagnoses) -> Diagnosis | None:
    """The worst of what holds the run back, or held it back, with the findings of the rest too."""
    chosen = _of_finished_run(state) if state.is_closed else state.alarms
    if not chosen:
        return None
    findings: dict[tuple[str, tuple[int, ...]], Finding] = {}
    for diagnosis in sorted(chosen, key=lambda each: each.first_step):
        findings |= {(each.cause, tuple(each.ranks)): each for each in diagnosis.findings}
    worst = max(chosen, key=lambda each: _weight(each.findings[0]) if each.findings else ())
    return dataclasses.replace(worst, findings=sorted(findings.values(), key=_weight, reverse=True))


def from_trace(state: RunDiagnoses, so_far: Diagnosis | None, traced: Analysis) -> Diagnosis:
    """The answer where no diagnosis has named a cause."""
    findings = steady(traced.findings)
    if so_far is not None and not findings:
        return so_far
    if not findings and (opening := state.active.get("standing")) and opening.suspects:
        return opening.diagnosis
    answer = state.new_diagnosis(Trigger.REQUEST, datetime.now(UTC))
    answer.findings, answer.splits = findings, traced.splits
    answer.step_seconds = traced.step_seconds or answer.step_seconds
    with_findings = DiagnosisState.ENDED if state.is_closed else DiagnosisState.SLOW
    answer.state = with_findings if findings else DiagnosisState.HEALTHY
    return answer


def in_the_light_of(verdict: Verdict, answer: Diagnosis, state: RunDiagnoses) -> Diagnosis:
    """Weigh what the diagnoses found against the profiles, which have seen the whole run."""
    if answer.trigger == Trigger.HANG:
        # The profiles hold the standstill too, and would give it again as a slowdown.
        return dataclasses.replace(answer, metrics=dict(verdict.metrics))
    answer.findings = verdict.weigh(answer.findings)
    noted = [each for each in state.diagnoses() if each.state == DiagnosisState.CHANGED]
    if verdict.watched_seconds:
        # Where there are profiles, their own notes say whether steps have grown.
        noted = [each for each in noted if each.trigger == Trigger.EARLIER_RUNS]
    answer.notes = [] if answer.findings else [note for each in noted[:1] for note in each.notes]
    verdict.describe(answer)
    own = next((each for each in verdict.found if [each.finding] == answer.findings[:1]), None)
    if own is not None:
        answer.state = DiagnosisState.SLOW if own.last_step is None else DiagnosisState.RECOVERED
        answer.first_step, answer.last_step = own.finding.first_step or 0, own.last_step
        if state.is_closed and own.last_step is None:
            answer.state, answer.last_step = DiagnosisState.ENDED, state.pace.last_step
        answer.step_seconds, answer.usual_step_seconds = own.step_seconds, own.usual_step_seconds
    elif not answer.findings:
        is_judged = verdict.watched_seconds if verdict.time else answer.splits or state.pace.usual
        if answer.state != DiagnosisState.TRACING or (
            verdict.watched_seconds and answer.trigger == Trigger.OPENING
        ):
            answer.state = DiagnosisState.HEALTHY if is_judged else DiagnosisState.UNKNOWN
            answer.first_step, answer.last_step = 0, None
        answer.step_seconds = verdict.step_seconds or answer.step_seconds
    return answer


def _weight(finding: Finding) -> tuple[bool, float]:
    return finding.cause == CauseName.HANG, finding.slowdown


def _of_finished_run(state: RunDiagnoses) -> list[Diagnosis]:
    def is_memorable(diagnosis: Diagnosis) -> bool:
        if diagnosis.trigger == Trigger.HANG:
            return diagnosis.state == DiagnosisState.ENDED
        last_step = diagnosis.last_step or 0
        held_to_the_end = (
            diagnosis.state == DiagnosisState.ENDED and last_step == state.pace.last_step
        )
        if held_to_the_end and diagnosis.findings[0].cause != CauseName.UNEXPLAINED:
            return True
        return last_step - diagnosis.first_step >= _MEMORABLE_SHARE * state.pace.seen

    return [each for each in state.diagnoses() if each.findings and is_memorable(each)]
