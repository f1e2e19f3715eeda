"""Time in which a rank neither computes nor communicates."""

from collections.abc import Iterator

import numpy as np

from trimtab._shared.units import format_ranks
from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Mask
from trimtab_analysis.pauses import paused
from trimtab_analysis.replay import Remedy
from trimtab_analysis.suspicion import NOTABLE, Basis, Suspicion, Usual
from trimtab_analysis.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds, subject

# With nothing to compare with, from these slowdowns up. A healthy job has some of each.
_NOTABLE_STALL = 1.14
_NOTABLE_CROWDING = 1.35


def suspect_stalls(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    yield from _loader(trace, usual)
    yield from _checkpoints(trace, usual)
    if trace.total(Kind.PAUSE).any():
        factors = trace.scaling(np.zeros(1), Kind.PAUSE)
        yield paused(trace, factors, "in garbage collection, or while a pass is ready to start")


def _most_of(excess: Floats) -> Mask:
    return excess >= float(excess.max()) / 3


def _typical(times: Floats) -> Floats:
    """Each rank's mean without its worst step, which may be the start of an epoch."""
    kept: Floats = np.sort(times, axis=1)[:, : max(2, times.shape[1] - 1)].mean(axis=1)
    return kept


def _loader(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    times = trace.total(Kind.LOADER)
    level, step = _typical(times), trace.total(*Kind).mean()
    if usual is not None:
        fair, basis, against = usual.loader, Basis.USUAL, "when the job was healthy"
    else:
        stage = arrays.group_ids(trace.stages)
        fair = arrays.low_medians(stage, level)[stage]
        basis, against = Basis.PEERS, "on the other ranks"
        if fair.max() > (level - fair).max() / 2 and fair.max() > step / 20:
            fair, basis = np.zeros(len(level)), Basis.NOTHING
    if (level - fair).max() <= 0:
        return
    chosen = _most_of(level - fair)
    ranks = trace.ranks[chosen].tolist()
    waits = times[chosen].mean(axis=1)
    sentence = (
        f"{subject(ranks, 'waits', 'wait')} {seconds(waits)} a step for the next batch, "
        f"{np.median(waits) / step:.0%} of the step"
    )
    if basis is not Basis.NOTHING:
        sentence += f", against {seconds(fair[chosen])} {against}"
    factors = np.where(chosen, np.minimum(arrays.ratio(fair, level), 1), 1)
    yield Suspicion(
        "data_loader",
        basis,
        Remedy(trace.scaling(factors[:, None], Kind.LOADER)),
        f"{'Every rank waits' if chosen.all() else subject(ranks, 'waits', 'wait')} for data.",
        [f"{sentence}.", f"The longest wait was {seconds(times.max())}."],
        "Give the loader more workers and more prefetching, or move the data to faster storage."
        if chosen.all()
        else f"Check the storage and the loader's workers of {format_ranks(ranks)}, and whether "
        "that shard's samples cost more to prepare.",
        ranks,
        notable=_NOTABLE_STALL if basis is Basis.NOTHING else NOTABLE,
        is_sporadic=True,
    )


def _checkpoints(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    times = trace.total(Kind.CHECKPOINT)
    level = times.mean(axis=1)
    fair = np.zeros(len(level)) if usual is None else usual.checkpoint
    if (level - fair).max() <= 0:
        return
    chosen = _most_of(level - fair)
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
        "checkpoint",
        # Whether a short trace holds a checkpoint is luck, so none there says nothing.
        Basis.USUAL if fair.any() else Basis.NOTHING,
        Remedy(trace.scaling(np.minimum(arrays.ratio(fair, level), 1)[:, None], Kind.CHECKPOINT)),
        "Training stands still while checkpoints are saved.",
        evidence,
        "Save less often, save in the background, or write to faster storage.",
        ranks,
        notable=_NOTABLE_STALL,
        is_sporadic=True,
    )


def suspect_crowding(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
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
        "host_contention",
        Basis.NOTHING if usual is None else Basis.USUAL,
        Remedy(
            trace.scaling(arrays.ratio(compute - lost, compute)[:, None], *COMPUTE),
            1 - in_transfer / transfer if transfer else 1.0,
        ),
        "The job has fewer free cores than it needs.",
        [f"A rank is ready to run with no core free for {seconds(queued)} a step{against}."],
        "Stop or move what else runs on the job's hosts, give the job more cores, or run fewer "
        "threads and loader workers for each rank.",
        trace.ranks[_most_of(queued)].tolist(),
        notable=_NOTABLE_CROWDING if usual is None else NOTABLE,
    )
