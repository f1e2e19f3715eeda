"""Puts a run's inquiries together into one answer."""

import dataclasses

from trimtab_collector.diagnosis.case import ENDED, Case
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


def _of_finished_run(case: Case) -> list[Diagnosis]:
    def is_memorable(diagnosis: Diagnosis) -> bool:
        last_step = diagnosis.last_step or 0
        held_to_the_end = diagnosis.state == ENDED and last_step == case.pace.last_step
        if held_to_the_end and diagnosis.findings[0].cause != "unexplained":
            return True
        return last_step - diagnosis.first_step >= _MEMORABLE_SHARE * case.pace.seen

    return [each for each in case.diagnoses() if each.findings and is_memorable(each)]
