"""Steps have grown, and no function or rank accounts for it. It may be by plan, or the machine."""

from collections.abc import Iterator

import numpy as np

from trimtab_analysis.causes import host_contention
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import Difference, growth
from trimtab_analysis.profiles.found import Found, Note, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.timeline import Part
from trimtab_analysis.traces.suspicion import Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds
from trimtab_core.states import CauseName, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

# One pass has grown by itself if it has done so this much more than any other.
_APART = 1.6
_COMPARED_WITH = {str(Trigger.EARLIER_RUNS): "in earlier runs", Trigger.LAGGING: "on other ranks"}


def in_profiles(run: Run) -> Iterator[Found | Note]:
    grown = list(filter(None, map(growth, run.ranks)))
    if len(grown) <= len(run.ranks) / 2:
        return
    difference = max(grown, key=lambda each: each.slowdown)
    timeline, stretch = difference.slow.timeline, difference.stretch
    slow_ranks = [each.slow.timeline.rank for each in grown]
    ranks = sorted(run.hosts) if len(grown) == len(run.ranks) else slow_ranks
    ratios, work = difference.part_ratios(), difference.work_ratio
    before, now = difference.usual.seconds, difference.slow.seconds
    first_step = timeline.first_steps[stretch.first]
    if difference.is_explained_by_work:
        yield Note(
            f"Steps grew from {seconds(before)} to {seconds(now)} around step {first_step:,}, with "
            f"{work:.2f} times the work in each, as from longer inputs or larger batches."
        )
    elif difference.trains_something_else:
        yield Note(may_be_by_plan(before, now, first_step))
    elif (
        work
        and len(ratios) > 1
        and max(ratios.values()) > _APART * sorted(ratios.values())[-2]
        and not run.on_gpu
    ):
        yield _one_pass(run, difference, ranks)
    elif difference.is_explained_by_run_queue or (
        not run.on_gpu and (work or (len(ratios) > 2 and difference.is_even))
    ):
        yield host_contention.slowed_alike(difference, ranks, "than before")
    else:
        yield Note(may_be_by_plan(before, now, first_step))


def may_be_by_plan(before: float, now: float, first_step: int) -> str:
    return (
        f"Steps grew from {seconds(before)} to {seconds(now)} around step {first_step:,}. Nothing "
        "shows a fault, and it may be by plan, as with longer inputs or larger batches."
    )


def _one_pass(run: Run, difference: Difference, ranks: list[int]) -> Found:
    timeline, stretch = difference.slow.timeline, difference.stretch
    ratios = difference.part_ratios()
    part = max(ratios, key=ratios.__getitem__)
    location = run.locate(timeline, timeline.of(part), stretch.inside)
    name = "optimizer's step" if part is Part.OPTIMIZER else f"{part.name.lower()} pass"
    sentence = (
        f"the {name} takes {ratios[part]:.2f} times as long as it did, for inputs of the same "
        f"size{since(timeline, stretch)}."
    )
    finding = Finding(
        CAUSE.name,
        ranks,
        difference.slowdown,
        ["The other passes have not slowed with it, so it is not the machine."],
        "Unless that is by plan, look for a graph or a state that is kept from step to step, and "
        "for values so small that they have become denormal.",
        location.lead(sentence),
    )
    return found_in(timeline, stretch, finding, location)


def rest_of_slowdown(trace: Trace, usual: Usual | None, slowdown: float) -> Finding:
    """The finding for what no other cause in a trace accounts for."""
    compute, step = np.median(trace.total(*COMPUTE), axis=1), trace.total(*Kind).mean()
    evidence = [
        f"A traced step takes {seconds(step)}, of which a typical rank computes for "
        f"{seconds(compute)}."
    ]
    if usual is not None:
        evidence.append(
            f"When the job was healthy, those were {seconds(usual.step_seconds)} and "
            f"{seconds(usual.compute)}."
        )
    evidence.append("No rank, loader, checkpoint or transfer stands out enough to account for it.")
    return Finding(
        cause=CAUSE.name,
        slowdown=round(slowdown, 3),
        summary="The job is slower than it was, and the trace does not show why.",
        evidence=evidence,
        advice="Look for what changed on every rank at once, such as longer inputs, a new phase "
        "of training or a power limit. `trimtab trace capture` shows the time of each operator.",
    )


def from_step_times(diagnosis: Diagnosis, *, was_traced: bool) -> Finding:
    """The finding for a slowdown of which only the times of steps are known."""
    advice = "It was not traced. While it is slow, run `trimtab trace on --steps 20` on it."
    if was_traced:
        advice = "Take a profile with `trimtab trace capture`, and compare it with an earlier one."
    usual, now = diagnosis.usual_step_seconds, diagnosis.step_seconds
    when = _COMPARED_WITH.get(diagnosis.trigger, "before")
    return Finding(
        cause=CAUSE.name,
        slowdown=now / usual,
        summary=f"Steps take {now / usual - 1:.0%} longer, for no cause that is clear.",
        evidence=[f"A step takes {seconds(now)}, and {seconds(usual)} {when}."],
        advice=advice,
    )


CAUSE = Cause(CauseName.UNEXPLAINED, in_profiles, is_symptom=True, is_vague=True)
