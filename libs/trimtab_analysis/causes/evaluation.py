"""Evaluation takes more of the run than it ordinarily does."""

from collections.abc import Iterator

import numpy as np

from trimtab import signals
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import locate
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, Stretch, share_in
from trimtab_analysis.profiles.timeline import Part, Row, Stack, Timeline
from trimtab_analysis.words import every, seconds
from trimtab_core import phases
from trimtab_core.frames import INTERPRETING, LOOPING

# By the number of evaluations, the share of the time from which they are a finding.
_LEAST_SHARE = {1: 0.55, 2: 0.3, 3: 0.25}


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        # The last evaluation comes after the last step, and counts if it was not the only one.
        slices = timeline.training.copy()
        slices[-1] = slices[-1] or not timeline.steps[-1]
        rows = timeline.of(Part.EVALUATION)
        count = int(timeline.signal(signals.EVALUATIONS) @ slices)
        share = share_in(timeline.total(rows), timeline.lengths, slices)
        # Scoring the predictions in Python is never ordinary at a tenth of the run.
        avoidable = rows & timeline.select(_is_python_around_the_model)
        in_python = share_in(timeline.total(avoidable), timeline.lengths, slices)
        if count > 1 and in_python >= max(part * A_TENTH, share / 2):
            return Cost(timeline, avoidable, Stretch(slices, 0 * slices), in_python)
        if count and share >= part * _LEAST_SHARE[min(3, count)]:
            return Cost(timeline, rows, Stretch(slices, 0 * slices), share)
        return None

    for each in shared(run, cost):
        worst = each.worst
        timeline, slices = worst.timeline, worst.stretch.inside
        weights = timeline.seconds @ slices
        stacks = (
            (_outside_the_model(timeline.rows[n].stack), weights[n])
            for n in np.flatnonzero(worst.rows)
        )
        location = locate(stacks, run.loop)
        count = float(timeline.signal(signals.EVALUATIONS) @ slices)
        spent, total = weights @ worst.rows, timeline.lengths @ slices
        sentence = (
            f"evaluation takes {worst.share:.0%} of the time{each.on_ranks}, "
            f"{seconds(spent)} of {seconds(total)}."
        )
        evidence = (
            f"It ran {count:,.0f} time{'s' * (round(count) != 1)} for {seconds(spent / count)}, "
            f"{every(timeline.steps @ slices / count)}."
        )
        advice = "Evaluate less often or on a sample, in larger batches, and with no gradients."
        if not (worst.rows == timeline.of(Part.EVALUATION)).all():
            advice = "The model is not what takes the time. Work the metric out on whole tensors."
        yield each.found(CAUSE.name, location, location.lead(sentence), advice, evidence=[evidence])


def _is_python_around_the_model(row: Row) -> bool:
    is_around = not {phases.FORWARD, phases.INFERENCE, phases.LOADING} & set(row.phases)
    return is_around and bool(row.state & (INTERPRETING | LOOPING))


def _outside_the_model(stack: Stack) -> Stack:
    return stack[: next((n for n, f in enumerate(stack) if f.function == "forward"), len(stack))]


CAUSE = Cause("evaluation", in_profiles)
