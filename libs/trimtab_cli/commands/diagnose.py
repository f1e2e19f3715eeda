import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, print_json
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name

app = typer.Typer()


@app.command(
    rich_help_panel="Jobs",
    epilog="Example: trimtab diagnose team/train\n\nExample: trimtab diagnose --file traces/",
)
def diagnose(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="JOB",
            help="NAMESPACE/NAME, or a name in `default`.",
            autocompletion=completion.job_names,
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--file",
            "-f",
            metavar="TRACE...",
            help="Files or a folder instead: a `trace export`, torch.profiler traces, Flight "
            "Recorder dumps, markers or a CSV table. Needs no service.",
        ),
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="List the last 100 diagnoses of the job.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Say why a job is slow, on which ranks, and what to do about it."""
    names = names or []
    if files:
        if history:
            raise InvalidInputError("--history: is of a JOB, and a file has none")
        # A shell expands `--file rank-*.json` to one value and then arguments.
        _diagnose_files([*files, *map(Path, names)], as_json=as_json)
        return
    from trimtab_cli.show.diagnoses import print_diagnosis, print_history

    if len(names) != 1:
        raise InvalidInputError("JOB: name one job, or give a trace with --file")
    if names[0].endswith((".json", ".csv", ".gz", "/")) and Path(names[0]).exists():
        raise InvalidInputError(f"JOB: {names[0]} is a file or folder; put --file before it")
    job = full_name(names[0], "JOB")
    with connect() as client:
        if not history:
            (print_json if as_json else print_diagnosis)(client.diagnose(job))
            return
        client.job(job)  # An unknown job is an error, and not an empty history.
        (print_json if as_json else print_history)(client.diagnoses(job))


def _diagnose_files(paths: list[Path], *, as_json: bool) -> None:
    # On a small trace, nearly all of the time goes on imports. Collecting garbage meanwhile finds
    # none, and NumPy would start a thread for each core, for linear algebra that is not used.
    gc.set_threshold(200_000)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from trimtab_analysis import diagnose_files

    diagnosis = diagnose_files(paths)
    if as_json:
        print_json(diagnosis)
    else:
        from trimtab_cli.show.diagnoses import print_diagnosis

        print_diagnosis(diagnosis)
