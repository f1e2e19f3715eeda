"""Joins the profiler traces of a job's ranks into one trace, and says what they leave unseen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trimtab_analysis.files import one_job
from trimtab_analysis.files.profiler import RankTrace
from trimtab_analysis.files.recording import Recording
from trimtab_analysis.gpu import lanes
from trimtab_analysis.traces.trace import Trace
from trimtab_analysis.words import seconds
from trimtab_core.units import format_ranks

# A sound job has short gaps between kernels, which do not add up to this share of its time.
_MUCH_IDLE = 0.15


def join(traces: Sequence[RankTrace]) -> Trace:
    ranks = one_job.by_rank(traces)
    on_gpu = _slowest_cycle(ranks)
    if on_gpu:
        trace = lanes.lay_out({rank: each.split for rank, each in on_gpu.items() if each.split})
    else:
        recording = Recording(steps_are_whole=True)
        for rank, own in ranks.items():
            for each in own:
                recording.add_by_time(rank, each.marks, each.spans)
        trace = recording.trace()
    world_size = max(each.world_size or 0 for each in traces)
    # Where no trace gives the job's size, the ranks below the highest still belong to it.
    size = world_size or (max(ranks) + 1) * any(each.has_collectives for each in traces)
    missing = max(size - len(trace.ranks), 0)
    trace = replace(trace, world_size=world_size or None, missing_ranks=missing)
    if not len(trace.ranks):
        return trace
    used = [on_gpu[rank] for rank in trace.ranks.tolist()] if on_gpu else list(traces)
    notes = [*_on_ranks(trace, ranks), *_on_traces(used), *_on_idle_time(trace)]
    if on_gpu and len(traces) > len(ranks):
        notes.append("The profiler ran in several cycles, of which the slowest is judged.")
    return replace(trace, notes=notes)


def _slowest_cycle(ranks: dict[int, list[RankTrace]]) -> dict[int, RankTrace]:
    """For each rank, its GPU's trace of the steps that were slowest. Empty if there is no GPU."""
    splits = [(each, each.split) for own in ranks.values() for each in own if each.split]
    if not splits:
        return {}
    slowest, _ = max(splits, key=lambda pair: (bool(pair[0].steps), pair[1].gpu.time.step))
    chosen = {}
    for rank, own in ranks.items():
        alike = [each for each in own if each.split and bool(each.steps) == bool(slowest.steps)]
        if alike:
            shared = [np.isin(each.steps.numbers, slowest.steps.numbers).sum() for each in alike]
            chosen[rank] = alike[int(np.argmax(shared))]
    return chosen


def _on_ranks(trace: Trace, ranks: dict[int, list[RankTrace]]) -> Iterator[str]:
    seen = trace.ranks.tolist()
    if left_out := sorted(ranks.keys() - set(seen)):
        yield (
            "Left out, for lack of the steps or the GPU work that the others have: "
            f"{format_ranks(left_out)}."
        )
    if trace.missing_ranks and trace.world_size:
        extent = f"{len(seen):,} of {trace.world_size:,} ranks"
    elif trace.missing_ranks or (
        len(seen) == 1 and not trace.world_size and ranks[seen[0]][0].has_collectives
    ):
        extent = f"{len(seen):,} of an unknown number of ranks"
    else:
        return
    yield (
        f"Seen: {extent} ({format_ranks(seen)}); the rest are missing. A long collective may be a "
        "slow transfer or a wait for a missing rank, so neither is judged. Give every rank's file "
        "to tell."
    )


def _on_traces(used: list[RankTrace]) -> Iterator[str]:
    first = used[0]
    flawed = {flaw: each for each in reversed(used) for flaw in each.flaws}
    for flaw, each in list(flawed.items())[:3]:
        yield f"{each.file.name} {flaw}."
    if first.split is not None:
        time, shares = first.split.gpu.time, first.split.busy_shares
        if not time.steps:
            yield (
                f"No steps are marked, so the figures are for all {seconds(time.step)} from the "
                "GPU's first work to its last, with any warm-up or wait for requests. To judge "
                "steps, trace the CPU too, with a schedule, and call step() after each batch."
            )
        if shares:
            yield (
                f"One process drives {len(shares)} GPUs, which are busy for "
                f"{', '.join(f'{share:.0%}' for share in shares)} of the time. They count as "
                "idle only when all of them are."
            )
    if max(len(each.steps) for each in used) == 1:
        yield "Only one whole step was traced, which may be warm-up or otherwise unlike the rest."


def _on_idle_time(trace: Trace) -> Iterator[str]:
    """Idle time that is no finding, since it cannot be laid at the host's door."""
    for gpu in sorted(trace.gpus, key=lambda gpu: gpu.reasons.queued + gpu.reasons.unknown)[-1:]:
        step, on_rank = gpu.time.step, f" of rank {gpu.time.rank}" * (len(trace.gpus) > 1)
        if gpu.reasons.unknown > _MUCH_IDLE * step:
            yield (
                f"The GPU{on_rank} idles for {gpu.reasons.unknown / step:.0%} of the time before "
                "work whose launch is not in the trace, so the reason cannot be told."
            )
        if gpu.reasons.queued > _MUCH_IDLE * step:
            yield (
                f"The GPU{on_rank} idles for {gpu.reasons.queued / step:.0%} of the time with its "
                "next work already launched. Its kernels may be tiny, or another process may be "
                "using it."
            )
