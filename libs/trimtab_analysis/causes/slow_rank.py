"""A rank works longer than its peers. What it does, or is given, may say why."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints, Mask
from trimtab_analysis.causes import host_contention, stage_imbalance, user_code, workload_imbalance
from trimtab_analysis.causes.stage_imbalance import uneven_stages
from trimtab_analysis.causes.workload_imbalance import LEAST_SPREAD, uneven_steps
from trimtab_analysis.profiles.comparing import (
    MORE_WORK,
    Difference,
    Steps,
    stragglers,
)
from trimtab_analysis.profiles.found import Found, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import (
    Location,
)
from trimtab_analysis.profiles.timeline import Part
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import (
    CONTENDED,
    NOTABLE,
    Basis,
    Suspicion,
    Usual,
)
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding

# Sound machines of one kind differ by less.
_LEAST_EXCESS = 0.06
# Standard deviations of a normal distribution.
_THREE_QUARTERS_WITHIN = 1.15


def in_profiles(run: Run) -> Iterator[Found]:
    # On a GPU the host's times say nothing of a rank's pace, and traces judge it.
    for difference in () if run.on_gpu else sorted(stragglers(run), key=lambda d: -d.slowdown):
        if found := _explain(run, difference):
            yield found


def with_more_work(
    slow: Steps, peer: Steps, slowdown: float, evidence: list[str]
) -> Finding | None:
    """The finding for a slow rank that has been given more to do, if it has."""
    ranks = [slow.timeline.rank]
    if stage_imbalance.is_heavier(slow.timeline, peer.timeline):
        return stage_imbalance.finding(ranks, slowdown, evidence)
    if slow.work >= MORE_WORK * peer.work > 0:
        return workload_imbalance.finding(ranks, slowdown, evidence, slow.work / peer.work)
    return None


def _explain(run: Run, difference: Difference) -> Found | None:
    slow, stretch = difference.slow, difference.stretch
    timeline, ranks = slow.timeline, [slow.timeline.rank]
    evidence = [
        f"Rank {timeline.rank} works for {seconds(slow.own)} a step, against "
        f"{seconds(difference.usual.own)} for a typical peer."
    ]
    if run.sees_waits:
        evidence.append(
            f"That peer waits {seconds(difference.usual.part(Part.COMMUNICATION))} a step: its "
            "long collectives are the effect, and not the cause."
        )
    heavier = with_more_work(slow, difference.usual, difference.slowdown, evidence)
    is_a_stage = heavier is not None and heavier.cause == "stage_imbalance"
    if not is_a_stage and (function := difference.function_that_stands_out()):
        return user_code.on_one_rank(run, difference, function)
    if heavier is not None:
        # Ranks that never wait for each other may each have what they have.
        return found_in(timeline, stretch, heavier, Location()) if run.sees_waits else None
    is_even = difference.work_ratio and len(difference.part_ratios()) > 1 and difference.is_even
    if difference.is_explained_by_run_queue or is_even:
        return host_contention.slowed_alike(
            difference, ranks, f"on rank {timeline.rank} than on its peers"
        )
    location = run.locate(timeline, timeline.own, stretch.inside)
    sentence = (
        f"rank {timeline.rank} takes {difference.ratio:.2f} times as long to compute as the "
        f"others{since(timeline, stretch)}."
    )
    finding = Finding(
        "slow_rank", ranks, difference.slowdown, evidence, _advice(ranks), location.lead(sentence)
    )
    return found_in(timeline, stretch, finding, location)


def _advice(ranks: list[int]) -> str:
    return (
        f"See whether {format_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} longer inputs, "
        "more layers or other work that the rest do not. If not, look for a throttled or shared "
        "device there."
    )


@dataclass(frozen=True)
class Stragglers:
    """By rank and step, where not by rank."""

    is_slow: Mask
    compute: Floats
    # What each would have taken at its peers' pace.
    fair: Floats


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Within a stage, and then with those ranks mended, from step to step and between stages."""
    stage = arrays.group_ids(trace.stages)
    found = _stragglers(trace, stage, usual)
    queued = trace.run_queue - (
        arrays.low_medians(stage, trace.run_queue)[stage] if usual is None else usual.run_queue
    )
    is_contended = found.is_slow & (queued >= CONTENDED * (found.compute - found.fair).mean(axis=1))
    if is_contended.any():
        yield _contended(trace, found, is_contended)
    if (is_faulty := found.is_slow & ~is_contended).any():
        yield _slow_rank(trace, found, is_faulty)
    mended = _remedy(trace, found, found.is_slow).entries
    yield from uneven_steps(trace, stage, mended, np.maximum(queued, 0) * ~found.is_slow)
    yield from uneven_stages(trace, stage, mended)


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
    if noise > 2 * LEAST_SPREAD:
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
    own = f"only {seconds(waiting[chosen])}" if np.median(waiting[chosen]) > 1e-5 else "not at all"
    return [
        f"The other ranks wait {seconds(waiting[~chosen])} a step for their peers, and "
        f"{format_ranks(trace.ranks[chosen].tolist())} {own}: their long collectives are the "
        "effect, and not the cause."
    ]


def _slow_rank(trace: Trace, found: Stragglers, chosen: Mask) -> Suspicion:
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
        _advice(ranks),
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
