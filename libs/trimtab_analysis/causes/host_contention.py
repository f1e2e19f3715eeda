"""The machine, and no code, is what holds the job back."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab import signals
from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import Difference
from trimtab_analysis.profiles.found import Found, found_in, shared, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_of
from trimtab_analysis.profiles.timeline import Timeline
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.stragglers import Stragglers
from trimtab_analysis.traces.suspicion import NOTABLE, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Cure, Finding

# The least slowdown that counts with nothing to compare with. Healthy jobs wait for cores too.
_NOTABLE_CROWDING = 1.35
_ADVICE = (
    "Stop or move what else runs on the job's hosts, give the job more cores, or run fewer "
    "threads and loader workers for each rank."
)
# These findings rank low: shared machines are often busy, which must not hide faults in the code.
_WEIGHT = 0.05


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        queued, no_rows = timeline.signal(signals.RUN_QUEUE), timeline.of()
        queued = queued * arrays.ratio(timeline.stepping, timeline.lengths)
        risen = cost_of(timeline, no_rows, least=part * 1.5 * A_TENTH, amounts=queued)
        is_crowded = risen and risen.slowdown >= 1 + part * (_NOTABLE_CROWDING - 1)
        return risen if is_crowded or (risen and risen.stretch.before.any()) else None

    for each in shared(run, cost) if not run.on_gpu else ():
        worst = each.worst
        evidence = [f"The job is ready to run with no core free for {worst.share:.0%} of the time."]
        if worst.stretch.outside.any():
            evidence.append(f"In the other steps that was {worst.usual_share:.0%}.")
        finding = Finding(
            CAUSE.name,
            each.ranks,
            worst.slowdown * (1 - worst.usual_share),
            evidence,
            _ADVICE,
            f"The job has fewer free cores than it needs{each.on_ranks}{each.since}.",
            cures=[Cure("threads", "fewer")],
        )
        found = found_in(worst.timeline, worst.stretch, finding, Location(), _WEIGHT)
        yield replace(found, slows_everything=True)


def slowed_alike(difference: Difference, ranks: list[int], against: str) -> Found:
    """`against` says what the steps are compared with, such as "than before"."""
    timeline = difference.slow.timeline
    parts = ", ".join(
        f"{part.name.lower()} {ratio:.2f}" for part, ratio in difference.part_ratios().items()
    )
    evidence = [
        f"A step's own work takes {seconds(difference.slow.own)}, against "
        f"{seconds(difference.usual.own)}"
        f"{', for inputs of the same size' if difference.work_ratio else ''}.",
        f"Times as long, by part: {parts}. No function stands out."
        if parts
        else "No function stands out.",
    ]
    if difference.is_explained_by_run_queue:
        evidence.append(f"It waits {seconds(difference.slow.run_queue)} a step for a core.")
    finding = Finding(
        CAUSE.name,
        ranks,
        difference.slowdown,
        evidence,
        "No code is at fault. Look for what else runs on the host, or shares its processors, and "
        "for a clock that is throttled.",
        f"The machine is slow: every part of a step takes about {difference.ratio - 1:.0%} longer "
        f"{against}{since(timeline, difference.stretch)}.",
    )
    weight = _WEIGHT if difference.is_explained_by_run_queue else 0.0
    found = found_in(timeline, difference.stretch, finding, Location(), weight)
    return replace(found, slows_everything=True)


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    yield from _shared_cores(trace, usual)
    if trace.total(Kind.PAUSE).any():
        factors = trace.scaling(np.zeros(1), Kind.PAUSE)
        yield _paused(trace, factors, "in garbage collection, or while a pass is ready to start")
    yield from _crowding(trace, usual)


def _shared_cores(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Some ranks are slower than their peers because they wait for a core."""
    found = Stragglers(trace, usual)
    if not (chosen := found.lacks_a_core).any():
        return
    ranks = trace.ranks[chosen].tolist()
    waits = (
        f"{subject(ranks, 'is', 'are')} ready to run with no core free for "
        f"{seconds(trace.run_queue[chosen])} a step, and the others for "
        f"{seconds(trace.run_queue[~chosen])}."
    )
    yield found.suspicion(
        CAUSE.name,
        chosen,
        f"{subject(ranks, 'has', 'have')} to share a core with something else.",
        [waits, *found.evidence(chosen)],
        f"Find what else runs on the host of {format_ranks(ranks)}, and stop or move it, or give "
        "the job cores of its own.",
    )


def _crowding(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Most ranks wait for a core, so that none stands out."""
    compute = trace.total(*COMPUTE).mean(axis=1)
    queued = np.minimum(trace.run_queue, compute)
    lost = np.minimum(queued, np.quantile(queued, 0.5, method="lower"))
    in_transfer, against = 0.0, ""
    transfer = float(trace.total(Kind.TRANSFER).mean(axis=1).min())
    if usual is not None:
        grown = np.maximum(lost - usual.run_queue, 0)
        lost = np.clip(compute - usual.compute, 0, grown)
        # The rest of the wait came on waking in collectives, and made those look slow.
        in_transfer = max(0, min(np.median(grown - lost), transfer - usual.transfer.min()))
        against = f", against {seconds(usual.run_queue)} when the job was healthy"
    if not np.median(lost) + in_transfer > 0:
        return
    yield Suspicion(
        CAUSE.name,
        Basis.NOTHING if usual is None else Basis.USUAL,
        Remedy(
            trace.scaling(arrays.ratio(compute - lost, compute)[:, None], *COMPUTE),
            1 - in_transfer / transfer if transfer else 1.0,
        ),
        "The job has fewer free cores than it needs.",
        [f"A rank is ready to run with no core free for {seconds(queued)} a step{against}."],
        _ADVICE,
        trace.ranks[arrays.most_of(queued)].tolist(),
        notable=_NOTABLE_CROWDING if usual is None else NOTABLE,
    )


def paused_passes(trace: Trace, stage: Ints, mended: Floats) -> Suspicion | None:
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
    return _paused(trace, factors, "inside a pass, with no like delay in the batch's other pass")


def _paused(trace: Trace, factors: Floats, where: str) -> Suspicion:
    lost = trace.seconds * (1 - factors)
    is_pause = lost > lost.max() / 20
    by_rank = arrays.sums(trace.lane // len(trace.steps), lost * is_pause, len(trace.ranks))
    is_chosen = by_rank > by_rank.max() / 10
    recur = is_chosen.mean() <= 0.5 and is_pause.sum() >= 3 * is_chosen.sum()
    ranks = trace.ranks[is_chosen].tolist() if recur else []
    whom = format_ranks(ranks) if ranks else "one rank after another"
    return Suspicion(
        CAUSE.name,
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


CAUSE = Cause(
    CauseName.HOST_CONTENTION,
    in_profiles,
    in_trace,
    profiles_decide=lambda run: not run.on_gpu,
    is_symptom=True,
    is_vague=True,
)
