"""Brief stops that tables show, such as garbage collection."""

import numpy as np

from trimtab._shared.units import format_ranks
from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.replay import Remedy
from trimtab_analysis.suspicion import Basis, Suspicion
from trimtab_analysis.trace import Kind, Trace
from trimtab_analysis.words import seconds


def paused_passes(trace: Trace, stage: Ints, mended: Floats | float) -> Suspicion | None:
    """A few passes that take far longer than their like, while most take just as long."""
    rows = np.flatnonzero(trace.is_of(Kind.FORWARD, Kind.BACKWARD))
    times = (trace.seconds * mended)[rows]
    like = arrays.group_ids(stage[trace.lane[rows] // len(trace.steps)], trace.kind[rows])
    typical = arrays.low_medians(like, times)[like]
    is_long = times > 1.3 * typical
    extra = np.maximum(times - typical, 0)
    if not 0 < is_long.sum() < 0.12 * len(rows) or extra[is_long].sum() < extra.sum() / 2:
        return None
    factors = np.ones(len(trace.seconds))
    factors[rows[is_long]] = (typical / times)[is_long]
    return paused(trace, factors, "inside a pass, with no like delay in the batch's other pass")


def paused(trace: Trace, factors: Floats, where: str) -> Suspicion:
    lost = trace.seconds * (1 - factors)
    is_pause = lost > lost.max() / 20
    by_rank = arrays.sums(trace.lane // len(trace.steps), lost * is_pause, len(trace.ranks))
    is_chosen = by_rank > by_rank.max() / 10
    recur = is_chosen.mean() <= 0.5 and is_pause.sum() >= 3 * is_chosen.sum()
    ranks = trace.ranks[is_chosen].tolist() if recur else []
    whom = format_ranks(ranks) if ranks else "one rank after another"
    return Suspicion(
        "host_contention",
        Basis.PEERS,
        Remedy(factors),
        f"Pauses on {whom} hold the others up.",
        [
            f"There are {is_pause.sum():,} pauses of about {seconds(lost[is_pause])} in "
            f"{len(trace.steps)} steps, on {is_chosen.sum()} of {len(trace.ranks)} ranks.",
            f"They come {where}.",
        ],
        "Turn Python's automatic garbage collection off, and collect on every rank in the same "
        "step. If the pauses stay, look for other processes on the hosts.",
        ranks,
        is_sporadic=True,
    )
