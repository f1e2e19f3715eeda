"""Batches differ in how much work they are, with no machine at fault."""

import math
from collections.abc import Iterator

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.causes.host_contention import paused_passes
from trimtab_analysis.profiles.comparing import Steps, work_varies
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stretches import A_TENTH
from trimtab_analysis.profiles.timeline import Part
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.stragglers import LEAST_SPREAD, Stragglers
from trimtab_analysis.traces.suspicion import CONTENDED, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.states import CauseName
from trimtab_protos.trimtab.collector.v1 import Finding

# From this correlation of forward and backward times, the cause is taken to be in the data.
_CORRELATED = 0.5


def finding(ranks: list[int], slowdown: float, evidence: list[str], times: float) -> Finding:
    """The finding for ranks that always get more input than their peers."""
    return Finding(
        CAUSE.name,
        ranks,
        slowdown,
        evidence,
        "Give every rank batches of the same cost: shard the data by length, and not by count.",
        f"{subject(ranks, 'gets', 'get')} {times:.2f} times as much input as the others.",
    )


def _stage_means(values: Floats, stage: Ints) -> Floats:
    """For each rank and step, the mean over the ranks of its stage."""
    totals = np.zeros((stage.max() + 1, values.shape[1]))
    np.add.at(totals, stage, values)
    return (totals / np.bincount(stage)[:, None])[stage]


def _passes(trace: Trace, stage: Ints, mended: Floats) -> tuple[Floats, Floats]:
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


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Compares the steps as they would be with no slow rank."""
    stragglers = Stragglers(trace, usual)
    stage, mended = stragglers.stage, stragglers.factors(stragglers.is_slow)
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
        if correlation < _CORRELATED and (pauses := paused_passes(trace, stage, mended)):
            yield pauses
            return
        spread = max(spread, float(forward.std()))
    slowest, mean = compute.max(axis=0), compute.mean(axis=0)
    # A rank that stands far out among many adds little to the spread.
    lead = np.median(arrays.ratio(compute, even).max(axis=0)) - 1
    stands_out = lead > 5 * spread + LEAST_SPREAD
    least = LEAST_SPREAD / 2 if correlation > 0.8 else LEAST_SPREAD
    if spread < least and not stands_out:
        return
    queued = np.maximum(stragglers.queued, 0) * ~stragglers.is_slow
    if queued.mean() > CONTENDED * np.mean(slowest - mean):
        return
    last = trace.ranks[arrays.ratio(compute, even).argmax(axis=0)]
    evidence = [
        f"In a typical step the slowest rank computes for {lead:.0%} longer than its peers' mean "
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
        CAUSE.name,
        Basis.PEERS,
        Remedy(factors),
        "Batches differ in how much work they are, and each step waits for the largest.",
        evidence,
        "Even out the batches: group or pack samples by length, and give each rank and "
        "micro-batch the same cost, which for attention grows with the square of a length.",
        notable=1.08 if correlation >= _CORRELATED else 1.12,
        is_sporadic=correlation >= _CORRELATED,
    )


def _profiles_decide(run: Run) -> bool:
    """Profiles miss a wait that moves from rank to rank, which batches of varying size cause."""
    steps = [Steps(each, each.training) for each in run.ranks]
    all_wait = all(each.part(Part.COMMUNICATION) > A_TENTH * each.seconds for each in steps)
    may_vary = any(not each.work or work_varies(each.timeline) for each in steps)
    return run.can_compare_ranks and not (all_wait and may_vary)


CAUSE = Cause(
    "workload_imbalance",
    in_trace=in_trace,
    profiles_decide=_profiles_decide,
    is_symptom=True,
    side_effect_of=CauseName.HOST_CONTENTION,
)
