from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import ensure_services
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_cli.output import JsonOption, check_output_file, note, print_json, say
from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_core.names import full_name

if TYPE_CHECKING:
    from trimtab_present.pages.report import Report

app = typer.Typer()


@app.command(epilog="Example: trimtab report team/train -o train.html")
def report(
    name: Annotated[
        str,
        typer.Argument(
            help="A job, an experiment or a benchmark.", autocompletion=completion.any_names
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ],
    kind: Annotated[
        str, typer.Option(help="job or experiment, where both have this name. Default: the job.")
    ] = "",
    run_id: Annotated[
        str, typer.Option("--run", help="An earlier run of the job, by its id.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Write the console's page about something as one HTML file, to share."""
    import asyncio

    name, kind = full_name(name, "NAME"), kind and parse_kind(kind)
    if kind not in ("", Kind.JOB, Kind.EXPERIMENT, Kind.BENCHMARK):
        raise InvalidInputError(f"--kind: must be job, experiment or benchmark, not {kind}")
    if run_id and kind not in ("", Kind.JOB):
        raise InvalidInputError("--run: only a job has runs; leave it out")
    check_output_file(output)
    ensure_services()
    made = asyncio.run(_make(name, Kind.JOB if run_id else kind, run_id))
    output.write_text(made.html, encoding="utf-8")
    for problem in made.gaps.values():
        note(f"parts of the report are missing: {problem}")
    if as_json:
        print_json({"file": str(output), "name": name, "kind": made.kind, "missing": [*made.gaps]})
    elif output.is_file():
        say(f"Wrote the report of {made.kind} {name} to {output}")


async def _make(name: str, kind: str, run_id: str) -> "Report":
    from trimtab_present.pages.client import PageClient
    from trimtab_present.pages.report import make_report

    problems: list[NotFoundError | UnavailableError] = []
    async with PageClient() as client:
        for of_job in [kind == Kind.JOB] if kind else [True, False]:
            try:
                return await make_report(client, name, of_job=of_job, run_id=run_id)
            except (NotFoundError, UnavailableError) as error:
                problems.append(error)
    # It may be with the service that is down; failing that, a near miss is the most help.
    telling: list[Exception] = [each for each in problems if isinstance(each, UnavailableError)]
    telling += [each for each in problems if kind or "did you mean" in str(each)]
    raise next(iter(telling), None) or NotFoundError(
        f"no job, experiment or benchmark is named {name}; `trimtab jobs` and `trimtab get "
        "experiments` list them"
    )
