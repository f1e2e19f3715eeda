"""Turns a job's runs into advice."""

from collections.abc import Sequence
from datetime import UTC, datetime

from trimtab_brain.advice.evidence import Weighed, likely_command, weigh
from trimtab_brain.advice.history import (
    CURED_BY_CPU,
    TELLING_SECONDS,
    Best,
    Observation,
    Shortage,
    Use,
)
from trimtab_brain.advice.scaling import explain_scaling, scaling_of
from trimtab_brain.advice.sizing import Size, size_cpu, size_memory
from trimtab_core.units import format_bytes
from trimtab_protos.trimtab.brain import v1 as api

_EVIDENCE_RUNS = 20
# A role that none of this many latest runs had is no longer part of the job.
_ROLE_RUNS = 10
# To rank memory and CPU on one scale: general-purpose machines have 4 GiB to a core.
_GIB_PER_CORE = 4
_NO_FIGURE = (
    "no advice yet, since no run has shown its need. One must succeed, and last long enough to be "
    f"measured, or else go on for {TELLING_SECONDS // 60} minutes."
)


def advise(
    job: str,
    runs: Sequence[Observation],
    caps: api.Caps,
    best: Best | None = None,
    shortage: Shortage | None = None,
    command: str = "",
) -> api.Advice:
    """`runs` are in the order of their ends. `command` is the next run's digest, if it is known."""
    command = command or likely_command(runs)
    advice = api.Advice(job=job, runs=len(runs), scaling=scaling_of(runs))
    waste = advice.waste = api.Waste()
    if not runs:
        advice.reasons.append("No history yet: no run of this job has reported its usage.")
    for name in sorted({use.role for run in runs[-_ROLE_RUNS:] for use in run.roles}):
        uses = [(run, use) for run in runs for use in run.roles if use.role == name]
        role, reasons = _advise_role(uses, caps, command)
        advice.roles.append(role)
        advice.reasons += reasons
        hours = sum(use.count * use.seconds for _, use in uses) / 3600
        waste.memory_gib_hours += max(0, role.saved_memory_bytes or 0) / 2**30 * hours
        waste.cpu_core_hours += max(0, role.saved_cpu_cores or 0) * hours
    for figure in ("memory_bytes", "cpu_cores", "gpu_memory_bytes"):
        amounts = [getattr(role, figure) for role in advice.roles]
        setattr(advice, figure, max(filter(None, amounts), default=None))
    # The largest of the other roles' figures must not pass for that of a role which has none.
    for role in advice.roles:
        advice.leaks |= bool(role.memory_leak_bytes_per_hour or role.gpu_memory_leak_bytes_per_hour)
        if role.memory_leak_bytes_per_hour and role.memory_bytes is None:
            advice.memory_bytes = None
        if role.gpu_memory_leak_bytes_per_hour and role.gpu_memory_bytes is None:
            advice.gpu_memory_bytes = None
    advice.capped = any(role.memory_capped or role.cpu_capped for role in advice.roles)
    last_run = (runs[-1].run_id, runs[-1].attempt) if runs else None
    if shortage and not shortage.is_over and (shortage.run_id, shortage.attempt) == last_run:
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
            assessment=best.assessment,
        )
    return advice


def waste_score(advice: api.Advice) -> float:
    waste = advice.waste or api.Waste()
    return waste.memory_gib_hours + _GIB_PER_CORE * waste.cpu_core_hours


def tighter(first: api.Caps, second: api.Caps) -> api.Caps:
    """The lower of each pair of caps, where 0 is no cap."""
    return api.Caps(
        memory_bytes=min(filter(None, (first.memory_bytes, second.memory_bytes)), default=0),
        cpu_cores=min(filter(None, (first.cpu_cores, second.cpu_cores)), default=0),
    )


def _advise_role(
    uses: Sequence[Use], caps: api.Caps, command: str
) -> tuple[api.RoleAdvice, list[str]]:
    latest, weighed = uses[-1][1], weigh(uses, command)
    role = api.RoleAdvice(
        role=latest.role,
        count=latest.count,
        requested_memory_bytes=latest.requested_memory_bytes or None,
        requested_cpu_cores=latest.requested_cpu_cores or None,
        evidence=[_evidence(each, command) for each in reversed(uses[-_EVIDENCE_RUNS:])],
        from_other_commands=weighed.is_guess,
    )
    whose = f" of {latest.role}" if latest.role else ""
    reasons = []
    if weighed.leak:
        role.memory_leak_bytes_per_hour = weighed.leak.bytes_per_hour
        reasons.append(weighed.leak.explained(f"Memory{whose}"))
    if weighed.gpu_leak:
        role.gpu_memory_leak_bytes_per_hour = weighed.gpu_leak.bytes_per_hour
        reasons.append(weighed.gpu_leak.explained(f"GPU memory{whose}"))
    reasons += [
        *_fill_memory(role, weighed, caps.memory_bytes, f"Memory{whose}"),
        *_fill_cpu(role, weighed, caps.cpu_cores, f"CPU{whose}"),
    ]
    if weighed.gpu_peaks:
        gpu = size_memory(weighed.gpu_peaks, is_guess=weighed.is_guess)
        role.gpu_memory_bytes = int(gpu.amount)
        reasons.append(_sentence(f"GPU memory{whose}", gpu))
    if weighed.is_guess:
        reasons.append(
            f"No run{whose} has succeeded with this command, so this is a guess from other "
            "commands, which may have done less."
        )
    elif others := sum(run.ran_other_than(command) for run, _ in uses):
        reasons.append(
            f"Another command ran in {others} of the {len(uses)} runs{whose}. That is weaker "
            "evidence: such a run is left out where it used much less."
        )
    return role, reasons


def _fill_memory(role: api.RoleAdvice, weighed: Weighed, cap: int, subject: str) -> list[str]:
    if not weighed.peaks:
        return [] if weighed.leak else [f"{subject}: {_NO_FIGURE}"]
    size = size_memory(weighed.peaks, is_guess=weighed.is_guess)
    role.memory_bytes = int(min(size.amount, cap or size.amount))
    role.memory_capped = role.memory_bytes < size.amount
    if role.requested_memory_bytes and not weighed.leak:
        role.saved_memory_bytes = role.requested_memory_bytes - role.memory_bytes
    capped = (
        f"{subject} is capped at {format_bytes(cap)}, below the "
        f"{format_bytes(size.amount)} that it should have; the run may be killed."
    )
    return [_sentence(subject, size), *[capped] * role.memory_capped]


def _fill_cpu(role: api.RoleAdvice, weighed: Weighed, cap: float, subject: str) -> list[str]:
    if not weighed.busy_cores:
        return [f"{subject}: {_NO_FIGURE}"]
    size = size_cpu(weighed.busy_cores)
    role.cpu_cores = min(size.amount, cap or size.amount)
    role.cpu_capped = role.cpu_cores < size.amount
    if role.requested_cpu_cores:
        role.saved_cpu_cores = round(role.requested_cpu_cores - role.cpu_cores, 6)
    capped = (
        f"{subject} is capped at {cap:g} cores, below the {size.amount:g} "
        "that it should have; the run may be slower."
    )
    return [_sentence(subject, size), *[capped] * role.cpu_capped]


def _evidence(of: Use, command: str) -> api.Evidence:
    run, use = of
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
        leaked=use.leaked,
        other_command=run.ran_other_than(command),
    )


def _sentence(subject: str, size: Size) -> str:
    return f"{subject}: {'; '.join(size.reasons)}."
