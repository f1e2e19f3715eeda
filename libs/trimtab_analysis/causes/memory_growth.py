"""Memory rises steadily. The launcher sees that, in `trimtab_core.growth`; these are its words."""

from collections.abc import Sequence
from pathlib import PurePath

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import id_of
from trimtab_core.growth.limits import LimitKind
from trimtab_core.states import CauseName
from trimtab_core.units import format_bytes, format_ranks, format_seconds
from trimtab_protos.trimtab.collector.v1 import Finding, MemoryGrowth, MemoryHolder, Place

CAUSE = Cause(CauseName.MEMORY_GROWTH)

_LIMITS = {
    LimitKind.GIVEN.value: "its --memory of {}",
    LimitKind.SLURM.value: "Slurm's limit of {}",
    LimitKind.CGROUP.value: "its cgroup's limit of {}",
    LimitKind.MACHINE.value: "the {} that the machine has for it",
    LimitKind.GPU.value: "the GPU's {}",
}
_MOMENTS = 3.0


def findings(by_host: Sequence[tuple[str, MemoryGrowth]], *, is_running: bool) -> list[Finding]:
    """One finding for host memory and one for the GPUs', the more pressing first."""
    ordered = sorted(by_host, key=lambda each: (not each[1].limit, each[1].seconds_to_limit))
    kinds = dict.fromkeys(growth.on_gpu for _, growth in ordered)
    return [
        _finding([each for each in ordered if each[1].on_gpu == on_gpu], is_running=is_running)
        for on_gpu in kinds
    ]


def _finding(by_host: Sequence[tuple[str, MemoryGrowth]], *, is_running: bool) -> Finding:
    growth = by_host[0][1]
    holder = next((each.holder for _, each in by_host if each.holder), None)
    ranks = sorted({rank for _, each in by_host for rank in each.ranks})
    summary = f"{_subject(growth, ranks)} {'grows' if is_running else 'grew'} by {_rate(growth)}"
    if holder and holder.function:
        name = "the script" if holder.function == "<module>" else holder.function
        summary += f", as {name} ({PurePath(holder.file).name}:{holder.line}) "
        summary += f"{'adds' if is_running else 'added'} to `{holder.name}`"
    finding = Finding(
        CAUSE.name,
        ranks,
        slowdown=1.0,
        summary=f"{summary}.{_outlook(growth, is_running=is_running)}",
        evidence=_evidence(growth, holder, len(by_host)),
        advice=_advice(growth, holder),
        hosts=sorted({host for host, _ in by_host if host}),
        where=[Place(holder.function, holder.file, holder.line)] if holder and holder.file else [],
        first_step=growth.first_step if growth.bytes_per_step else None,
        growth=growth,
    )
    finding.id = id_of(finding) + "-gpu" * growth.on_gpu
    return finding


def _subject(growth: MemoryGrowth, ranks: Sequence[int]) -> str:
    memory = "GPU memory" if growth.on_gpu else "Host memory"
    if not ranks:
        return memory
    where = "in the loader workers of" if growth.in_workers else "on"
    return f"{memory} {where} {format_ranks(ranks)}"


def _rate(growth: MemoryGrowth) -> str:
    hourly = f"{format_bytes(growth.bytes_per_hour)} an hour"
    if growth.bytes_per_step:
        return f"{format_bytes(growth.bytes_per_step)} a step ({hourly})"
    return f"{format_bytes(growth.bytes_per_hour / 3600)} a second ({hourly})"


def _outlook(growth: MemoryGrowth, *, is_running: bool) -> str:
    if growth.limit not in _LIMITS:
        return ""
    limit = _LIMITS[growth.limit].format(format_bytes(growth.limit_bytes))
    if growth.seconds_to_limit < _MOMENTS:
        return f" It {'is about to reach' if is_running else 'went on up to'} {limit}."
    time = format_seconds(round(growth.seconds_to_limit))
    if is_running:
        return f" At that rate it reaches {limit} in {time}."
    return f" At that rate it would have reached {limit} in another {time}."


def _evidence(growth: MemoryGrowth, holder: MemoryHolder | None, places: int) -> list[str]:
    during = format_seconds(growth.seconds)
    if growth.bytes_per_step:
        during = f"steps {growth.first_step:,} to {growth.last_step:,} ({during})"
    whose = "the GPU" if growth.on_gpu else "all the job's processes on its host"
    evidence = [
        f"What is never freed rose from {format_bytes(growth.from_bytes)} to "
        f"{format_bytes(growth.to_bytes)} over {during}, without levelling off. "
        f"That and the rate are for {whose}."
    ]
    if holder:
        graphs = ", each with its autograd graph" * holder.keeps_graphs
        evidence.append(
            f"The {holder.kind} `{holder.name}` grew with it, and held {holder.items:,} items "
            f"when last counted{graphs}."
        )
        if holder.is_looked_up:
            evidence.append(
                "Your code looks items up in it. If it is a cache, it was not yet full; a run "
                "that goes on until it is gets no such finding."
            )
    elif growth.bytes_per_step:
        evidence.append("No list, dict or set in your own code was seen to hold it.")
    if growth.in_first_epoch:
        evidence.append("That was within the first epoch, when a filling cache looks the same.")
    if not growth.bytes_per_step:
        evidence.append("No steps were seen, so a leak cannot be told from data being loaded.")
    if places > 1:
        evidence.append(f"It grows on {places} {'GPUs' if growth.on_gpu else 'hosts'}.")
    return evidence


def _advice(growth: MemoryGrowth, holder: MemoryHolder | None) -> str:
    if growth.in_first_epoch or (holder and holder.is_looked_up and not holder.keeps_graphs):
        limit = "A higher limit helps only if this is a cache, and all of it then fits."
    else:
        limit = "A higher limit would only put off the end."
    return f"Mend the leak: {_cure(growth, holder)} {limit}"


def _cure(growth: MemoryGrowth, holder: MemoryHolder | None) -> str:
    if holder and holder.keeps_graphs:
        return f"keep `.item()` or `.detach()` of each tensor in `{holder.name}`, not the tensor."
    if holder:
        return f"stop keeping every item in `{holder.name}`, or give it a greatest size."
    if growth.in_workers:
        return "look for what the data set or its collate function keeps of each sample."
    if not (growth.bytes_per_step or growth.on_gpu):
        return "look for what a loop keeps from each turn; memray shows where it was allocated."
    tool = "`torch.cuda.memory._record_memory_history`" if growth.on_gpu else "memray"
    return (
        "look for what is kept from each step, such as outputs, or a loss that is summed without "
        f"`.item()`; {tool} shows where it was allocated."
    )
