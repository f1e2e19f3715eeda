"""Slow transfers. A collective that is long because a peer came late is not one."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from trimtab._shared.units import format_ranks
from trimtab_analysis import arrays
from trimtab_analysis.replay import Remedy
from trimtab_analysis.suspicion import Basis, Suspicion, Usual
from trimtab_analysis.trace import Kind, Trace
from trimtab_analysis.words import seconds

# With nothing to compare with, communication is a finding from a third of the step up.
_DOMINANT = 1.5
# A pipeline spreads its collectives over many micro-batches, so there less is already too much.
_DOMINANT_IN_PIPELINE = 1.22
# Routes of one name may carry different amounts, and cross different switches.
_SLOW_ROUTE = 2.5
_ROUTES_SHOWN = 3


def suspect_links(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Particular links before the network as a whole."""
    if trace.exchanges.transfer.any():
        if usual is None:
            yield from _slow_routes(trace)
        yield from _all_transfers(trace, usual)


def _slow_routes(trace: Trace) -> Iterator[Suspicion]:
    exchanges, steps = trace.exchanges, len(trace.steps)
    route = exchanges.route
    # A meeting lasts until its last part ends, and a route is judged by its typical step.
    longest = arrays.largest(exchanges.meeting, exchanges.transfer)[exchanges.meeting]
    turn = arrays.group_ids(route, exchanges.lane % steps)
    in_step = (arrays.sums(turn, longest) / np.bincount(turn))[turn]
    level = arrays.low_medians(route, in_step)
    name = np.zeros(len(level), np.int64)
    name[route] = exchanges.name
    like = arrays.group_ids(name)
    fair = arrays.low_medians(like, level)[like]
    extra = (level - fair) * np.bincount(route) * (level > _SLOW_ROUTE * fair)
    if extra.max() <= 0:
        return
    is_slow = extra >= extra.max() / 10
    slow = sorted(np.flatnonzero(is_slow).tolist(), key=lambda each: -extra[each])
    members: dict[int, list[int]] = {each: [] for each in slow}
    route_and_rank = np.column_stack((route, trace.ranks[exchanges.lane // steps]))
    for each, rank in np.unique(route_and_rank[is_slow[route]], axis=0).tolist():
        members[each].append(rank)
    ranks = _singled_out({frozenset(each) for each in members.values()})
    where = f" to and from {format_ranks(ranks)}" if len(ranks) == 1 else " between some ranks"
    if len(ranks) > 1:
        where = f" between {format_ranks(ranks)}"
    yield Suspicion(
        "communication",
        Basis.PEERS,
        Remedy(transfers=np.where(is_slow, arrays.ratio(fair, level), 1)[route]),
        f"Transfers{where} are slow.",
        [
            f"{exchanges.names[name[each]]} on {format_ranks(members[each])} takes "
            f"{seconds(level[each])} once all have arrived, against "
            f"{seconds(fair[each])} elsewhere."
            for each in slow[:_ROUTES_SHOWN]
        ],
        "Test the network between those ranks' hosts: look for a port that has errors or a "
        "lower speed, and for a route that other traffic shares.",
        ranks,
    )


def _singled_out(routes: set[frozenset[int]]) -> list[int]:
    """The one rank that all slow routes share, or else the ends of the slow links."""
    counts = Counter(rank for members in routes for rank in members)
    shared = [rank for rank, count in counts.items() if count == len(routes)]
    if len(shared) == 1:
        return shared
    return sorted({rank for members in routes if len(members) == 2 for rank in members})


def _all_transfers(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    # A rank that waits for a straggler also sits through transfers that compute would have hidden.
    exposed = float(np.median(trace.total(Kind.TRANSFER), axis=1).min())
    fair = 0.0 if usual is None else float(usual.transfer.min())
    if exposed <= fair:
        return
    exchanges = trace.exchanges
    by_name = arrays.sums(exchanges.name, exchanges.transfer)
    most = int(by_name.argmax())
    dominant = _DOMINANT_IN_PIPELINE if trace.stages.any() else _DOMINANT
    against = "" if usual is None else f", against {seconds(fair)} when the job was healthy"
    yield Suspicion(
        "communication",
        Basis.NOTHING if usual is None else Basis.USUAL,
        Remedy(transfers=fair / exposed),
        "Much of each step goes on communication."
        if usual is None
        else "Communication has become slower.",
        [
            f"Once every rank has arrived, transfers hold a step up for {seconds(exposed)}, "
            f"{exposed / trace.total(*Kind).mean():.0%} of its time{against}.",
            f"Most of that is {exchanges.names[most]}, at "
            f"{seconds(exchanges.transfer[exchanges.name == most])} a call.",
        ],
        "Send less or less often (larger batches, gradient accumulation, 16-bit gradients), "
        "overlap transfers with compute, or place the ranks on a faster network."
        if usual is None
        else "Test the network between the job's hosts: look for a port that has errors or a "
        "lower speed, and for other traffic.",
        notable=dominant if usual is None else 1.13,
    )
