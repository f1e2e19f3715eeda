"""The few lines in which `trimtab run` says what holds a job back."""

import shlex

from trimtab_core.names import DEFAULT_NAMESPACE
from trimtab_core.states import DiagnosisState
from trimtab_present import verdicts
from trimtab_protos.trimtab.collector.v1 import Diagnosis

_FINDINGS_SHOWN = 3


def while_running(diagnosis: Diagnosis) -> list[str]:
    return [*_findings(diagnosis), _more(diagnosis)]


def at_the_end(diagnosis: Diagnosis) -> list[str]:
    lines = _findings(diagnosis)
    if diagnosis.state == DiagnosisState.HEALTHY:
        lines.append("No slowdown found.")
    return [*lines, *diagnosis.notes, *verdicts.whole_run(diagnosis), _more(diagnosis)]


def _findings(diagnosis: Diagnosis) -> list[str]:
    shown = diagnosis.findings[:_FINDINGS_SHOWN]
    return [" ".join(filter(None, (each.summary, verdicts.gain(each)))) for each in shown]


def _more(diagnosis: Diagnosis) -> str:
    name = diagnosis.job.removeprefix(f"{DEFAULT_NAMESPACE}/")
    return f"For more: trimtab diagnose {shlex.quote(diagnosis.job if name[0] == '-' else name)}"
