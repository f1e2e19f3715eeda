"""Training stands still for saves."""

from collections.abc import Iterator

import numpy as np

from trimtab import signals
from trimtab_analysis import arrays
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stretches import Cost, highest_stretch, share_in, whole
from trimtab_analysis.profiles.timeline import Part, Timeline
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import NOTABLE_STALL, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import Kind, Trace
from trimtab_analysis.words import every, seconds
from trimtab_core.units import format_ranks

_ADVICE = "Save less often, save in the background, or write to faster storage."
# By the number of saves, the share of the time from which they are a finding. One save never is.
_LEAST_SHARE = {2: 0.25, 3: 0.125}


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        rows = timeline.of(Part.CHECKPOINT)
        saves, spent = timeline.signal(signals.SAVES), timeline.total(rows)
        later = highest_stretch(timeline, spent, timeline.lengths)
        for stretch in (*([later] if later and later.lasts else ()), whole(timeline)):
            share = share_in(spent, timeline.lengths, stretch.inside)
            least = _LEAST_SHARE.get(min(3, int(saves @ stretch.inside)))
            if least and share >= part * least:
                usual = share_in(spent, timeline.lengths, stretch.outside)
                return Cost(timeline, rows, stretch, share, usual)
        return None

    for saving in shared(run, cost):
        worst = saving.worst
        timeline, slices = worst.timeline, worst.stretch.inside
        count = timeline.signal(signals.SAVES) @ slices
        summary = saving.location.lead(f"saves take {saving.share_of_time}.")
        evidence = (
            f"There were {count:,.0f}, of {seconds(timeline.total(worst.rows) @ slices / count)} "
            f"each, {every(timeline.steps @ slices / count)}."
        )
        yield saving.found(CAUSE.name, saving.location, summary, _ADVICE, evidence=[evidence])


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    times = trace.total(Kind.CHECKPOINT)
    level = times.mean(axis=1)
    fair = np.zeros(len(level)) if usual is None else usual.checkpoint
    if (level - fair).max() <= 0:
        return
    chosen = arrays.most_of(level - fair)
    ranks = trace.ranks[chosen].tolist()
    longest = times.max(axis=0)
    saves = longest[longest > 0]
    evidence = [
        f"{len(saves)} of {len(longest)} steps have a checkpoint, which takes "
        f"{seconds(saves)} on {format_ranks(ranks)}.",
        f"That is {longest.mean() / trace.total(*Kind).mean():.0%} of the time traced.",
    ]
    if fair.any():
        evidence.append(
            f"It comes to {seconds(level[chosen])} a step, against {seconds(fair[chosen])} when "
            "the job was healthy."
        )
    yield Suspicion(
        CAUSE.name,
        # Whether a short trace holds a checkpoint is luck, so none there says nothing.
        Basis.USUAL if fair.any() else Basis.NOTHING,
        Remedy(trace.scaling(np.minimum(arrays.ratio(fair, level), 1)[:, None], Kind.CHECKPOINT)),
        "Training stands still while checkpoints are saved.",
        evidence,
        _ADVICE,
        ranks,
        notable=NOTABLE_STALL,
        is_sporadic=True,
        is_telling=False,
    )


CAUSE = Cause("checkpoint", in_profiles, in_trace, is_occasional=True)
