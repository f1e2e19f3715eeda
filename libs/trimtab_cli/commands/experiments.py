"""`trimtab pause`, `resume`, `stop` and `export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_cli.output import JsonOption, check_output_file, print_json, say
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_seconds

app = typer.Typer()

Name = Annotated[
    str,
    typer.Argument(
        help="The experiment's or benchmark's NAMESPACE/NAME.",
        autocompletion=completion.experiment_names,
    ),
]
# As with `get`, a kind may come first: `trimtab stop experiment NAME`.
NameAfterKind = Annotated[str | None, typer.Argument(hidden=True, metavar="")]
_FORMATS = {".csv": "csv", ".db": "optuna", ".sqlite": "optuna", ".sqlite3": "optuna"}


@app.command(rich_help_panel="Experiments", epilog="Example: trimtab pause team/resnet")
def pause(name: Name, name_after_kind: NameAfterKind = None, as_json: JsonOption = False) -> None:
    """Let an experiment's running trials finish, and start no more."""
    from trimtab_cli.show.experiments import experiment_json

    with connect() as client:
        name = client.pause_experiment(_name(name, name_after_kind)).name
        if as_json:
            print_json(experiment_json(client.experiment(name)))
        else:
            say(f"Paused {name}. `trimtab resume {name}` goes on with it.")


@app.command(
    rich_help_panel="Experiments", epilog="Example: trimtab resume team/resnet --trials 40 --wait"
)
def resume(
    name: Name,
    name_after_kind: NameAfterKind = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The new total of trials.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many trials run at once.")
    ] = None,
    max_failures: Annotated[
        int | None, typer.Option(metavar="N", help="The new total of trials that may fail.")
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="The new total time, such as 4h.")
    ] = "",
    wait: Annotated[bool, typer.Option("--wait", help="Follow it to its end.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Go on with a paused or ended experiment, or raise its budget. Failed benchmark jobs rerun."""
    from trimtab_cli.show.progress import follow_to_the_end, print_results

    with connect() as client:
        name = client.resume_experiment(
            _name(name, name_after_kind),
            trials=trials,
            parallel=parallel,
            max_failures=max_failures,
            timeout_seconds=parse_seconds(timeout, "--timeout") if timeout else None,
        ).name
        if wait:
            follow_to_the_end(client, [name], as_json=as_json, stop_on_interrupt=False)
        elif as_json:
            print_results([client.experiment(name)], as_json=True)
        else:
            say(f"Resumed {name}. `trimtab get experiment {name}` shows how it goes.")


@app.command(rich_help_panel="Experiments", epilog="Example: trimtab stop team/resnet")
def stop(name: Name, name_after_kind: NameAfterKind = None, as_json: JsonOption = False) -> None:
    """Kill an experiment's running trials, and keep its results so far."""
    from trimtab_cli.show.progress import print_results

    with connect() as client:
        name = client.stop_experiment(_name(name, name_after_kind)).name
        print_results([client.experiment(name)], as_json=as_json)


@app.command(
    rich_help_panel="Experiments", epilog="Example: trimtab export team/resnet -o trials.csv"
)
def export(
    name: Name,
    name_after_kind: NameAfterKind = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="FILE.csv, or FILE.db for optuna-dashboard. Default: CSV on standard output.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Save an experiment's trials as CSV, or as an Optuna study."""
    file_format = _FORMATS.get(output.suffix.lower()) if output else "csv"
    if file_format is None or (as_json and output is None):
        raise InvalidInputError("--output: give FILE.csv, or FILE.db for an Optuna study")
    if output:
        check_output_file(output)
    if output and file_format == "optuna" and output.exists():
        raise InvalidInputError(f"--output: {output} exists and may hold other studies; remove it")
    with connect() as client:
        data = client.export_experiment(_name(name, name_after_kind), file_format)
    if output is None:
        sys.stdout.buffer.write(data)
        return
    output.write_bytes(data)
    if as_json:
        print_json({"file": str(output), "format": file_format})
    elif file_format == "csv":
        say(f"Saved {output}.")
    else:
        say(f"Saved {output}. Open it with: optuna-dashboard sqlite:///{output}")


def _name(first: str, second: str | None) -> str:
    if second is not None and parse_kind(first) in (Kind.JOB, Kind.BENCHMARK_OPERATOR):
        raise InvalidInputError(f"KIND: name an experiment or a benchmark, not a {first[:60]}")
    return second or first
