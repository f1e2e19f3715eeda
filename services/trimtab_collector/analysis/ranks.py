"""Uneven compute: between the ranks of a stage, then from step to step, then between stages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trimtab._shared.units import format_ranks
from trimtab_collector.analysis import arrays
from trimtab_collector.analysis.arrays import Floats, Ints, Mask
from trimtab_collector.analysis.replay import Remedy
from trimtab_collector.analysis.suspicion import NOTABLE, Basis, Suspicion, Usual
from trimtab_collector.analysis.trace import COMPUTE, Kind, Trace
from trimtab_collector.analysis.words import seconds, subject

# Sound machines of one kind differ by less.
_LEAST_EXCESS = 0.06
# The share of a rank's extra time that its wait for a core must explain.
_CONTENDED = 0.55
# Below this spread of a step's compute, as a share of it, the differences are jitter.
_LEAST_SPREAD = 0.07
_CORRELATED = 0.5
# Standard deviations of a normal distribution.
_THREE_QUARTERS_WITHIN = 1.15


@dataclass(frozen=True)
class Stragglers:
    """By rank and step, where not by rank."""

    is_slow: Mask
    compute: Floats
    # What each would have taken at its peers' pace.
    fair: Floats


def suspect_compute(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    stage = arrays.group_ids(trace.stages)
    found = _stragglers(trace, stage, usual)
    queued = trace.run_queue - (
        arrays.low_medians(stage, trace.run_queue)[stage] if usual is None else usual.run_queue
    )
    is_contended = found.is_slow & (
        queued >= _CONTENDED * (found.compute - found.fair).mean(axis=1)
    )
    if is_contended.any():
        yield _contended(trace, found, is_contended)
    if (is_faulty := found.is_slow & ~is_contended).any():
        yield _slow_rank(trace, found, is_faulty, stage)
    mended = _remedy(trace, found, found.is_slow).entries
    yield from _uneven_steps(trace, stage, mended, np.maximum(queued, 0) * ~found.is_slow)
    yield from _uneven_stages(trace, stage, mended)


def _stragglers(trace: Trace, stage: Ints, usual: Usual | None) -> Stragglers:
    compute = trace.total(*COMPUTE)
    is_slow, fair = np.zeros(len(stage), np.bool_), compute.copy()
    for number in range(stage.max() + 1):
        peers = stage == number
        if peers.sum() > 1:
            before = None if usual is None else usual.compute[peers]
            is_slow[peers], fair[peers] = _among_peers(compute[peers], before)
    return Stragglers(is_slow, compute, fair)


def _among_peers(compute: Floats, usual: Floats | None) -> tuple[Mask, Floats]:
    count, steps = compute.shape
    # A rank that had more to do when the job was healthy is allowed as much now.
    allowance = np.ones((count, 1))
    if usual is not None:
        allowance[:, 0] = arrays.ratio(usual, np.quantile(usual, [0.5], method="lower"))
        allowance[allowance < 1 + _LEAST_EXCESS] = 1
    own = compute / allowance
    level = np.median(own, axis=1)
    is_reference = level <= np.quantile(level, 0.5, method="lower")
    if usual is not None:
        is_unchanged = level * allowance[:, 0] < usual * (1 + _LEAST_EXCESS)
        if 0 < is_unchanged.sum() < is_reference.sum():
            is_reference = is_unchanged

    def lead_over(reference: Mask) -> Floats:
        return arrays.ratio(own, np.median(own[reference], axis=0)) - 1

    # The faster half is faster partly by luck, so it serves only to choose the sound ranks.
    is_sound = np.median(lead_over(is_reference), axis=1) < _LEAST_EXCESS
    is_sound |= level <= level[is_reference].max()
    lead = lead_over(is_sound)
    excess = np.median(lead, axis=1, keepdims=True)
    varying = ~is_sound if count == 2 and not is_sound.all() else np.ones(count, np.bool_)
    deviations = np.abs(arrays.ratio(1 + lead, 1 + excess) - 1)[varying]
    noise = np.quantile(deviations, 0.75) / _THREE_QUARTERS_WITHIN
    # The more ranks there are, the further out the unluckiest of them is.
    chance = (math.sqrt(2 * math.log(count)) + 2) * 1.25 * noise / math.sqrt(steps)
    if noise > 2 * _LEAST_SPREAD:
        chance *= 1.6  # The batches are uneven, and a run of large ones is the likelier story.
    is_behind = lead > excess / 3
    is_overtaken = ~is_behind & (lead[is_sound].max(axis=0) - lead > excess / 2)
    is_slow = (
        ~is_sound
        & (excess[:, 0] > max(_LEAST_EXCESS, chance))
        & (is_behind.mean(axis=1) >= 0.65)
        & (is_overtaken.mean(axis=1) <= 0.15)
    )
    # Beside a rank that is far behind, one that is a little behind is no part of the fault.
    is_slow &= excess[:, 0] >= min(0.15, excess[is_slow].max(initial=0) / 2)
    if not is_slow.any():
        is_slow = _slow_at_times(own)
    if is_slow.any():
        lead = lead_over(~is_slow)
    return is_slow, compute / np.maximum(1 + lead, 1)


def _slow_at_times(compute: Floats) -> Mask:
    """The one rank, if any, that is far behind in many steps while no other ever is."""
    lead = arrays.ratio(compute, np.quantile(compute, 0.5, axis=0, method="lower")) - 1
    behind = np.where(lead > 2 * _LEAST_EXCESS, lead, 0)
    is_often = (behind > 0).sum(axis=1) >= max(4, compute.shape[1] / 4)
    is_slow: Mask = is_often & (behind.sum(axis=1) > 0.96 * behind.sum())
    return is_slow


def _remedy(trace: Trace, found: Stragglers, chosen: Mask) -> Remedy:
    factors = np.where(chosen[:, None], arrays.ratio(found.fair, found.compute), 1)
    return Remedy(trace.scaling(factors, *COMPUTE))


def _times(found: Stragglers, chosen: Mask, steps: Mask) -> float:
    return float(found.compute[chosen][:, steps].sum() / found.fair[chosen][:, steps].sum())


def _notable(found: Stragglers, chosen: Mask, steps: Mask) -> float:
    """The others' jitter hides part of what a plainly slow rank costs."""
    return 1.05 if _times(found, chosen, steps) > 1.13 else NOTABLE


def _behind(trace: Trace, found: Stragglers, chosen: Mask) -> tuple[Mask, str]:
    """The steps in which the chosen ranks are behind, and a sentence on by how much."""
    compute, fair = found.compute[chosen].mean(axis=0), found.fair[chosen].mean(axis=0)
    steps = compute - fair >= (compute - fair).mean() / 3
    peers = "its" if chosen.sum() == 1 else "their"
    where = " in the same stage" if np.ptp(trace.stages) else ""
    return steps, (
        f"{subject(trace.ranks[chosen].tolist(), 'computes', 'compute')} for "
        f"{seconds(compute[steps])} a step, against {seconds(fair[steps])} for {peers} peers"
        f"{where}, in {steps.sum()} of {len(steps)} steps."
    )


def _victims(trace: Trace, chosen: Mask) -> list[str]:
    waiting = trace.total(Kind.WAITING).mean(axis=1)
    if np.median(waiting[~chosen]) <= 1.5 * np.median(waiting[chosen]):
        return []
    return [
        f"The other ranks wait {seconds(waiting[~chosen])} a step for their peers, and "
        f"{format_ranks(trace.ranks[chosen].tolist())} only {seconds(waiting[chosen])}: their "
        "long collectives are the effect, and not the cause."
    ]


def _slow_rank(trace: Trace, found: Stragglers, chosen: Mask, stage: Ints) -> Suspicion:
    ranks = trace.ranks[chosen].tolist()
    steps, sentence = _behind(trace, found, chosen)
    times = _times(found, chosen, steps)
    evidence = [sentence, *_victims(trace, chosen)]
    if trace.run_queue.any():
        evidence.append(
            f"The wait for a core, {seconds(trace.run_queue[chosen])} a step, does not explain it."
        )
    return Suspicion(
        "slow_rank",
        Basis.PEERS,
        _remedy(trace, found, chosen),
        f"{subject(ranks, 'takes', 'take')} {times:.2f} times as long to compute as the others.",
        evidence,
        f"Check the machine of {format_ranks(ranks)} for a throttled or shared device, and the "
        "program for work that the other ranks do not do. If it is the machine, replace it.",
        ranks,
        notable=_notable(found, chosen, steps),
        is_sporadic=steps.mean() < 0.65,
    )


def _contended(trace: Trace, found: Stragglers, chosen: Mask) -> Suspicion:
    ranks = trace.ranks[chosen].tolist()
    steps, sentence = _behind(trace, found, chosen)
    return Suspicion(
        "host_contention",
        Basis.PEERS,
        _remedy(trace, found, chosen),
        f"{subject(ranks, 'has', 'have')} to share a core with something else.",
        [
            f"{subject(ranks, 'is', 'are')} ready to run with no core free for "
            f"{seconds(trace.run_queue[chosen])} a step, and the others for "
            f"{seconds(trace.run_queue[~chosen])}.",
            sentence,
            *_victims(trace, chosen),
        ],
        f"Find what else runs on the host of {format_ranks(ranks)}, and stop or move it, or give "
        "the job cores of its own.",
        ranks,
        notable=_notable(found, chosen, steps),
        is_sporadic=steps.mean() < 0.65,
    )


def _stage_means(values: Floats, stage: Ints) -> Floats:
    """For each rank and step, the mean over the ranks of its stage."""
    totals = np.zeros((stage.max() + 1, values.shape[1]))
    np.add.at(totals, stage, values)
    return (totals / np.bincount(stage)[:, None])[stage]


def _passes(trace: Trace, stage: Ints, mended: Floats | float) -> tuple[Floats, Floats]:
    """The forward and backward time of each batch, over the mean of its stage."""
    if len(trace.micro_batch):
        rows = trace.is_of(Kind.FORWARD, Kind.BACKWARD)
        batch = arrays.group_ids(trace.lane[rows], trace.micro_batch[rows])
        rank = np.zeros(batch.max(initial=-1) + 1, np.int64)
        rank[batch] = trace.lane[rows] // len(trace.steps)
        times = (trace.seconds * mended)[rows]
        passes = [
            arrays.sums(batch, times * (trace.kind[rows] == kind))
            for kind in (Kind.FORWARD, Kind.BACKWARD)
        ]
    else:
        rank = np.repeat(np.arange(len(stage)), len(trace.steps))
        passes = [trace.total(k, scaled=mended).ravel() for k in (Kind.FORWARD, Kind.BACKWARD)]
    counts = np.bincount(stage[rank])[stage[rank]]
    forward, backward = (
        arrays.ratio(times * counts, arrays.sums(stage[rank], times)[stage[rank]])
        for times in passes
    )
    return forward, backward


def _uneven_steps(
    trace: Trace, stage: Ints, mended: Floats | float, queued: Floats
) -> Iterator[Suspicion]:
    compute = trace.total(*COMPUTE, scaled=mended)
    even = _stage_means(compute, stage)
    factors = trace.scaling(arrays.ratio(even, compute), *COMPUTE)
    forward, backward = _passes(trace, stage, mended)
    vary = len(forward) > 2 and min(forward.std(), backward.std()) > 1e-6
    correlation = float(np.corrcoef(forward, backward)[0, 1]) if vary else 0.0
    peers = int(np.bincount(stage).max())
    spreads = arrays.ratio(compute, even).std(axis=0) * math.sqrt(peers / max(1, peers - 1))
    spread = float(np.median(spreads))
    has_micro_batches = len(trace.micro_batch) and len(forward)
    if has_micro_batches:
        # In a pipeline, one long micro-batch holds up the stages around it.
        like = trace.lane * len(Kind) + trace.kind
        times = trace.seconds * mended
        means = arrays.sums(like, times)[like] / np.bincount(like)[like]
        factors *= np.where(trace.is_of(Kind.FORWARD, Kind.BACKWARD), arrays.ratio(means, times), 1)
        if correlation < _CORRELATED and (pauses := _paused_passes(trace, stage, mended)):
            yield pauses
            return
        spread = max(spread, float(forward.std()))
    slowest, mean = compute.max(axis=0), compute.mean(axis=0)
    # A rank that stands far out among many adds little to the spread.
    stands_out = np.median(arrays.ratio(compute, even).max(axis=0)) - 1 > 5 * spread + _LEAST_SPREAD
    least = _LEAST_SPREAD / 2 if correlation > 0.8 else _LEAST_SPREAD
    if spread < least and not stands_out:
        return
    if queued.mean() > _CONTENDED * np.mean(slowest - mean):
        return
    last = trace.ranks[arrays.ratio(compute, even).argmax(axis=0)]
    evidence = [
        f"In a typical step the slowest rank computes for "
        f"{np.median(arrays.ratio(compute, even).max(axis=0)) - 1:.0%} longer than its peers' mean "
        f"of {seconds(even)}.",
        f"The slowest rank changes: {len(np.unique(last))} ranks took that place in "
        f"{len(last)} steps.",
    ] * int(peers > 1)
    if has_micro_batches:
        evidence.append(f"Forward time varies by {forward.std():.0%} between micro-batches.")
    if correlation >= _CORRELATED:
        evidence.append(
            f"A batch that is slow forward is slow backward too (correlation {correlation:.2f}), "
            "so the cause is in the data."
        )
    yield Suspicion(
        "workload_imbalance",
        Basis.PEERS,
        Remedy(factors),
        "Batches differ in how much work they are, and each step waits for the largest.",
        evidence,
        "Even out the batches: group or pack samples by length, and give each rank and "
        "micro-batch the same cost, which for attention grows with the square of a length.",
        notable=1.08 if correlation >= _CORRELATED else 1.12,
        is_sporadic=correlation >= _CORRELATED,
    )


def _paused_passes(trace: Trace, stage: Ints, mended: Floats | float) -> Suspicion | None:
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


def _uneven_stages(trace: Trace, stage: Ints, mended: Floats | float) -> Iterator[Suspicion]:
    if not stage.any():
        return
    compute = trace.total(*COMPUTE, scaled=mended).mean(axis=1)
    levels = arrays.sums(stage, compute) / np.bincount(stage)
    heaviest = int(levels.argmax())
    members = trace.ranks[stage == heaviest].tolist()
    number = int(trace.stages[stage == heaviest][0])
    others = np.delete(levels, heaviest)
    is_last = heaviest == len(levels) - 1
    name = f"Stage {number}{', the last,' if is_last else ''}"
    yield Suspicion(
        "stage_imbalance",
        Basis.PEERS,
        Remedy(
            trace.scaling(arrays.ratio(levels.mean(keepdims=True), levels)[stage, None], *COMPUTE)
        ),
        f"{name} has more work than the other stages of the pipeline.",
        [
            f"Stage {number} ({format_ranks(members)}) computes for {seconds(levels[heaviest])} a "
            f"step, and the other stages for {seconds(others)}.",
            "Its ranks share the excess, so no machine is at fault."
            if len(members) > 1
            else "It has one rank, so a slow machine would look the same.",
        ],
        f"Move layers from stage {number} to the others"
        + (": the last stage also has the output layer and the loss." if is_last else "."),
        stage=number,
        # With few micro-batches, filling the pipeline hides much of a plainly heavy stage.
        notable=1.05 if levels[heaviest] > 1.25 * np.median(others) else 1.08,
    )
