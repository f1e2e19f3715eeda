import sys
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, print_json, print_table, say
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_seconds

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import FleetReport

app = typer.Typer()

_TABLE_ROWS = 20
_JOBS_OF_A_HOST = 5
_PRICE = "For an hour, in place of the collector's: 2.5, or by host, 'h100-*=4,2.5'."


@app.command(rich_help_panel="Jobs", epilog="Example: trimtab fleet --since 30d --by job")
def fleet(
    since: Annotated[str, typer.Option(metavar="TIME", help="How far back to count.")] = "7d",
    by: Annotated[
        str, typer.Option(metavar="WHAT", help="A row for each namespace, job, host or cause.")
    ] = "namespace",
    namespace: Annotated[str, typer.Option(metavar="NS", help="Only this team's jobs.")] = "",
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10_000,
            help="The most rows; the last adds up the rest. Default: 20 in a table, else 10000.",
        ),
    ] = None,
    gpu_price: Annotated[str, typer.Option(metavar="PRICE", help=_PRICE)] = "",
    core_price: Annotated[str, typer.Option(metavar="PRICE", help="The same, for a core.")] = "",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what jobs held, used and wasted, which hosts are suspect, and what to mend first."""
    from trimtab_present import fleet as words

    if as_csv and as_json:
        raise InvalidInputError("--csv and --json: give one of them")
    seconds = parse_seconds(since, "--since")
    with connect() as client:
        report = client.fleet(
            since_seconds=seconds,
            by=by,
            namespace=namespace,
            limit=limit or (None if as_csv or as_json else _TABLE_ROWS),
            gpu_price=gpu_price,
            core_price=core_price,
        )
    if as_json:
        print_json(report)
    elif as_csv:
        sys.stdout.write(words.as_csv(report))
    else:
        _print(report, since)


def _print(report: "FleetReport", since: str) -> None:
    from trimtab_present import fleet as words

    if report.rows and report.total:
        say(f"{words.headline(report, since)}\n", "bold")
        columns = words.columns(report)
        print_table(
            [report.by.upper(), *(f">{each.title.upper()}" for each in columns), "WHY"],
            (
                [row.name, *(each.cell(row) for each in columns), words.main_wastes(row)]
                for row in [*report.rows, *[report.total] * (len(report.rows) > 1)]
            ),
        )
    else:
        say(f"No job has run in the last {since}. Track one with `trimtab run -- COMMAND`.")
    for note in words.notes(report):
        say(f"\n{note}", "dim")
    for host in report.suspect_hosts:
        say(f"\nSuspect host: {host.host}", "bold red")
        say(f"  {host.summary}")
        for job in host.jobs[:_JOBS_OF_A_HOST]:
            say(f"  - {job.job}: {words.record(job)}.")
    if report.mends:
        say("\nMend first", "bold")
    elif report.rows:
        say("\nThere is nothing to mend.")
    for number, mend in enumerate(report.mends, 1):
        say(
            f"{number}. {mend.job}, {words.label(mend.cause)}: {words.loss(mend, report.currency)}."
        )
        say(f"   {mend.summary} {mend.advice}".rstrip())
