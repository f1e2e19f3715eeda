"""The host does not keep its GPU supplied with work."""

from collections.abc import Iterator

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, Note
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.starvation import starved_gpus
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import NOTABLE_STALL, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import Gpu, Kind, Trace
from trimtab_analysis.words import seconds
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import GpuTime, NamedTime

# Every job copies its batches. From this share of a step up, the copies keep the GPU from its work.
_MUCH_COPYING = 0.1
# A reason or a name with less than this share of the whole is left to `--json`.
_WORTH_NAMING = 0.05
_NAMES_SHOWN = 4

_LAUNCHES = (
    "the host does not launch its work fast enough",
    "Give the GPU more work for each launch (larger batches, torch.compile, CUDA graphs, a fused "
    "optimizer), and make the host's work in the gaps cheaper or move it out of the loop.",
)
_SYNCHRONIZATION = (
    "the host waits for the device, and then has no work queued",
    "Read values from the GPU (.item(), .cpu(), printing a tensor, synchronize()) only once in "
    "many steps, so that the host can run ahead, and make its work after them cheaper.",
)
_COPIES = (
    "it waits for copies between host and device",
    "Copy from pinned memory (pin_memory=True) with non_blocking=True, on a stream of its own, "
    "and copy less: keep on the GPU what is used again, and convert types there.",
)


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Only a profiler's trace has the launches, which show whether a gap was the host's doing."""
    if not trace.gpus:
        return
    copying = trace.total(Kind.COPYING).mean(axis=1)
    copies_count = copying >= _MUCH_COPYING * trace.total(*Kind).mean(axis=1)
    lost = trace.total(Kind.STARVED).mean(axis=1) + copying * copies_count
    if lost.max() <= 0:
        return
    chosen, worst = arrays.most_of(lost), int(lost.argmax())
    gpu, ranks = trace.gpus[worst], trace.ranks[chosen].tolist()
    time, reasons = gpu.time, gpu.reasons
    copies = time.exposed_copies * bool(copies_count[worst])
    _, (why, advice) = max(
        (reasons.launches, _LAUNCHES),
        (reasons.synchronization, _SYNCHRONIZATION),
        (reasons.copies + copies, _COPIES),
    )
    share = (reasons.launches + reasons.synchronization + reasons.copies + copies) / time.step
    whose = "the GPU" if chosen.all() else f"the GPU of {format_ranks(ranks)}"
    sentence = f"{whose} is starved for {share:.0%} of {_period(time)}, because {why}."
    kept = 1 - chosen[:, None].astype(np.float64)
    yield Suspicion(
        CAUSE.name,
        Basis.NOTHING if chosen.mean() > 0.5 else Basis.PEERS,
        Remedy(
            trace.scaling(kept, Kind.STARVED)
            * trace.scaling(np.where(copies_count[:, None], kept, 1), Kind.COPYING)
        ),
        gpu.starved_at.lead(sentence),
        list(_evidence(gpu, copies, f" on rank {time.rank}" * (len(trace.ranks) > 1))),
        advice,
        ranks,
        # The profiler itself slows the host, so a sound job has some gaps when it is traced.
        notable=NOTABLE_STALL,
        is_sporadic=True,
        location=gpu.starved_at,
    )


def _period(time: GpuTime) -> str:
    return "a step" if time.steps else "the trace"


def _evidence(gpu: Gpu, copies: float, on_rank: str) -> Iterator[str]:
    time, reasons = gpu.time, gpu.reasons
    yield (
        f"Of {seconds(time.step)}{' a step' if time.steps else ''}{on_rank}, "
        f"{seconds(time.compute)} is compute, {seconds(time.exposed_communication)} is exposed "
        f"communication, and {seconds(time.idle)} ({time.idle / time.step:.0%}) is idle."
    )
    parts = (
        (reasons.launches, "before the host's next launch"),
        (reasons.synchronization, "after the host has waited for the device"),
        (reasons.copies, "while the host is in a copy"),
    )
    if listed := [
        f"{seconds(amount)} {when}"
        for amount, when in sorted(parts, reverse=True)
        if amount > _WORTH_NAMING * time.idle
    ]:
        yield f"The GPU idles for {', and for '.join(listed)}."
    if gpu.waits_in and reasons.synchronization > _WORTH_NAMING * time.idle:
        yield f"The host waits for the device in {gpu.waits_in}."
    if copies:
        yield f"For {seconds(copies)} of the compute, it only copies to or from the host."
    if operations := _listed(time.host_operations, time.idle):
        yield f"In those gaps the host is in: {operations}."
    if functions := _listed(time.host_functions, time.idle):
        yield f"By your own function: {functions}."
    elif not gpu.has_stacks:
        yield "A trace taken with with_stack=True would name your own functions."
    yield "The profiler slows the host, so the job starves its GPU less when it is not traced."


def _listed(times: list[NamedTime], whole: float) -> str:
    shown = [each for each in times[:_NAMES_SHOWN] if each.seconds >= _WORTH_NAMING * whole]
    return "; ".join(f"{each.name}, {seconds(each.seconds)}" for each in shown or times[:1])


def in_profiles(run: Run) -> Iterator[Found | Note]:
    yield from starved_gpus(run, CAUSE.name)


# NVML's samples are coarse, so their silence does not overrule a trace.
CAUSE = Cause("gpu_idle", in_profiles, in_trace, profiles_decide=lambda run: False)
