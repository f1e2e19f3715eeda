"""Puts a diff against an earlier run into the answer for a run that is slower than those were."""

from collections.abc import Collection

from trimtab_core.states import DiagnosisState, Trigger
from trimtab_present.diffs import in_brief
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Diff

_NOTABLY_SLOWER = 1.1


def explain(answer: Diagnosis, diff: Diff, outdated: Collection[str]) -> Diagnosis:
    """`outdated` are the sentences of a diff from earlier in the run."""
    if sentences := in_brief(diff):
        answer.notes = [*sentences, *(each for each in answer.notes if each not in outdated)]
    # Neither more work nor a slower machine makes a run any less healthy.
    if answer.state == DiagnosisState.HEALTHY and (diff.rest_slowdown or 1) > _NOTABLY_SLOWER:
        answer.state, answer.trigger = DiagnosisState.CHANGED, Trigger.EARLIER_RUNS
    return answer
