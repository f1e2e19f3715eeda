"""The course of a speedup: survey the job, try changes, cut them down, and prove what is left.

It is written as a generator that yields an order and is sent the run. It is played again from the
stored runs for each decision, so it needs no state of its own to outlive a restart.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TypeVar

from trimtab_core.units import format_bytes
from trimtab_experiments.speedups import fits
from trimtab_experiments.states import Ending, Reason, Stage, State
from trimtab_optimizer.speedup.decisions import candidates, results
from trimtab_optimizer.speedup.decisions.budget import Budget
from trimtab_optimizer.speedup.decisions.candidates import Candidate
from trimtab_optimizer.speedup.decisions.drift import estimate
from trimtab_optimizer.speedup.decisions.proof import Proof
from trimtab_optimizer.speedup.decisions.runs import Changes, Conclusion, Run
from trimtab_protos.trimtab.optimizer.v1 import RunOrder, Speedup

_T = TypeVar("_T")
Course = Generator[RunOrder, Run, _T]

# Gains, as logarithms. A change is taken if it clearly gains the first, and dropped if it clearly
# gains less than the second. One that stays unclear is taken if it seems to gain the last.
_SOME_GAIN, _GOOD_GAIN, _FAIR_GAIN = 0.03, 0.08, 0.05
# How many standard errors "clearly" is: to take a change, to drop one, and to drop a likely one.
_TO_TAKE, _TO_DROP, _TO_DROP_LIKELY = 2.0, 0.7, 1.7
_MOST_RUNS_TO_COMPARE = 5
# The proof tests the winner as a whole, and cannot weed out an extra that was merely lucky. So one
# that no finding calls for must gain this much more, and gets fewer runs.
_FOR_AN_EXTRA, _MOST_RUNS_FOR_AN_EXTRA = 0.04, 3
# However fast a change makes the job, it is measured for this share of the survey's time.
_LEAST_WINDOW = 0.4
# A trial stops early at this share of the throughput that it has to beat.
_HOPELESS = 0.6


def decide(job: str, speedup: Speedup, runs: Sequence[Run]) -> RunOrder | Conclusion:
    """The run that follows these, or the end."""
    course = _Search(job, speedup).course()
    try:
        order = next(course)
        for run in runs:
            order = course.send(run)
    except StopIteration as end:
        conclusion: Conclusion = end.value
        return conclusion
    return order


class _Search:
    def __init__(self, job: str, speedup: Speedup) -> None:
        self._job = job
        self._speedup = speedup
        self._runs: list[Run] = []
        self._budget = Budget(speedup.timeout_seconds, self._runs)
        self._record = results.Record(self._runs)
        self._best: Changes = {}
        self._tried: list[Changes] = []
        self._ruled_out: set[str] = set()

    def course(self) -> Course[Conclusion]:
        budget = self._budget
        survey = yield RunOrder(
            timeout_seconds=budget.at_most(math.inf), measure_seconds=budget.window, diagnose=True
        )
        self._runs.append(survey)
        if survey.failure:
            return results.baseline_failed(survey.failure)
        yield from self._explore()
        yield from self._cut_down()
        proof = yield from self._prove()
        return results.conclude(self._record, self._best, proof, budget.least_total)

    def _explore(self) -> Course[None]:
        """Each change is tried on top of those that were taken, so the best combine as they go."""
        if lesson := candidates.taught(self._job, self._speedup.lessons, self._runs[0].seen):
            self._record.started_from = lesson.experiment
            yield from self._try(Candidate(lesson.changes, is_likely=lesson.job == self._job))
        while True:
            seen = self._succeeded(self._best)[0].seen
            left = candidates.candidates(seen, self._best, self._tried, self._ruled_out)
            if (candidate := next(left, None)) is None:
                return
            yield from self._try(candidate)

    def _try(self, candidate: Candidate) -> Course[None]:
        added, whole = candidate.changes, {**self._best, **candidate.changes}
        self._tried.append(added)
        if not self._has_time_for(whole):
            self._record.untried.append(added)
        elif (yield from self._beats(whole, self._best, is_likely=candidate.is_likely)):
            self._best = whole
        elif failure := self._failure_of(whole):
            self._record.reject(added, failure.message)
            yield from self._after_failure(added, failure)
        elif self._succeeded(whole):
            self._record.reject_as_no_gain(added, estimate(self._runs, whole, self._best).gain)
        else:
            self._record.untried.append(added)

    def _after_failure(self, added: Changes, failure: Ending) -> Course[None]:
        """Finds which of several changes is at fault, or a count that needs less memory."""
        (name, value), *others = added.items()
        if others:
            for alone in [{name: value} for name, value in added.items()]:
                if alone not in self._tried and not self._ruled_out & alone.keys():
                    yield from self._try(Candidate(alone))
            return
        self._ruled_out.add(name)
        own = next((s.value for s in self._runs[0].seen.settings if s.name == name), "")
        present = self._best.get(name, own)
        if failure.reason == Reason.OOM_KILLED and value.isdecimal() and present.isdecimal():
            between = (int(value) + int(present)) // 2
            if int(present) < between and {name: str(between)} not in self._tried:
                yield from self._try(Candidate({name: str(between)}, is_likely=True))

    def _cut_down(self) -> Course[None]:
        """Drops each change without which the rest do as well."""
        cures = {cure.setting for run in self._runs for f in run.seen.findings for cure in f.cures}
        # The latest first, and the cures last, in case the time runs out.
        for name in reversed(sorted(self._best, key=lambda name: name not in cures)):  # noqa: C413
            rest = {other: value for other, value in self._best.items() if other != name}
            if not rest:
                return
            if not (self._succeeded(rest) or self._has_time_for(rest)):
                self._record.unchecked.append(name)
                continue
            is_needed = yield from self._beats(self._best, rest, is_likely=name in cures)
            if not is_needed and self._succeeded(rest) and not self._failure_of(rest):
                self._record.reject({name: self._best[name]}, "the rest do as well without it")
                self._best = rest

    def _beats(self, changes: Changes, other: Changes, *, is_likely: bool) -> Course[bool]:
        """Runs the two in turn until it is clear whether `changes` are faster."""
        to_drop = _TO_DROP_LIKELY if is_likely else _TO_DROP
        is_extra = bool(other) and not is_likely and changes.keys() != other.keys()
        gain, error = 0.0, 0.0
        runs_left = _MOST_RUNS_FOR_AN_EXTRA if is_extra else _MOST_RUNS_TO_COMPARE
        while not self._failure_of(changes):
            if self._succeeded(changes) and self._succeeded(other):
                gain, error = estimate(self._runs, changes, other)
                gain -= _FOR_AN_EXTRA * is_extra
                # One good run with no finding behind it is more often luck than a cure.
                is_repeated = is_likely or len(self._succeeded(changes)) > 1
                if is_repeated and gain - _TO_TAKE * error > _SOME_GAIN:
                    return True
                if gain + to_drop * error < _GOOD_GAIN:
                    return False
            due = min((changes, other), key=self._last_run_of)
            if not runs_left or self._failure_of(due) or not self._has_time_for(due):
                return gain > max(_FAIR_GAIN, error * (0.5 if is_likely else 1.2))
            runs_left -= 1
            yield from self._search_run(due)
        return False

    def _search_run(self, changes: Changes) -> Course[None]:
        to_beat = self._succeeded(self._best)[-1]
        steps, is_new = self._steps_for(self._best), not self._succeeded(changes)
        risky = {each.name for each in to_beat.seen.settings if each.risk}
        # Compilation takes as long as it takes, the first time.
        may_compile = is_new and risky & changes.keys()
        limit = math.inf if may_compile else self._budget.hung_after(changes, steps)
        # A run that has begun may take a little of the proof's time.
        spare = self._budget.left_for_search(self._best) + self._budget.seconds_for(changes)
        yield from self._run(
            RunOrder(
                values=dict(changes),
                timeout_seconds=min(limit, spare),
                measure_steps=steps,
                give_up_below=_HOPELESS * to_beat.throughput if is_new else 0,
                diagnose=is_new,
            ),
            hung_after=limit,
        )

    def _prove(self) -> Course[Proof]:
        proof, winner, budget = Proof(), self._best, self._budget
        steps = min(self._steps_for(winner), 2 * self._runs[0].steps)
        if not winner or self._failure_of(winner):
            return proof
        while not proof.is_settled and budget.allows_pair(winner):
            # They take turns to go first, so that a machine that drifts favours neither.
            for changes in ({}, winner) if proof.pairs % 2 == 0 else (winner, {}):
                limit = budget.hung_after(changes, steps)
                run = yield from self._run(
                    RunOrder(
                        stage=Stage.FINAL,
                        values=dict(changes),
                        timeout_seconds=budget.at_most(limit),
                        measure_steps=steps,
                        diagnose=not proof.pairs and bool(changes),
                    ),
                    hung_after=limit,
                )
                if run.was_cut_off or self._failure_of(changes):
                    return proof
            baseline, changed = sorted(self._runs[-2:], key=lambda run: len(run.changes))
            if not baseline.failure:
                proof = proof.with_pair(baseline, changed)
        return proof

    def _run(self, order: RunOrder, *, hung_after: float) -> Course[Run]:
        run = yield order
        if run.failure and run.failure.reason == Reason.DEADLINE_EXCEEDED:
            is_hurried = order.timeout_seconds < hung_after or self._budget.is_spent_at(run)
            run = replace(run, was_cut_off=is_hurried)
        limit, usual = self._speedup.memory_limit_bytes, self._runs[0].memory_bytes
        if run.changes and not fits(run.memory_bytes, usual, limit):
            message = (
                f"it needs {format_bytes(run.memory_bytes)} of memory, which leaves too little of "
                f"the job's {format_bytes(limit)}"
            )
            run = replace(run, failure=Ending(State.FAILED, Reason.OOM_KILLED, message))
        self._runs.append(run)
        return run

    def _steps_for(self, best: Changes) -> int:
        """The survey's, so that the same evaluations and saves count, unless those are too few."""
        survey, speedup = self._runs[0], math.exp(estimate(self._runs, best, {}).gain)
        return round(survey.steps * min(max(1, _LEAST_WINDOW * speedup), 100))

    def _has_time_for(self, changes: Changes) -> bool:
        return self._budget.left_for_search(self._best) > self._budget.seconds_for(changes)

    def _succeeded(self, changes: Changes) -> list[Run]:
        return [run for run in self._runs if run.changes == changes and not run.failure]

    def _failure_of(self, changes: Changes) -> Ending | None:
        return self._record.failure_of(changes)

    def _last_run_of(self, changes: Changes) -> int:
        return max((n for n, run in enumerate(self._runs) if run.changes == changes), default=-1)
