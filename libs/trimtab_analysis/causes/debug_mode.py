"""A mode that is meant for finding a fault has been left on."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import Steps
from trimtab_analysis.profiles.found import Found, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location, beneath, own_frames
from trimtab_analysis.profiles.stretches import Cost, Stretch, share_in
from trimtab_analysis.profiles.timeline import Timeline
from trimtab_core.units import format_ranks
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Cure, Finding


def in_profiles(run: Run) -> Iterator[Found]:
    for name in sorted({mode.name for each in run.ranks for mode in each.modes}):
        costs = {each: cost for each in run.ranks if (cost := _cost(each, name))}
        if not costs:
            continue
        for timeline, (_, own) in costs.items():
            timeline.blamed |= own.rows
        mode, worst = max(costs.values(), key=lambda each: each[1].share)
        ranks = [each.rank for each in costs]
        is_everywhere = len(ranks) == len(run.ranks)
        location = Location(own_frames(worst.timeline.stacks[mode.stack])[::-1])
        sentence = (
            f"{name} is left on{'' if is_everywhere else f' on {format_ranks(ranks)}'}"
            f"{since(worst.timeline, worst.stretch)}."
        )
        evidence = (
            f"It takes at least {worst.share:.0%} of the time. " * (worst.share >= 0.01)
            + "What it adds in native code cannot be told from the model's own time."
        )
        finding = Finding(
            CAUSE.name,
            sorted(run.hosts) if is_everywhere else ranks,
            worst.slowdown,
            [evidence],
            mode.cure,
            location.lead(sentence),
            cures=[Cure("debug_modes", "off")],
        )
        found = found_in(worst.timeline, worst.stretch, finding, location)
        yield replace(found, slows_everything=True)


def _cost(timeline: Timeline, name: str) -> tuple[native.DebugMode, Cost] | None:
    mode = next((each for each in timeline.modes if each.name == name), None)
    if mode is None:
        return None
    last = mode.last_step if mode.HasField("last_step") else math.inf
    is_on = (np.array(timeline.last_steps) >= mode.first_step) & (
        np.array(timeline.first_steps) <= last
    )
    stretch = Stretch(timeline.training * is_on, timeline.training * ~is_on)
    on_for = share_in(timeline.lengths * is_on, timeline.lengths, timeline.training)
    if stretch.inside.sum() < 2 or not (stretch.lasts or on_for > 0.5):
        return None
    modules = tuple(mode.modules)
    rows = timeline.select(lambda row: any(f.name.startswith(modules) for f in beneath(row.stack)))
    rows &= timeline.own
    share = share_in(timeline.total(rows), timeline.stepping, stretch.inside)
    if stretch.before.any():
        now, before = (Steps(timeline, each).seconds for each in (stretch.inside, stretch.before))
        share = max(share, 1 - before / now if now else 0)
    return mode, Cost(timeline, rows, stretch, share)


# Most of what a debug mode costs cannot be measured, and it is the easiest fault to mend.
CAUSE = Cause("debug_mode", in_profiles, least_cost=0.2)
