"""The algorithms for workers. Each answers None when it has nothing to change."""

import math
from collections.abc import Sequence
from statistics import fmean

from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, Allotment, Job, Proposal
from trimtab_brain.compat.dlrover.decisions.options import Options, Phase
from trimtab_core.units import format_bytes

SHORT_JOB_WORKERS = 10
_COLD_CORES = 12
_LEAST_MEMORY = model.GIB / 4
_MAX_MEMORY_MARGIN = 8 * model.GIB
# With fewer samples, a worker's peak CPU is a safer guide than its mean.
_SAMPLES_FOR_A_MEAN = 6


def worker_create(job: Job, similar: Sequence[Job], options: Options) -> Proposal:
    """Size a new job's first worker from the similar jobs that completed."""
    # DLRover makes the chief from the workers' group.
    completed = [other for other in similar if other.completed]
    peaks = [other.peaks(role) for other in completed for role in (WORKER, model.CHIEF)]
    cores = max((peak.cpu for peak in peaks), default=0.0)
    used = max((peak.memory for peak in peaks), default=0.0)
    cpu = max(math.ceil(cores), options.worker_min_cpu or (1 if cores else _COLD_CORES))
    if used:
        memory = max(used * (1 + options.worker_create_margin), _LEAST_MEMORY)
        reason = f"workers of similar jobs peaked at {cores:.3g} cores and {format_bytes(used)}"
    else:
        memory = options.worker_cold_memory
        reason = "no similar job has completed, so workers get the defaults"
    return Proposal([reason], {WORKER: Allotment(1, cpu, memory)})


def worker_create_oom(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """After a worker ran out of memory: more than it had, and what similar jobs' workers used."""
    elsewhere = 0.0
    for other in similar:
        last_used = {w: used for s in other.samples for w, used in s.memory_of(WORKER).items()}
        for worker, node in other.nodes_of(WORKER).items():
            margin = options.worker_oom_margin if node.oom else 0
            elsewhere = max(elsewhere, last_used.get(worker, 0.0) * (1 + margin))
    had = job.last_planned_worker_memory
    if not had and job.samples:
        had = model.highest(job.samples[-1].memory_of(WORKER))
    memory = max(elsewhere, had + options.worker_oom_step if had else 0)
    if not memory:
        return None
    reason = (
        f"a worker ran out of memory, and those of similar jobs needed {format_bytes(elsewhere)}"
        if memory == elsewhere
        else f"a worker ran out of memory with {format_bytes(had)}"
    )
    return Proposal([reason], {WORKER: Allotment(memory=memory)})


def worker_running(job: Job, similar: Sequence[Job], options: Options) -> Proposal | None:
    """As many workers as the PS can serve, each sized by what it uses."""
    samples = _without_spikes(job, options)
    if len(samples) < max(1, options.spike_neighbours) or not samples[-1].workers:
        return None
    count, reason = _worker_count(job, samples, options)
    is_early = len(samples) < _SAMPLES_FOR_A_MEAN
    cores = model.highest(model.recent_cpu(samples, WORKER, max if is_early else fmean))
    peak = max(job.earlier(WORKER).memory, *(model.highest(s.memory_of(WORKER)) for s in samples))
    group = Allotment(
        count=min(count, options.worker_max_count),
        cpu=math.ceil(cores + options.worker_cpu_margin) if cores else 0,
        memory=peak + min(peak * options.worker_memory_margin, _MAX_MEMORY_MARGIN),
    )
    reasons = [reason, f"a worker uses up to {cores:.3g} cores and {format_bytes(peak)}"]
    if count > group.count:
        reasons.append(f"the count is capped at {group.count}")
    return Proposal(reasons, {WORKER: group})


def _worker_count(job: Job, samples: Sequence[model.Sample], options: Options) -> tuple[int, str]:
    workers = samples[-1].workers
    mean_load = model.highest(job.ps_utilisation(model.recent_cpu(samples, PS, fmean)))
    if len(samples) >= 3 and mean_load > options.ps_exhausted:
        fewer = workers - options.worker_decrease
        return fewer if fewer > 0 else workers, f"a PS is exhausted, at {mean_load:.0%} of its CPU"
    load = model.highest(job.ps_utilisation(model.recent_cpu(samples, PS, max)))
    if load >= options.ps_overload:
        return workers, f"a PS is full, at {load:.0%} of its CPU, so no worker is added"
    if _slowed_down(samples, options):
        return workers, "the last change in workers slowed the job, so none is added"

    one_step = workers + options.worker_step
    count, reason = one_step, "no PS is known to be busy"
    if load:
        count = math.ceil(min(options.ps_overload / load * workers, options.worker_max_count + 1))
        reason = f"the busiest PS is at {load:.0%} of its CPU"
    speed = model.speed_per_worker(samples, options.step_count)
    is_starting = options.phase in (Phase.INITIAL, Phase.SAMPLE)
    if options.phase == Phase.STABLE or (is_starting and not speed):
        return min(count, one_step), f"{reason}; at most {options.worker_step} workers are added"
    if is_starting and job.is_short(speed):
        return max(workers, SHORT_JOB_WORKERS), "the job is short, so a few workers are enough"
    if is_starting and job.steps is not None:
        count = max(workers, min(count, options.worker_init_step))
    return count, reason


def _without_spikes(job: Job, options: Options) -> list[model.Sample]:
    """The current samples, less those in which a PS was overloaded for only a moment."""
    loads = [model.highest(job.ps_utilisation(sample.cpu_of(PS))) for sample in job.samples]
    current = [index for index, sample in enumerate(job.samples) if job.is_current(sample)]

    def is_spike(index: int) -> bool:
        load, reach = loads[index], options.spike_neighbours
        around = loads[max(0, index - reach) : index] + loads[index + 1 : index + 1 + reach]
        return load > options.ps_overload and all(
            (load - other) / load >= options.spike_drop for other in around
        )

    ends = current[:1] + current[-1:]
    return [job.samples[index] for index in current if index in ends or not is_spike(index)]


def _slowed_down(samples: Sequence[model.Sample], options: Options) -> bool:
    """Whether the latest change in the worker count cost speed, as far as can be told yet."""
    changes = [i for i in range(1, len(samples)) if samples[i].workers != samples[i - 1].workers]
    span = options.step_count
    if not changes or not span <= changes[-1] <= len(samples) - span:
        return False
    before = fmean(sample.speed for sample in samples[changes[-1] - span : changes[-1]])
    after = fmean(sample.speed for sample in samples[changes[-1] : changes[-1] + span])
    return before > after and (before - after) / before >= options.slowdown
