"""`trimtab advise`."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note, print_json, print_table, say, state_cell
from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_core.names import full_name
from trimtab_core.units import format_bytes, format_seconds, parse_bytes, parse_cores
from trimtab_present.wording import ago, counted

if TYPE_CHECKING:
    from trimtab_protos.trimtab.brain.v1 import Advice, RoleAdvice

app = typer.Typer()
_RUNS_SHOWN = 5


@app.command(rich_help_panel="Jobs", epilog="Example: trimtab advise team/train")
def advise(
    job: Annotated[
        str | None, typer.Argument(help="NAMESPACE/NAME.", autocompletion=completion.job_names)
    ] = None,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]",
            help="What the next run will run. Default: what the latest full-length run did.",
        ),
    ] = None,
    every_job: Annotated[
        bool, typer.Option("--all", help="Rank all jobs by what they waste.")
    ] = False,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Advise no more memory than this.")
    ] = None,
    max_cpu: Annotated[
        str | None, typer.Option(metavar="N", help="Advise no more cores than this.")
    ] = None,
    patch: Annotated[
        bool, typer.Option("--patch", help="Print a Kubernetes patch, for `kubectl patch`.")
    ] = False,
    role: Annotated[
        str | None, typer.Option(help="The role to patch, where the job has several.")
    ] = None,
    container: Annotated[
        str | None, typer.Option(help="The container to patch. Default: the role, or the job.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what CPU and memory a job's next run needs, and why."""
    if not patch and (role is not None or container is not None):
        raise InvalidInputError("--role and --container choose what --patch changes; add --patch")
    if every_job:
        if job or patch or max_memory or max_cpu:
            raise InvalidInputError("--all: takes no JOB, --patch, --max-memory or --max-cpu")
        with connect() as client:
            ranking = client.advise_all()
        (print_json if as_json else _show_ranking)(ranking)
        return
    if job is None:
        raise InvalidInputError("JOB: name one, or rank them all with --all")
    name = full_name(job, "JOB")
    memory_cap = parse_bytes(max_memory, "--max-memory") if max_memory else 0
    cpu_cap = parse_cores(max_cpu, "--max-cpu") if max_cpu else 0
    with connect() as client:
        advice = client.advise(
            name, command=command or (), max_memory_bytes=memory_cap, max_cpu_cores=cpu_cap
        )
    if patch:
        _print_patch(advice, role, container, as_json=as_json)
    else:
        (print_json if as_json else _show)(advice)


def _show(advice: "Advice") -> None:
    if advice.roles:
        say(f"Next run of {advice.job}, from {counted(advice.runs, 'run')}", "bold")
        _show_amounts(advice)
        say()
    for reason in advice.reasons:
        say(reason)
    if advice.roles:
        say()
        _show_evidence(advice)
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
        values = " ".join(f"{name}={value}" for name, value in best.values.items())
        metrics = ", ".join(f"{name} {value:g}" for name, value in best.metrics.items())
        say()
        say(f"Best configuration, from {best.experiment}: {values}" + (metrics and f" ({metrics})"))
        if best.assessment:
            say(best.assessment)
    if advice.memory_bytes:
        say()
        say("`trimtab run --sized` applies this advice.", "dim")


def _show_amounts(advice: "Advice") -> None:
    rows = []
    for role in advice.roles:
        who = f"{role.role or 'job'} x {role.count}" if role.count > 1 else role.role or "job"
        rows.append(
            (
                *(who, "memory", _bytes(role.memory_bytes) + " (capped)" * role.memory_capped),
                *(_bytes(role.requested_memory_bytes), _bytes(role.saved_memory_bytes)),
            )
        )
        rows.append(
            (
                *("", "cores", _cores(role.cpu_cores) + " (capped)" * role.cpu_capped),
                *(_cores(role.requested_cpu_cores), _cores(role.saved_cpu_cores)),
            )
        )
        if role.gpu_memory_bytes:
            rows.append(("", "GPU memory", _bytes(role.gpu_memory_bytes), "-", "-"))
    print_table(("FOR", "RESOURCE", ">ADVICE", ">REQUESTED", ">SAVING"), rows)


def _show_evidence(advice: "Advice") -> None:
    print_table(
        ("FOR", "STARTED", "STATE", ">TOOK", ">PEAK MEMORY", ">MEAN CORES", ">P95 CORES", ""),
        (
            (
                *(role.role or "job", ago(run.started_at), state_cell(run.state)),
                *(format_seconds(run.seconds), _bytes(run.memory_peak_bytes or None)),
                *(f"{run.cpu_mean_cores:.2f}", f"{run.cpu_p95_cores:.2f}"),
                "another command" * run.other_command,
            )
            for role in advice.roles
            for run in role.evidence[:_RUNS_SHOWN]
        ),
    )


def _show_ranking(ranking: "list[Advice]") -> None:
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
                f"{_bytes(memory or None)} -> {_bytes(advice.memory_bytes)}",
                f"{_cores(cores or None)} -> {_cores(advice.cpu_cores)}",
                _hours(advice.waste.memory_gib_hours) if memory and advice.memory_bytes else "-",
                _hours(advice.waste.cpu_core_hours) if cores and advice.cpu_cores else "-",
            )
        )
    print_table(("JOB", ">RUNS", ">MEMORY", ">CORES", ">WASTED GiB-H", ">WASTED CORE-H"), rows)


def _print_patch(
    advice: "Advice", role: str | None, container: str | None, *, as_json: bool
) -> None:
    import yaml

    chosen = _choose_role(advice, role)
    if chosen.memory_bytes is None:
        raise WrongStateError(
            f"no run of {advice.job} has shown what it needs, so there is nothing to patch; "
            "let one finish first"
        )
    if container is None:
        words = re.findall(r"[a-z0-9]+", (chosen.role or advice.job.partition("/")[2]).lower())
        container = "-".join(words)[:63].rstrip("-") or "main"
        note(f"patching the container {container}; name another with --container")
    if chosen.memory_capped or chosen.cpu_capped:
        note("a cap holds this below what the job should have")
    if chosen.from_other_commands:
        note("no run has succeeded with this command, so this is a guess from other commands")
    memory = {"memory": f"{chosen.memory_bytes // 2**20}Mi"}
    cpu = {"cpu": f"{max(1, round(chosen.cpu_cores * 1000))}m"} if chosen.cpu_cores else {}
    resources = {"requests": cpu | memory, "limits": memory}
    pod = {"containers": [{"name": container, "resources": resources}]}
    patch = {"spec": {"template": {"spec": pod}}}
    if as_json:
        print_json(patch)
    else:
        print(yaml.safe_dump(patch, sort_keys=False), end="")


def _choose_role(advice: "Advice", wanted: str | None) -> "RoleAdvice":
    if not advice.roles:
        raise WrongStateError(f"{advice.job} has no history yet, so there is nothing to patch")
    matching = [role for role in advice.roles if wanted in (None, role.role)]
    if len(matching) != 1:
        names = ", ".join(repr(role.role) for role in advice.roles)
        raise InvalidInputError(f"--role: choose one of the roles of {advice.job}: {names}")
    return matching[0]


def _bytes(size: int | None) -> str:
    return "-" if size is None else format_bytes(size)


def _cores(cores: float | None) -> str:
    return "-" if cores is None else f"{cores:g}"


def _hours(hours: float) -> str:
    """Two significant digits at least, since a short job's waste is a small number."""
    decimals = min(6, max(1, 1 - math.floor(math.log10(hours)))) if hours else 0
    return f"{hours:,.{decimals}f}"
