"""A job's advice, and the ranking of jobs by their waste, in the terminal."""

import math

from trimtab_cli.output import print_table, say, state_cell
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present.wording import ago, counted, figure, pairs
from trimtab_protos.trimtab.brain.v1 import Advice

_RUNS_SHOWN = 5


def print_advice(advice: Advice) -> None:
    if advice.roles:
        say(f"Next run of {advice.job}, from {counted(advice.runs, 'run')}", "bold")
        _print_amounts(advice)
        say()
    for reason in advice.reasons:
        say(reason)
    if advice.roles:
        say()
        _print_evidence(advice)
    if scaling := advice.scaling:
        say()
        print_table(
            (">WORKERS", ">RUNS", f">{scaling.unit.upper()}", ">SPEEDUP", ">EFFICIENCY", ""),
            (
                (
                    *(str(p.workers), str(p.runs), f"{p.speed:,.2f}"),
                    *(f"{p.speedup:.2f}x", f"{p.efficiency:.0%}"),
                    "<- enough" if p.workers == scaling.enough_workers else "",
                )
                for p in scaling.points
            ),
        )
    if best := advice.best_configuration:
        values = pairs(best.values)
        metrics = ", ".join(f"{name} {figure(value)}" for name, value in best.metrics.items())
        say()
        say(f"Best configuration, from {best.experiment}: {values}" + (metrics and f" ({metrics})"))
        if best.assessment:
            say(best.assessment)
    if advice.memory_bytes:
        say()
        say("`trimtab run --sized` applies this advice.", "dim")


def _print_amounts(advice: Advice) -> None:
    rows = []
    for role in advice.roles:
        who = f"{role.role or 'job'} x {role.count}" if role.count > 1 else role.role or "job"
        memory = _size(role.memory_bytes, role.memory_leak_bytes_per_hour)
        memory += " (capped)" * role.memory_capped
        asked, saved = _bytes(role.requested_memory_bytes), _bytes(role.saved_memory_bytes)
        rows.append((who, "memory", memory, asked, saved))
        cores = _cores(role.cpu_cores) + " (capped)" * role.cpu_capped
        asked, saved = _cores(role.requested_cpu_cores), _cores(role.saved_cpu_cores)
        rows.append(("", "cores", cores, asked, saved))
        if role.gpu_memory_bytes or role.gpu_memory_leak_bytes_per_hour:
            on_gpu = _size(role.gpu_memory_bytes, role.gpu_memory_leak_bytes_per_hour)
            rows.append(("", "GPU memory", on_gpu, "-", "-"))
    print_table(("FOR", "RESOURCE", ">ADVICE", ">REQUESTED", ">SAVING"), rows)


def _print_evidence(advice: Advice) -> None:
    print_table(
        ("FOR", "STARTED", "STATE", ">TOOK", ">PEAK MEMORY", ">MEAN CORES", ">P95 CORES", ""),
        (
            (
                *(role.role or "job", ago(run.started_at), state_cell(run.state)),
                *(format_seconds(run.seconds), _bytes(run.memory_peak_bytes or None)),
                *(f"{run.cpu_mean_cores:.2f}", f"{run.cpu_p95_cores:.2f}"),
                ", ".join(["leaked"] * run.leaked + ["another command"] * run.other_command),
            )
            for role in advice.roles
            for run in role.evidence[:_RUNS_SHOWN]
        ),
    )


def print_ranking(ranking: list[Advice]) -> None:
    if not ranking:
        say("No job has a history yet. Track one with `trimtab run --name team/job -- COMMAND`.")
        return
    rows = []
    for advice in ranking:
        assert advice.waste is not None
        memory = max(role.requested_memory_bytes or 0 for role in advice.roles)
        cores = max(role.requested_cpu_cores or 0 for role in advice.roles)
        rows.append(
            (
                *(advice.job, str(advice.runs)),
                f"{_bytes(memory or None)} -> {_size(advice.memory_bytes, advice.leaks)}",
                f"{_cores(cores or None)} -> {_cores(advice.cpu_cores)}",
                _hours(advice.waste.memory_gib_hours) if memory and advice.memory_bytes else "-",
                _hours(advice.waste.cpu_core_hours) if cores and advice.cpu_cores else "-",
            )
        )
    print_table(("JOB", ">RUNS", ">MEMORY", ">CORES", ">WASTED GiB-H", ">WASTED CORE-H"), rows)


def _size(size: int | None, leak: float) -> str:
    if not leak:
        return _bytes(size)
    return "mend the leak" if size is None else f"{format_bytes(size)} (leaks)"


def _bytes(size: int | None) -> str:
    return "-" if size is None else format_bytes(size)


def _cores(cores: float | None) -> str:
    return "-" if cores is None else f"{cores:g}"


def _hours(hours: float) -> str:
    """Keeps two significant digits at least, since a short job's waste is a small number."""
    decimals = min(6, max(1, 1 - math.floor(math.log10(hours)))) if hours else 0
    return f"{hours:,.{decimals}f}"
