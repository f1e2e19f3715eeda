"""Compares two runs' summaries, and decides the gate."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from trimtab_analysis.diff.changes import changes
from trimtab_analysis.diff.drift import split
from trimtab_analysis.diff.ledger import PAUSES, Ledger
from trimtab_analysis.diff.machine import UNMOVED, Reading, models_differ, read_machine
from trimtab_analysis.diff.setups import differences, unknowns
from trimtab_analysis.profiles.comparing import MORE_WORK
from trimtab_core import phases
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import Diff, Gate, PhaseTime, RunSummary, RunTotals
from trimtab_search.statistics import ratio_interval

# However even its steps are, no run repeats more closely than this.
_LEAST_ERROR = 0.02
# An interval that the steps cannot bound reaches this many times the ratio, either way.
_UNBOUNDED = 10.0
_PAUSE_NAMES = {phases.EVALUATION: "Evaluation is", phases.CHECKPOINT: "Saves are"}
_ENDINGS = {
    RunState.RUNNING: "is still running",
    RunState.FAILED: "failed",
    RunState.OOM_KILLED: "ran out of memory",
    RunState.LOST: "was lost",
    RunState.SUSPENDED: "was suspended",
}


def diff_runs(old: RunSummary, new: RunSummary, fail_on_slowdown: float | None = None) -> Diff:
    """Summaries from outside must have passed `check_summary`."""
    diff = Diff(old=old.totals, new=new.totals, differences=differences(old.setup, new.setup))
    diff.notes = [*_about_run("old", old), *_about_run("new", new), *_about_pair(old, new)]
    if old.blocks and new.blocks:
        if machine := read_machine(old, new):
            diff.machine_slowdown = math.exp(machine.log)
        are_sampled = _is_sampled(old) and _is_sampled(new)
        ledger = Ledger(old, new) if are_sampled else Ledger(_whole_steps(old), _whole_steps(new))
        diff.slowdown, diff.interval = ledger.slowdown, _interval(old, new, ledger)
        diff.rest_slowdown, diff.rest_interval = diff.slowdown, diff.interval
        if are_sampled:
            drift = UNMOVED if old.on_gpu and new.on_gpu else machine
            found, most = split(ledger, drift), _most_rest(ledger, drift or UNMOVED)
            diff.rest_slowdown = min(found.rest, most)
            diff.rest_interval = [min(each, most) for each in found.interval]
            diff.changes = changes(ledger, found)
            diff.notes += _about_pauses(old, new, ledger)
        diff.shared_slowdown = diff.slowdown / diff.rest_slowdown
        diff.notes += _about_steps(old, new, ledger)
    diff.notes += unknowns(old.setup, new.setup)
    if fail_on_slowdown is not None:
        diff.gate = _gate(diff, fail_on_slowdown)
    return diff


def _most_rest(ledger: Ledger, machine: Reading) -> float:
    """Larger steps save on some costs, and the functions that save nothing have not slowed."""
    if ledger.work_ratio < MORE_WORK:
        return math.inf
    return max(1.0, ledger.slowdown / math.exp(machine.log))


def _is_sampled(run: RunSummary) -> bool:
    return any(each.samples for each in run.stacks)


def _whole_steps(run: RunSummary) -> RunSummary:
    seconds = sum(each.seconds_per_step for each in run.phases)
    return replace(run, phases=[PhaseTime("", seconds)], stacks=[])


def _gate(diff: Diff, threshold: float) -> Gate:
    limit = f"{100 * threshold:g}%"
    if diff.rest_slowdown is None or diff.shared_slowdown is None:
        return Gate(threshold, False, "The gate fails, since the runs' speeds cannot be compared.")
    rest, shared = diff.rest_slowdown - 1, diff.shared_slowdown - 1
    beyond = "beyond what all functions share, " if shared else ""
    found = f"{beyond}the time for the same work changed by {rest:+.1%}, and {limit} is allowed."
    if rest > threshold:
        reason = f"The gate fails: {found}"
        if diff.rest_interval[0] - 1 < threshold / 2:
            reason += " These runs cannot rule out noise; longer ones would tell."
        return Gate(threshold, False, reason)
    reason = f"The gate passes: {found}"
    if shared > threshold:
        reason += f" It does not count the {shared:+.1%} that they share."
    if (most := diff.rest_interval[1] - 1) > threshold:
        reason += f" These runs cannot rule out {most:+.0%}; longer ones would tell."
    return Gate(threshold, True, reason)


def _interval(old: RunSummary, new: RunSummary, ledger: Ledger) -> list[float]:
    bounds = None
    if min(len(old.blocks), len(new.blocks)) > 1:
        bounds = ratio_interval(
            *([b / fmean(run.blocks) for b in run.blocks] for run in (new, old))
        )
    low, high = np.clip(bounds or (0, math.inf), 1 / _UNBOUNDED, _UNBOUNDED).tolist()
    pauses = np.array([entry.phase in PAUSES for entry in ledger.entries])
    in_pauses = sum(
        (pauses @ side.covariance @ pauses) / side.seconds.sum() ** 2
        for side in (ledger.old, ledger.new)
    )
    further = math.hypot(_LEAST_ERROR, 2 * math.sqrt(max(0.0, in_pauses)))
    below, above = (min(math.hypot(math.log(each), further), 10) for each in (low, high))
    return [ledger.slowdown / math.exp(below), ledger.slowdown * math.exp(above)]


def _about_run(which: str, run: RunSummary) -> Iterator[str]:
    totals = run.totals or RunTotals()
    if ending := _ENDINGS.get(totals.state):  # type: ignore[call-overload]
        compared = ", and the steps that it made are compared" if run.blocks else ""
        yield f"The {which} run {ending}{compared}."
    if not run.blocks and totals.steps:
        yield (
            f"The {which} run made too few steps to time: it takes four, and over a second of "
            "them after the first."
        )
    elif not run.blocks:
        yield (
            f"No steps were seen in the {which} run. `trimtab run` finds those of PyTorch and JAX; "
            "in any other loop, put `with trimtab.init().step():` around each."
        )
    elif not _is_sampled(run):
        yield (
            f"Of the {which} run only the times of steps are known, so no function can be named, "
            "and no drift of the machine is set apart."
        )


def _about_pair(old: RunSummary, new: RunSummary) -> Iterator[str]:
    before, after = old.totals or RunTotals(), new.totals or RunTotals()
    if before.job != after.job:
        yield f"The old run is of the job {before.job}, and the new one of {after.job}."
    elif before.run_id and before.run_id == after.run_id:
        yield "The old run and the new one are the same run; run the job again to see a change."
    if models_differ(old, new):
        yield (
            "The runs were on different models of CPU, so only a function that stands well apart "
            "from the others is told from the machine."
        )


def _about_steps(old: RunSummary, new: RunSummary, ledger: Ledger) -> Iterator[str]:
    before, after = old.totals or RunTotals(), new.totals or RunTotals()
    if not (before.work_per_step and after.work_per_step):
        yield (
            "The work in a step is not known for both runs, so steps count as equal. "
            "`job.step(work=N)` gives it."
        )
    elif not 1 / MORE_WORK < ledger.work_ratio < MORE_WORK:
        yield (
            f"A new step does {ledger.work_ratio:.3g} times the work of an old one, and times are "
            "compared for the same work."
        )
    if max(before.ranks, after.ranks) > 1 and _is_sampled(old) and _is_sampled(new):
        yield (
            f"The times are those of the rank that the others wait for: rank {before.rank} in the "
            f"old run, and rank {after.rank} in the new."
        )
    if new.on_gpu:
        yield "On a GPU, time shows in the function that waits for the device."


def _about_pauses(old: RunSummary, new: RunSummary, ledger: Ledger) -> Iterator[str]:
    counted = {entry.phase for entry in ledger.entries}
    for other, run in (("new", old), ("old", new)):
        for name in (each.name for each in run.phases if each.name not in counted):
            what = _PAUSE_NAMES[name]
            yield f"{what} left out, since the {other} run ended before its first was due."
