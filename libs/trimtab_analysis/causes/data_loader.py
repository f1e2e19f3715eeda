"""The job waits for its batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab import signals
from trimtab_analysis import arrays
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location, beneath, locate, own_frames
from trimtab_analysis.profiles.stretches import Cost, cost_on_host, share_in
from trimtab_analysis.profiles.timeline import Part, Row, Timeline
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import NOTABLE, NOTABLE_STALL, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import Kind, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Cure

# Frames in which a loader starts or stops its workers, and those in which it waits for them.
_TURNOVER = ("_get_iterator", "_reset", "_shutdown_workers")
_WAITING = ("multiprocessing.", "queue.", "selectors.", "threading.")
# Every loader takes a little time to hand a batch over, which no cure wins back.
_LEAST_SHARE = 0.12
_WORKERS_TO_TRY = "4"


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        return cost_on_host(timeline, timeline.of(Part.LOADING), least=part * _LEAST_SHARE)

    for wait in shared(run, cost):
        worst, location = wait.worst, wait.location
        cures = [Cure("num_workers", _WORKERS_TO_TRY)]
        advice = "Load in worker processes (num_workers), or prepare the samples once, beforehand."
        evidence, weight = [], 1.0
        if _share_within(worst, _WAITING) > 0.5:
            advice = "Make that cheaper, add workers, or move the data to faster storage."
            cures = [Cure("num_workers", "more"), Cure("prefetch_factor", "4")]
            weight = 0.0 if _came_with_crowding(worst) else 1.0
            if in_workers := _in_workers(worst):
                location = replace(in_workers, frames=(*in_workers.frames, *location.frames))
                evidence.append("The place is that of the loader's workers while the job waited.")
        if _share_within(worst, _TURNOVER) > 0.2:
            evidence.append("Much of it goes on starting and stopping workers for each epoch.")
            advice = "Keep the workers between epochs (persistent_workers=True)."
            cures = [Cure("persistent_workers", "true")]
        if location.library_call.startswith("torch.utils.data"):
            location = Location(location.frames)
        summary = location.lead(f"waits for data take {wait.share_of_time}.")
        yield wait.found(
            CAUSE.name, location, summary, advice, evidence=evidence, cures=cures, weight=weight
        )


def _share_within(cost: Cost, names: tuple[str, ...]) -> float:
    def is_within(row: Row) -> bool:
        return any(f.function in names or f.name.startswith(names) for f in beneath(row.stack))

    timeline = cost.timeline
    within = timeline.total(cost.rows & timeline.select(is_within))
    return share_in(within, timeline.total(cost.rows), cost.stretch.inside)


def _came_with_crowding(cost: Cost) -> bool:
    """Whether the waits began with a shortage of cores, which is then the real cause."""
    timeline, stretch = cost.timeline, cost.stretch
    queued = timeline.signal(signals.RUN_QUEUE)
    now, before = (share_in(queued, timeline.lengths, s) for s in (stretch.inside, stretch.before))
    return bool(stretch.before.any()) and now - before > cost.share - cost.usual_share


def _in_workers(cost: Cost) -> Location:
    """Where the workers were busy. A forked one's stack starts with its parent's, which is cut."""
    timeline, busy = cost.timeline, []
    weights = timeline.seconds @ cost.stretch.inside
    for row in np.flatnonzero(timeline.of(Part.WORKER)):
        stack = timeline.rows[row].stack
        begins = [n for n, frame in enumerate(stack, 1) if frame.function == "_worker_loop"]
        stack = stack[begins[-1] if begins else 0 :]
        if own_frames(stack) or not any(frame.name.startswith(_WAITING) for frame in stack):
            busy.append((stack, weights[row]))
    is_telling = sum(weight for _, weight in busy) > (weights @ cost.rows) / 4
    return locate(busy) if is_telling else Location()


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    times = trace.total(Kind.LOADER)
    # Each rank's mean without its worst step, which may be the start of an epoch.
    level = np.sort(times, axis=1)[:, : max(2, times.shape[1] - 1)].mean(axis=1)
    step = trace.total(*Kind).mean()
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
    chosen = arrays.most_of(level - fair)
    ranks = trace.ranks[chosen].tolist()
    waits = times[chosen].mean(axis=1)
    sentence = (
        f"{subject(ranks, 'waits', 'wait')} {seconds(waits)} a step for the next batch, "
        f"{np.median(waits) / step:.0%} of the step"
    )
    if basis is not Basis.NOTHING:
        sentence += f", against {seconds(fair[chosen])} {against}"
    factors = np.where(chosen, np.minimum(arrays.ratio(fair, level), 1), 1)
    who = subject(ranks, "waits", "wait")
    if chosen.all() and len(ranks) > 1 and not trace.missing_ranks:
        who = "Every rank waits"
    summary, location, cures = f"{who} for data.", Location(), []
    evidence = [f"{sentence}.", f"The longest wait was {seconds(times.max())}."]
    if trace.gpus:
        gpu = trace.gpus[int((level - fair).argmax())]
        location = gpu.loading_at
        summary = location.lead(f"{who.lower()} for data, with the GPU idle.")
        if gpu.loads_without_workers:
            evidence.append("The DataLoader has no workers, so the training process loads.")
            cures = [Cure("num_workers", _WORKERS_TO_TRY)]
    yield Suspicion(
        CAUSE.name,
        basis,
        Remedy(trace.scaling(factors[:, None], Kind.LOADER)),
        summary,
        evidence,
        "Give the loader more workers and more prefetching, or move the data to faster storage."
        if chosen.all()
        else f"Check the storage and the loader's workers of {format_ranks(ranks)}, and whether "
        "that shard's samples cost more to prepare.",
        ranks,
        notable=NOTABLE_STALL if basis is Basis.NOTHING else NOTABLE,
        is_sporadic=True,
        location=location,
        cures=cures,
    )


CAUSE = Cause(
    CauseName.DATA_LOADER,
    in_profiles,
    in_trace,
    profiles_decide=lambda run: not run.on_gpu,
    side_effect_of=CauseName.HOST_CONTENTION,
)
