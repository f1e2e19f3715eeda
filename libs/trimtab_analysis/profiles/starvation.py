"""A GPU that stands idle while the job makes steps, by NVML, and what the host does meanwhile.

NVML counts a GPU as busy while any kernel runs, even one of NCCL's that spins as it waits for a
peer. So the idleness found here is a lower bound.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Mask
from trimtab_analysis.profiles.found import Found, Note, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stretches import A_TENTH, Stretch, highest_stretch, share_in, whole
from trimtab_analysis.profiles.timeline import PASSES, Part, Timeline
from trimtab_analysis.words import seconds
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding

# A healthy eager loop leaves a tenth or two of its GPU's time unused.
_STARVED = 0.3
_FEWEST_READINGS = 3
_STANDARD_ERRORS = 2
# NVML gives whole percents. Below this, a job only holds a context, as for pinned memory.
_IN_USE = 0.005
_HOST_PARTS = {
    "the forward pass": (Part.FORWARD,),
    "the backward pass": (Part.BACKWARD,),
    "the optimizer": (Part.OPTIMIZER,),
    "waits for data": (Part.LOADING,),
    "collectives": (Part.COMMUNICATION,),
    "other code": (Part.OTHER, Part.COLLECTION),
}


class _Idleness(NamedTuple):
    timeline: Timeline
    stretch: Stretch
    share: float


def starved_gpus(run: Run, cause: str) -> Iterator[Found | Note]:
    watched = [each for each in run.ranks if each.signal(signals.GPU_WATCHED) @ each.training]
    taken = [each for each in watched if _share(each, signals.GPU_TAKEN) >= A_TENTH]
    unused = [each for each in watched if _share(each, signals.GPU_BUSY) < _IN_USE]
    if taken:
        yield Note(
            f"Other processes run on the GPU of {_named(taken)}, so its idleness was not judged."
        )
    if unused:
        yield Note(f"The GPU that is open on {_named(unused)} runs next to nothing of this job's.")
    judged = (each for each in watched if each not in taken and each not in unused)
    if idle := list(filter(None, map(_idleness, judged))):
        yield _found(run, cause, idle)


def _share(timeline: Timeline, signal: signals.Signal) -> float:
    watched = timeline.signal(signals.GPU_WATCHED)
    return share_in(timeline.signal(signal), watched, timeline.training)


def _named(timelines: list[Timeline]) -> str:
    return format_ranks(sorted(each.rank for each in timelines))


def _idleness(timeline: Timeline) -> _Idleness | None:
    watched = timeline.signal(signals.GPU_WATCHED)
    idle = watched - timeline.signal(signals.GPU_BUSY) - timeline.signal(signals.GPU_TAKEN)
    stretch = whole(timeline)
    highest = highest_stretch(timeline, idle, watched)
    if highest and share_in(idle, watched, highest.outside * (watched > 0)) < _STARVED:
        stretch = _without_gaps(timeline, highest, watched > 0)
        if not stretch.lasts and idle @ stretch.inside < A_TENTH * watched @ timeline.training:
            return None
    read = np.flatnonzero(watched * stretch.inside)
    if len(read) < _FEWEST_READINGS:
        return None
    # A reading covers a second at most, so with long steps each one is a matter of chance.
    error = float(np.std(idle[read] / watched[read], ddof=1) / np.sqrt(len(read)))
    share = share_in(idle, watched, stretch.inside)
    # Time in a collective on the host, as with Gloo, is spent waiting for another rank.
    waiting = _time_in(timeline, timeline.of(Part.COMMUNICATION), stretch)
    is_starved = share - waiting - _STANDARD_ERRORS * error >= _STARVED
    return _Idleness(timeline, stretch, share) if is_starved else None


def _without_gaps(timeline: Timeline, stretch: Stretch, is_read: Mask) -> Stretch:
    """Most slices have no reading. The stretch lasts to the end unless a reading follows it."""
    places = np.arange(len(is_read))
    lasts = not (is_read * stretch.outside)[stretch.last :].any()
    inside = timeline.training * ((places >= stretch.first) & ((places <= stretch.last) | lasts))
    return Stretch(inside, timeline.training - inside)


def _time_in(timeline: Timeline, rows: Mask, stretch: Stretch) -> float:
    return share_in(timeline.total(rows), timeline.stepping, stretch.inside)


def _found(run: Run, cause: str, idle: list[_Idleness]) -> Found:
    timeline, stretch, share = max(idle, key=lambda each: each.share)
    in_steps = timeline.of(*(part for parts in _HOST_PARTS.values() for part in parts))
    blamed = _time_in(timeline, timeline.blamed & in_steps, stretch)
    is_explained = blamed >= share / 2
    rows = timeline.blamed & in_steps if is_explained else timeline.own
    location = run.locate(timeline, rows, stretch.inside)
    parts = {name: _time_in(timeline, timeline.of(*p), stretch) for name, p in _HOST_PARTS.items()}
    listed = ", ".join(
        f"{part:.0%} in {name}"
        for name, part in sorted(parts.items(), key=lambda each: -each[1])
        if part >= A_TENTH / 2
    )
    step = timeline.per_step(timeline.stepping, stretch.inside)
    evidence = [
        f"By NVML, kernels run for {seconds(step * (1 - share))} of each step of {seconds(step)}.",
        f"The host spends {listed}.",
    ]
    if location:
        evidence.append(f"The heaviest place is {str(location).removesuffix(',')}.")
    if is_explained:
        advice = "Mend the findings above first: they account for most of this."
    elif _time_in(timeline, rows & timeline.of(*PASSES), stretch) >= (1 - blamed) / 2:
        advice = (
            "The host launches kernels more slowly than the GPU runs them. Give each more to do: "
            "larger batches, a fused optimizer, torch.compile or CUDA graphs."
        )
    else:
        advice = "Move that work off the loop's thread or onto the GPU, or do it less often."
    is_everywhere = len(idle) == len(run.ranks)
    ranks = sorted(run.hosts if is_everywhere else (each.timeline.rank for each in idle))
    where = "" if is_everywhere else f" on {format_ranks(ranks)}"
    summary = (
        f"The GPU waits for the host, and stands idle for {share:.0%} of the steps' time"
        f"{where}{since(timeline, stretch)}."
    )
    finding = Finding(cause, ranks, 1 / (1 - min(share, 0.99)), evidence, advice, summary)
    # A finding that names the function is worth more than this one, which is of the same time.
    return found_in(
        timeline, stretch, finding, location, 0.0 if is_explained else 1 - blamed / share
    )
