"""Slow transfers. A collective that is long because a peer came late is not one."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trimtab import signals
from trimtab_analysis import arrays
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import SLOWER, Steps, growth, is_in_a_pipeline
from trimtab_analysis.profiles.found import Found, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import beneath
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_of, share_in
from trimtab_analysis.profiles.timeline import Part, Row
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import Kind, Trace
from trimtab_analysis.words import seconds
from trimtab_core import phases
from trimtab_core.frames import AFTER_BACKWARD, AFTER_FORWARD
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding

# With nothing to compare with, communication is a finding from a third of the step up.
_DOMINANT = 1.5
# A pipeline spreads its collectives over many micro-batches, so there less is already too much.
_DOMINANT_IN_PIPELINE = 1.22
# Routes of one name may carry different amounts, and cross different switches.
_SLOW_ROUTE = 2.5
_ROUTES_SHOWN = 3
# Of the time, the share from which the exchange of gradients is a finding with no trace to go by.
_FILLS_THE_STEP = 0.45
_SEND_LESS = (
    "Send less or less often (larger batches, gradient accumulation, 16-bit gradients), "
    "overlap transfers with compute, or place the ranks on a faster network."
)
_TEST_THE_NETWORK = (
    "Test the network between the job's hosts: look for a port that has errors or a "
    "lower speed, and for other traffic."
)


def in_profiles(run: Run) -> Iterator[Found]:
    """The rank that waits least waited for nobody, so a cost counts only if every rank has it."""
    if len(run.ranks) < 2 or run.on_gpu or any(map(is_in_a_pipeline, run.ranks)):
        return
    if least := _on_every_rank(run, _is_beside_training):
        what = "collectives outside the passes"
        advice = "Gather such values once in many steps, and as one tensor."
    elif (least := _on_every_rank(run, lambda row: True)) is None:
        return
    elif _has_grown(run, least):
        least = replace(least, share=1 - (1 - least.share) / (1 - least.usual_share))
        what, advice = "slower transfers", _TEST_THE_NETWORK
    elif least.share >= _FILLS_THE_STEP and not least.timeline.last(signals.SHARDED):
        what, advice = "transfers", _SEND_LESS
    else:
        return
    timeline = least.timeline
    location = run.locate(timeline, least.rows, least.stretch.inside)
    sentence = f"{what} take {least.share:.0%} of the time{since(timeline, least.stretch)}."
    evidence = (
        f"Even the rank that waits least spends {seconds(least.seconds_per_step)} a step there."
    )
    finding = Finding(CAUSE.name, [], least.slowdown, [evidence], advice, location.lead(sentence))
    yield found_in(timeline, least.stretch, finding, location)


def _has_grown(run: Run, cost: Cost) -> bool:
    """Whether the transfers slowed, and not the ranks' machines or batches, which look alike."""
    timeline, stretch = cost.timeline, cost.stretch
    during, before = (Steps(timeline, each) for each in (stretch.inside, stretch.before))
    more = (cost.share - cost.usual_share) / max(1 - cost.usual_share, A_TENTH)
    of_the_run = more * share_in(
        timeline.stepping * stretch.inside, timeline.stepping, timeline.training
    )
    return (
        0 < during.own < SLOWER * before.own
        and more >= 1.5 * A_TENTH
        and (stretch.lasts or of_the_run >= A_TENTH)
        and during.run_queue - before.run_queue < more * during.seconds / 2
        and not any(map(growth, run.ranks))
    )


def _on_every_rank(run: Run, wanted: Callable[[Row], bool]) -> Cost | None:
    costs = [cost_of(each, each.of(Part.COMMUNICATION) & each.select(wanted)) for each in run.ranks]
    return min(filter(None, costs), key=lambda each: each.share) if all(costs) else None


def _is_beside_training(row: Row) -> bool:
    """Whether it is the user's own collective, as for logging, and not part of a pass."""
    in_a_pass = {phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER} & set(row.phases)
    by_torch = any(
        f.name.startswith("torch.distributed.distributed_c10d") for f in beneath(row.stack)[:3]
    )
    return by_torch and not in_a_pass and not row.state & (AFTER_FORWARD | AFTER_BACKWARD)


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Suspects particular links first, and then the network as a whole."""
    # What looks like a transfer on the ranks that were seen may be a wait for one that was not.
    if trace.missing_ranks or (usual is None and len(trace.ranks) < 2):
        return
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
    who = format_ranks(ranks) if ranks else "some ranks"
    where = f" to and from {who}" if len(ranks) == 1 else f" between {who}"
    yield Suspicion(
        CAUSE.name,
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
        CAUSE.name,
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
        _SEND_LESS if usual is None else _TEST_THE_NETWORK,
        notable=dominant if usual is None else 1.13,
        # Every healthy job communicates.
        is_telling=usual is not None,
    )


CAUSE = Cause(
    "communication",
    in_profiles,
    in_trace,
    profiles_decide=lambda run: run.can_compare_ranks,
    # A finding that names ranks is about a single link.
    needs_a_trace=lambda finding: bool(finding.ranks),
    is_symptom=True,
    is_vague=True,
    side_effect_of=CauseName.HOST_CONTENTION,
)
