"""The user's own code takes time that is not the model's."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab_analysis.arrays import Mask
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles import suspects
from trimtab_analysis.profiles.comparing import Difference, Steps
from trimtab_analysis.profiles.found import Found, Shared, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Function, function_of, own_frames
from trimtab_analysis.profiles.stretches import (
    A_TENTH,
    Cost,
    cost_on_host,
    share_in,
    slowdown_of_job,
)
from trimtab_analysis.profiles.timeline import Part, Row, Timeline
from trimtab_core.frames import DEVICE_BUSY
from trimtab_core.states import CauseName

_WAITS = ("wait", "sleep", "select", "get", "acquire", "join", "readinto", "recv", "_recv")
_MOST_SUSPECTS = 40
# The loop's own lines always do a little of this and that.
_LEAST_INLINE = 0.125
# A GAN or a Q-network runs its own model without gradients in every step, though not for this long.
_LEAST_IN_INFERENCE = 0.25
_LEAST_IN_A_THREAD = 0.25


def in_profiles(run: Run) -> Iterator[Found]:
    rows_of = {timeline: suspects.suspects_in(run, timeline) for timeline in run.ranks}
    totals: defaultdict[suspects.Suspect, float] = defaultdict(float)
    for timeline, found in rows_of.items():
        for suspect, rows in found.items():
            totals[suspect] += float(timeline.total(rows) @ timeline.training)
    for suspect in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_SUSPECTS]:
        cost = functools.partial(_cost, run, rows_of, suspect)
        yield from (_found(run, each) for each in shared(run, cost))
    for function in sorted({each for timeline in run.ranks for each in _newcomers(run, timeline)}):
        cost = functools.partial(_cost_since_it_came, function)
        yield from (_found(run, each) for each in shared(run, cost))
    yield from _busy_threads(run)


def on_one_rank(run: Run, difference: Difference, function: Function) -> Found:
    """The finding for a function that the rank's peers do not run."""
    timeline, stretch = difference.slow.timeline, difference.stretch
    rows = _rows_within(timeline, function)
    share = share_in(timeline.total(rows), timeline.stepping, stretch.inside)
    cost = Cost(timeline, rows, stretch, share)
    return _found(run, next(shared(run, lambda each, _: cost if each is timeline else None)))


def _found(run: Run, each: Shared) -> Found:
    worst, location = each.worst, each.location
    what, advice = "takes", "Do this less often, make it cheaper, or move it out of the loop."
    if run.on_gpu and _synchronises(worst.timeline, worst.rows):
        what = "waits for the GPU, which then stands idle for"
        advice = "Keep such values on the GPU, and read them once in many steps."
    summary = f"{location or 'Code outside the passes'} {what} {each.share_of_time}."
    return each.found(CAUSE.name, location, summary, advice)


def _cost(
    run: Run,
    rows_of: dict[Timeline, dict[suspects.Suspect, Mask]],
    suspect: suspects.Suspect,
    timeline: Timeline,
    part: float,
) -> Cost | None:
    rows = rows_of[timeline].get(suspect)
    if rows is None or not (rows := rows & ~timeline.blamed).any():
        return None
    least = _LEAST_INLINE if suspect[0] in run.loop and not suspect[1] else A_TENTH
    inferring = timeline.total(rows & timeline.select(suspects.is_inference))
    if share_in(inferring, timeline.total(rows), timeline.training) > 0.3:
        least = _LEAST_IN_INFERENCE
    spoken_for = 0.0
    if run.on_gpu and _synchronises(timeline, rows):
        # The wait itself is the GPU's work. It costs the idleness that nothing else explains.
        spoken_for = share_in(timeline.total(timeline.blamed), timeline.stepping, timeline.training)
    cost = cost_on_host(timeline, rows, least=part * least, spoken_for=spoken_for)
    if cost is None or not cost.stretch.outside.any():
        return cost
    # A few samples may fall close together by chance.
    samples = timeline.counts[rows].sum(axis=0) @ cost.stretch.inside
    return cost if samples >= suspects.FEWEST_SAMPLES else None


def _synchronises(timeline: Timeline, rows: Mask) -> bool:
    waits = timeline.select(
        lambda row: row.stack and row.stack[-1].function in suspects.SYNCHRONISING
    )
    return share_in(timeline.total(rows & waits), timeline.total(rows), timeline.training) > 0.5


def _rows_within(timeline: Timeline, function: Function) -> Mask:
    return timeline.own & timeline.select(
        lambda row: not row.state & DEVICE_BUSY and function in map(function_of, row.stack)
    )


def _newcomers(run: Run, timeline: Timeline) -> list[Function]:
    """The functions that take time in the latest steps, and so may have begun to in mid-run."""
    latest = timeline.training * (np.cumsum(timeline.training[::-1])[::-1] <= 8)
    steps = Steps(timeline, latest)
    return [
        function
        for function, spent in steps.functions()[0].items()
        if function not in run.loop and spent > A_TENTH / 2 * steps.seconds
    ]


def _cost_since_it_came(function: Function, timeline: Timeline, part: float) -> Cost | None:
    cost = cost_on_host(timeline, _rows_within(timeline, function), least=part * A_TENTH)
    if part < 1:  # It is known to have come on another rank.
        return cost
    if cost is None or not cost.stretch.before.any():
        return None
    # Of the rank's own work, since early compilations or stalls make every other share small.
    spent, own = timeline.total(cost.rows), timeline.total(timeline.own)
    now, usual = (
        share_in(spent, own, each) for each in (cost.stretch.inside, cost.stretch.outside)
    )
    # The other steps must have enough samples that its absence from them is no chance.
    expected = now * (timeline.counts[timeline.own].sum(axis=0) @ cost.stretch.outside)
    return cost if usual < now / 6 and expected >= suspects.FEWEST_SAMPLES else None


def _busy_threads(run: Run) -> Iterator[Found]:
    """Another thread's Python keeps the interpreter from the steps, and slows all their parts."""

    def cost(timeline: Timeline, part: float) -> Cost | None:
        rows = timeline.of(Part.THREAD)
        rows &= timeline.select(_runs_users_python)
        return cost_on_host(timeline, rows, least=part * _LEAST_IN_A_THREAD)

    for each in shared(run, cost):
        worst, location = each.worst, each.location
        summary = f"{location} holds the interpreter from another thread for {each.share_of_time}."
        advice = "Every operation of a step then waits its turn. Move that work to another process."
        found = each.found(CAUSE.name, location, summary, advice)
        # Threads share the interpreter evenly at worst. Earlier steps, if any, give the real cost.
        slowdown = 1 + worst.share
        if found.usual_step_seconds:
            slowdown = max(slowdown, found.step_seconds / found.usual_step_seconds)
        found.finding.slowdown = slowdown_of_job(worst.timeline, worst.stretch, slowdown)
        worst.timeline.drag = worst.stretch.inside * (1 - 1 / slowdown)
        yield replace(found, slows_everything=True)


def _runs_users_python(row: Row) -> bool:
    """A thread that has just been busy is sampled while it waits, too."""
    return bool(own_frames(row.stack)) and row.stack[-1].function not in _WAITS


CAUSE = Cause(CauseName.USER_CODE, in_profiles)
