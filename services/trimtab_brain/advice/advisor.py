"""Turns a job's runs into advice."""

from collections.abc import Sequence
from datetime import UTC, datetime

from trimtab._shared.units import format_bytes
from trimtab_brain.advice.history import (
    CURED_BY_CPU,
    OOM_KILLED,
    RUNNING,
    SUCCEEDED,
    Best,
    Observation,
    RoleUse,
    Shortage,
)
from trimtab_brain.advice.scaling import explain_scaling, scaling_of
from trimtab_brain.advice.sizing import Peak, Size, size_cpu, size_memory
from trimtab_protos.trimtab.brain import v1 as api

_EVIDENCE_RUNS = 20
# A role that none of this many latest runs had is no longer part of the job.
_ROLE_RUNS = 10
_EARLY_SECONDS = 600
# To rank memory and CPU on one scale: general-purpose machines have 4 GiB to a core.
_GIB_PER_CORE = 4

_Uses = Sequence[tuple[Observation, RoleUse]]


def advise(
    job: str,
    runs: Sequence[Observation],
    caps: api.Caps,
    best: Best | None = None,
    shortage: Shortage | None = None,
) -> api.Advice:
    """`runs` are in the order of their ends."""
    advice = api.Advice(job=job, runs=len(runs), scaling=scaling_of(runs))
    waste = advice.waste = api.Waste()
    if not runs:
        advice.reasons.append("No history yet: no run of this job has reported its usage.")
    for name in sorted({use.role for run in runs[-_ROLE_RUNS:] for use in run.roles}):
        uses = [(run, use) for run in runs for use in run.roles if use.role == name]
        role, reasons = _advise_role(uses, caps)
        advice.roles.append(role)
        advice.reasons += reasons
        hours = sum(use.count * use.seconds for _, use in uses) / 3600
        waste.memory_gib_hours += max(0, role.saved_memory_bytes or 0) / 2**30 * hours
        waste.cpu_core_hours += max(0, role.saved_cpu_cores or 0) * hours
    for figure in ("memory_bytes", "cpu_cores", "gpu_memory_bytes"):
        amounts = [getattr(role, figure) for role in advice.roles]
        setattr(advice, figure, max(filter(None, amounts), default=None))
    advice.capped = any(role.memory_capped or role.cpu_capped for role in advice.roles)
    if shortage and runs and _held_back(runs[-1], shortage):
        advice.reasons.append(
            f"The last run waited for {CURED_BY_CPU[shortage.cause]}, which made it "
            f"{shortage.slowdown:.2f} times slower, so it may need more CPU than it used."
        )
    if advice.scaling:
        advice.reasons.append(explain_scaling(advice.scaling))
    if best:
        advice.best_configuration = api.BestConfiguration(
            experiment=best.experiment,
            trial=best.trial,
            values=dict(best.values),
            metrics=dict(best.metrics),
            found_at=datetime.fromtimestamp(best.found, UTC),
        )
    return advice


def waste_score(advice: api.Advice) -> float:
    waste = advice.waste or api.Waste()
    return waste.memory_gib_hours + _GIB_PER_CORE * waste.cpu_core_hours


def tighter(first: api.Caps, second: api.Caps) -> api.Caps:
    return api.Caps(
        memory_bytes=min(filter(None, (first.memory_bytes, second.memory_bytes)), default=0),
        cpu_cores=min(filter(None, (first.cpu_cores, second.cpu_cores)), default=0),
    )


def _advise_role(uses: _Uses, caps: api.Caps) -> tuple[api.RoleAdvice, list[str]]:
    latest = uses[-1][1]
    memory = size_memory([_memory_peak(run, use) for run, use in uses])
    # A run that failed may never have reached its real work.
    whole = [use for run, use in uses if run.state == SUCCEEDED] or [use for _, use in uses]
    cpu = size_cpu([max(use.cpu_p95_cores, use.cpu_mean_cores) for use in whole])
    if all(_stopped_early(run) for run, _ in uses):
        memory = _at_least(memory, latest.requested_memory_bytes)
        cpu = _at_least(cpu, latest.requested_cpu_cores)
    memory_bytes = int(min(memory.amount, caps.memory_bytes or memory.amount))
    cpu_cores = min(cpu.amount, caps.cpu_cores or cpu.amount)
    role = api.RoleAdvice(
        role=latest.role,
        count=latest.count,
        memory_bytes=memory_bytes,
        cpu_cores=cpu_cores,
        memory_capped=memory_bytes < memory.amount,
        cpu_capped=cpu_cores < cpu.amount,
        evidence=[_evidence(run, use) for run, use in reversed(uses[-_EVIDENCE_RUNS:])],
    )
    if latest.requested_memory_bytes:
        role.requested_memory_bytes = latest.requested_memory_bytes
        role.saved_memory_bytes = latest.requested_memory_bytes - memory_bytes
    if latest.requested_cpu_cores:
        role.requested_cpu_cores = latest.requested_cpu_cores
        role.saved_cpu_cores = round(latest.requested_cpu_cores - cpu_cores, 6)

    whose = f" of {latest.role}" if latest.role else ""
    reasons = [_sentence(f"Memory{whose}", memory), _sentence(f"CPU{whose}", cpu)]
    if role.memory_capped:
        reasons.append(
            f"Memory{whose} is capped at {format_bytes(memory_bytes)}, below the "
            f"{format_bytes(memory.amount)} that it should have; the run may be killed."
        )
    if role.cpu_capped:
        reasons.append(
            f"CPU{whose} is capped at {cpu_cores:g} cores, below the {cpu.amount:g} "
            "that it should have; the run may be slower."
        )
    if on_gpu := [
        Peak(use.gpu_memory_peak_bytes, run.started, run.ended, run.state == SUCCEEDED)
        for run, use in uses
        if use.gpu_memory_peak_bytes
    ]:
        gpu = size_memory(on_gpu)
        role.gpu_memory_bytes = int(gpu.amount)
        reasons.append(_sentence(f"GPU memory{whose}", gpu))
    return role, reasons


def _held_back(run: Observation, shortage: Shortage) -> bool:
    return (run.run_id, run.attempt) == (shortage.run_id, shortage.attempt) and not shortage.is_over


def _stopped_early(run: Observation) -> bool:
    return run.state not in (SUCCEEDED, RUNNING) and run.seconds < _EARLY_SECONDS


def _at_least(size: Size, request: float) -> Size:
    if size.amount >= request:
        return size
    return Size(
        request, ["every run stopped early and may not show its need, so the request stays"]
    )


def _memory_peak(run: Observation, use: RoleUse) -> Peak:
    killed = use.oom_killed or (run.state == OOM_KILLED and len(run.roles) == 1)
    # The last reading before a kill may be far below the limit that the process then met.
    size = max(use.memory_peak_bytes, use.requested_memory_bytes if killed else 0)
    return Peak(size, run.started, run.ended, run.state == SUCCEEDED and not killed, killed)


def _evidence(run: Observation, use: RoleUse) -> api.Evidence:
    return api.Evidence(
        run_id=run.run_id,
        attempt=run.attempt,
        state=run.state,
        started_at=datetime.fromtimestamp(run.started, UTC),
        seconds=use.seconds,
        memory_peak_bytes=use.memory_peak_bytes,
        cpu_mean_cores=use.cpu_mean_cores,
        cpu_p95_cores=use.cpu_p95_cores,
        gpu_memory_peak_bytes=use.gpu_memory_peak_bytes,
        oom_killed=use.oom_killed,
        requested_memory_bytes=use.requested_memory_bytes,
        requested_cpu_cores=use.requested_cpu_cores,
    )


def _sentence(subject: str, size: Size) -> str:
    return f"{subject}: {'; '.join(size.reasons)}."
