"""Puts what a search has learned into its result."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from trimtab_core.states import CauseName
from trimtab_core.units import format_seconds
from trimtab_experiments.speedups import describe
from trimtab_experiments.states import Ending, Reason, State
from trimtab_optimizer.speedup.decisions.candidates import causes_in
from trimtab_optimizer.speedup.decisions.proof import FEWEST_PAIRS, Proof
from trimtab_optimizer.speedup.decisions.runs import Changes, Conclusion, Run
from trimtab_protos.trimtab.optimizer import v1 as api

_SLOWER = 0.8


@dataclass
class Record:
    """What the search has done so far."""

    runs: Sequence[Run]
    rejections: list[api.Rejection] = field(default_factory=list)
    # What there was no time for.
    untried: list[Changes] = field(default_factory=list)
    # The winner's settings that there was no time to try leaving out.
    unchecked: list[str] = field(default_factory=list)
    # The experiment whose lesson was tried first.
    started_from: str = ""

    def failure_of(self, changes: Changes) -> Ending | None:
        """One failure counts against a change. The baseline has run before, and is spared one."""
        own = [run for run in self.runs if run.changes == changes and not run.was_cut_off]
        failures = [run.failure for run in own if run.failure]
        return failures[-1] if len(failures) > (0 if changes else 1) else None

    def reject(self, changes: Changes, reason: str) -> None:
        self.rejections.append(api.Rejection(describe(changes), reason))

    def reject_as_no_gain(self, changes: Changes, gain: float) -> None:
        ratio = math.exp(gain)
        self.reject(changes, f"{'slower' if ratio < _SLOWER else 'no clear gain'} ({ratio:.2f}x)")


def baseline_failed(failure: Ending) -> Conclusion:
    message = f"the unchanged job could not be measured: {failure.message}"
    if failure.reason == Reason.DEADLINE_EXCEEDED:
        message += "; unless it hangs, give a longer --timeout"
    return Conclusion(Ending(State.FAILED, Reason.BASELINE_FAILED, message))


def conclude(record: Record, winner: Changes, proof: Proof, least_seconds: float) -> Conclusion:
    """`least_seconds` is the time limit to advise if this one was too short."""
    survey, failure = record.runs[0], record.failure_of(winner) if winner else None
    if not proof.holds and (broken := record.failure_of({})):
        return baseline_failed(broken._replace(message=f"when run again, {broken.message}"))
    result = api.SpeedupResult(1.0, [1.0, 1.0], baseline=_performance([survey]))
    if proof.holds and not failure:
        last = proof.winner[0]
        result = api.SpeedupResult(
            proof.speedup,
            list(proof.interval()),
            [_change(name, to, survey, last) for name, to in winner.items()],
            proof.pairs,
            _performance(proof.baseline),
            _performance(proof.winner),
        )
        reason, message = Reason.SPEEDUP_PROVED, f"it runs {_figures(proof)}"
    else:
        last = survey
        if winner:
            record.reject(winner, failure.message if failure else _why_unproved(proof))
        reason, message = Reason.NOTHING_PROVED, "nothing that was tried helps"
        if record.untried or (winner and not failure and not proof.is_settled):
            advice = format_seconds(math.ceil(max(least_seconds, 2 * record.runs[-1].ended_at)))
            reason = Reason.TIME_LIMIT
            message = f"nothing was proved in the time; give a --timeout of {advice} or more"
        elif not record.rejections:
            message = "no setting applies to this job"
    result.unit, result.notes = survey.seen.unit, list(last.seen.notes)
    if result.changes and record.unchecked:
        names = " or ".join(record.unchecked)
        result.notes.append(f"There was no time to see whether it does as well without {names}.")
    result.causes, result.started_from = causes_in(survey.seen), record.started_from
    result.findings = [f for f in last.seen.findings if f.cause != CauseName.HOST_CONTENTION]
    result.rejections = [
        *record.rejections,
        *_refusals(survey.seen),
        *(api.Rejection(describe(each), "there was no time to try it") for each in record.untried),
    ]
    return Conclusion(Ending(State.SUCCEEDED, reason, message), result)


def _refusals(seen: api.Observations) -> list[api.Rejection]:
    """Only of the settings that a finding or the user has asked for."""
    cures = {cure.setting for finding in seen.findings for cure in finding.cures}
    wanted = (each for each in seen.settings if each.risk or each.name in cures)
    return [api.Rejection(each.name, each.refusal) for each in wanted if each.refusal]


def _figures(proof: Proof) -> str:
    low, high = proof.interval()
    return (
        f"{proof.speedup:.2f} times as fast (95% interval {low:.2f} to {high:.2f}, "
        f"from {proof.pairs} pairs of fresh runs)"
    )


def _why_unproved(proof: Proof) -> str:
    if proof.pairs < FEWEST_PAIRS:
        return "it seemed to help, and there was no time to prove that"
    return f"it seemed to help, and then ran {_figures(proof)}"


def _change(name: str, to: str, survey: Run, winner: Run) -> api.Change:
    """The job's own value is the survey's, since a launcher may choose another once it is set."""
    known = [each for run in (winner, survey) for each in run.seen.settings if each.name == name]
    seen, own = (known[0], known[-1]) if known else [api.SettingSeen()] * 2
    return api.Change(name, own.value, to, seen.place, seen.effect, seen.risk, seen.edit)


def _performance(runs: Sequence[Run]) -> api.Performance:
    losses = [run.loss for run in runs if run.loss is not None]
    return api.Performance(
        statistics.geometric_mean(run.throughput for run in runs),
        statistics.mean(losses) if losses else None,
        max(run.memory_bytes for run in runs),
    )
