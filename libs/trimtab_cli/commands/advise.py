from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note, print_json
from trimtab_core.errors import InvalidInputError, NotFoundError, WrongStateError
from trimtab_core.names import full_name
from trimtab_core.units import parse_bytes, parse_cores

if TYPE_CHECKING:
    from trimtab import Client
    from trimtab_protos.trimtab.brain.v1 import Advice

app = typer.Typer()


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
    sbatch: Annotated[
        bool, typer.Option("--sbatch", help="Print it as flags for Slurm's `sbatch`.")
    ] = False,
    role: Annotated[
        str | None,
        typer.Option(help="The role to patch or give flags for, where the job has several."),
    ] = None,
    container: Annotated[
        str | None,
        typer.Option(help="The container to patch. Default: the one that does the work."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what CPU and memory a job's next run needs, and why."""
    from trimtab_cli.show.advice import print_advice, print_ranking

    if sbatch and (patch or every_job):
        raise InvalidInputError("--sbatch: takes a JOB, and neither --patch nor --all")
    if not patch and ((role is not None and not sbatch) or container is not None):
        raise InvalidInputError("--role and --container choose what --patch changes; add --patch")
    if every_job:
        if job or patch or max_memory or max_cpu:
            raise InvalidInputError("--all: takes no JOB, --patch, --max-memory or --max-cpu")
        with connect() as client:
            ranking = client.advise_all()
        (print_json if as_json else print_ranking)(ranking)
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
        if sbatch:
            _print_sbatch(client, advice, role, as_json=as_json)
        elif patch:
            _print_patch(client, advice, role, container, as_json=as_json)
        else:
            (print_json if as_json else print_advice)(advice)


def _print_sbatch(client: "Client", advice: "Advice", role: str | None, *, as_json: bool) -> None:
    from trimtab_cli.patches import choose_role
    from trimtab_present.sbatch import sbatch_flags
    from trimtab_protos.trimtab.collector.v1 import Run

    latest, members = Run(), []
    with suppress(NotFoundError):  # Only Brain knows of a DLRover job.
        latest = client.job(advice.job).run or latest
        members = client.members(latest.id)
    chosen = choose_role(advice, role) if advice.roles else None
    if chosen is not None and chosen.memory_leak_bytes_per_hour:
        note("the job leaks memory, so a longer run will outgrow any size; mend the leak")
    if not (flags := sbatch_flags(chosen, latest, members)):
        raise WrongStateError(
            f"no run of {advice.job} has shown what it needs, so there are no flags; "
            "let one finish first"
        )
    if chosen is not None and (chosen.memory_capped or chosen.cpu_capped):
        note("a cap holds this below what the job should have")
    if chosen is not None and chosen.from_other_commands:
        note("no run has succeeded with this command, so this is a guess from other commands")
    if as_json:
        print_json(flags)
    else:
        print(*(f"--{flag}={value}" for flag, value in flags.items()))


def _print_patch(
    client: "Client", advice: "Advice", role: str | None, container: str | None, *, as_json: bool
) -> None:
    import yaml

    from trimtab_cli.patches import patch_for

    latest = None
    with suppress(NotFoundError):  # Only Brain knows of a DLRover job.
        latest = client.job(advice.job).run
    patch = patch_for(advice, latest.owner if latest else None, role, container)
    for line in patch.notes:
        note(line)
    if as_json:
        print_json(patch.content)
    else:
        print(yaml.safe_dump(patch.content, sort_keys=False), end="")
