"""The algorithms for parameter servers. Each answers None when it has nothing to change."""

import math
from collections.abc import Sequence
from statistics import fmean

from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import GIB, PS, Allotment, Job, Proposal, highest
from trimtab_brain.compat.dlrover.decisions.options import Options
from trimtab_brain.compat.dlrover.decisions.workers import SHORT_JOB_WORKERS
from trimtab_core.units import format_bytes

# Past this, an OOM is answered with more PS, and not with larger ones.
LARGE_MEMORY = 64 * GIB
_MAX_CORES = 32
_MAX_COUNT = 15
_CORES_PER_RECV_OP = 0.08
_MANY_RECV_OPS = 150
_CORES_FOR_MANY_RECV_OPS = 16
# Moving a PS stops the job, which pays only with this long still to run.
_WORTH_MOVING_SECONDS = 3600


def ps_cold_create(job: Job, similar: Sequence[Job], options: Options) -> Proposal:
    group = Allotment(options.ps_cold_count, options.ps_cold_cpu, options.ps_cold_memory)
    return Proposal(
        ["no similar job shows what its PS need, so they get the defaults"], {PS: group}
    )


def ps_create(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """Size a new job's PS from those of similar jobs."""
    past = [other for other in similar if other.samples]
    if not past:
        return None
    usual_total = _robust_mean(
        [_robust_mean([sum(s.cpu_of(PS).values()) for s in p.samples]) for p in past]
    )
    means = [fmean(cores) for p in past for cores in model.cpu_by_pod(p.samples, PS).values()]
    peaks = [other.peaks(PS) for other in past]
    busiest, peak = max(means, default=0.0), max(each.memory for each in peaks)
    if not (usual_total and busiest and peak):
        return None
    total = usual_total * (1 + options.ps_total_cpu_margin)
    cpu = busiest + options.node_cpu_margin
    count = max(1, math.ceil(total / cpu))
    if count > options.ps_max_count:
        count = options.ps_max_count
        cpu = math.ceil(total / count)
    total_memory = max(each.total_memory for each in peaks)
    memory = peak if peak * count >= total_memory else math.ceil(total_memory / count)
    reason = (
        f"the PS of similar jobs used {usual_total:.3g} cores and {format_bytes(total_memory)} "
        f"in all, and the largest {busiest:.3g} cores and {format_bytes(peak)}"
    )
    return Proposal([reason], {PS: Allotment(count, cpu, memory * (1 + options.ps_memory_margin))})


def ps_init_adjust(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """Resize the PS for the workers to come, from the job's first samples and its model."""
    if not job.samples or job.recv_op_count is None or not job.samples[-1].cpu_of(PS):
        return None
    last = job.samples[-1]
    servers, used = len(last.cpu_of(PS)), model.recent_cpu(job.samples, PS, fmean)
    busiest = math.ceil(highest(used))
    recv_ops = job.recv_op_count / servers
    for_ops: float = _CORES_FOR_MANY_RECV_OPS
    if recv_ops <= _MANY_RECV_OPS:
        for_ops = math.ceil(_CORES_PER_RECV_OP * recv_ops) + options.ps_cpu_margin
    cpu = max(busiest + options.ps_cpu_margin, for_ops)

    speed, target, count = model.speed_per_worker(job.samples, options.step_count), 0, 0
    if speed and job.steps is not None and busiest and last.workers:
        target = SHORT_JOB_WORKERS if job.is_short(speed) else options.ps_init_target_workers
        headroom = min(cpu / (busiest * servers / _MAX_COUNT), _skew_headroom(used, cpu))
        target = math.ceil(min(target, headroom * last.workers))
        total = max(sum(sample.cpu_of(PS).values()) for sample in job.samples)
        count = math.ceil(target / last.workers * total / cpu)
    peak = max(highest(last.memory_of(PS)), job.earlier(PS).memory)
    reasons = [
        f"the busiest PS uses {highest(used):.3g} cores, and the largest {format_bytes(peak)}",
        f"the count suits {target} workers"
        if count
        else "the count stays: the job's length is unknown",
    ]
    return Proposal(reasons, {PS: Allotment(count, cpu, peak * (1 + options.ps_memory_margin))})


def ps_oom(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """After a PS ran out of memory: double the memory, or the count where that spreads the load."""
    nodes = [node for node in job.nodes if node.role == PS]
    cpu = max((node.cpu for node in nodes), default=0.0)
    memory = max((node.memory for node in nodes), default=0.0)
    used = job.samples[-1].memory_of(PS) if job.samples else {}
    count = 0
    if largest := highest(used):
        if (largest - fmean(used.values())) / largest > options.ps_memory_imbalance:
            memory, reason = 2 * largest, "one PS holds far more than the rest, so memory doubles"
        else:
            count, reason = 2 * len(used), "the PS are evenly full, so their count doubles"
    elif memory >= LARGE_MEMORY:
        count = 2 * sum(node.running or node.oom for node in nodes)
        reason = f"each PS has {format_bytes(memory)} already, so their count doubles"
    elif memory:
        memory, reason = 2 * memory, f"the request of {format_bytes(memory)} doubles"
    else:
        return None
    return Proposal([reason], {PS: Allotment(count, cpu, memory)})


def hot_ps(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """Enlarge the PS when one is close to its request."""
    samples = job.current_samples()
    if len(samples) < 3:
        return None
    nodes, used = job.nodes_of(PS), model.recent_cpu(samples, PS, fmean)
    utilisation = job.ps_utilisation(used)
    growth, reasons = 0.0, []
    if hot := [ps for ps, share in utilisation.items() if share > options.ps_hot_cpu]:
        growth = _MAX_CORES / max(used[ps] for ps in hot)
        if workers := samples[-1].workers:
            growth = min(growth, options.target_workers / workers)
        reasons += [f"{nodes[ps].name} uses {utilisation[ps]:.0%} of its CPU" for ps in hot]
    pods = {}
    for ps, node in nodes.items():
        cpu = math.ceil(used[ps] * growth) if ps in utilisation else 0
        least = min(sample.memory_of(PS).get(ps, 0.0) for sample in samples[-3:])
        memory = 0.0
        if node.memory and least / node.memory > options.ps_hot_memory:
            memory = node.memory + options.ps_hot_memory_step
            reasons.append(f"{node.name} uses {least / node.memory:.0%} of its memory")
        if cpu > node.cpu or memory:
            pods[node.name] = Allotment(cpu=cpu if cpu > node.cpu else 0, memory=memory)
    return Proposal(reasons, pods=pods) if pods else None


def ps_util(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """Shrink the idle PS of a long job that another PS keeps from growing."""
    samples = job.current_samples()
    if len(samples) < 3 or job.steps is None:
        return None
    last, speed = samples[-1], fmean(sample.speed for sample in samples[-3:])
    if not speed or (job.steps - last.global_step) / speed < _WORTH_MOVING_SECONDS:
        return None
    used, peak = model.recent_cpu(samples, PS, fmean), model.recent_cpu(samples, PS, max)
    is_full = highest(job.ps_utilisation(used)) > options.ps_overload
    at_limit = highest(used) >= _MAX_CORES * options.ps_overload
    if not (at_limit or (is_full and last.workers >= options.target_workers)):
        return None
    nodes, pods, reasons = job.nodes_of(PS), {}, []
    for ps, share in job.ps_utilisation(peak).items():
        if share < options.ps_idle_cpu:
            memory = max(last.memory_of(PS).get(ps, 0.0), job.earlier(PS).memory)
            pods[nodes[ps].name] = Allotment(
                cpu=math.ceil(peak[ps]) + options.ps_cpu_margin,
                memory=memory * (1 + options.ps_memory_margin),
            )
            reasons.append(f"{nodes[ps].name} uses {share:.0%} of its CPU while another is full")
    return Proposal(reasons, pods=pods) if pods else None


def _robust_mean(values: Sequence[float]) -> float:
    """The mean of a run of close values around the median, which outliers do not move."""
    ordered = sorted(values)
    low = high = len(ordered) // 2
    while high - low < len(ordered) // 2 and low > 0 and high < len(ordered) - 1:
        middle = ordered[low + (high - low + 1) // 2]
        if middle - ordered[low - 1] < ordered[high + 1] - middle:
            low -= 1
        else:
            high += 1
    return fmean(ordered[low : high + 1])


def _skew_headroom(used: model.Usage, cpu: float) -> float:
    """How far the load can grow before the part that only the busiest PS carries fills it."""
    busiest, *others = sorted(used.values(), reverse=True)
    excess = busiest - fmean(others) if any(others) else 0.0
    return cpu / excess if excess > 0 else math.inf
