"""`trimtab apply` and `trimtab plan`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab_cli.commands.tune import assignments
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, counted, note, print_json, print_table, say

app = typer.Typer()

FileOption = Annotated[
    str,
    typer.Option(
        "--filename", "--file", "-f", metavar="FILE", help="YAML or JSON; - for standard input."
    ),
]
# More than any manifest may have, so that the refusal comes without reading all of a huge file.
_MOST_READ_BYTES = 2 * 2**20
_MOST_SHOWN_RUNS = 50


@app.command(
    rich_help_panel="Experiments",
    epilog="Example: trimtab apply -f experiment.yaml --image 'team/model=python serve.py' --wait",
)
def apply(
    file: FileOption,
    wait: Annotated[bool, typer.Option("--wait", help="Follow them to their end.")] = False,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="IMAGE=COMMAND", help="What to run here in place of an image."),
    ] = None,
    oversubscribe: Annotated[
        bool, typer.Option("--oversubscribe", help="Run even what the machine is too small for.")
    ] = False,
    job: Annotated[str, typer.Option(help="The job that this is for; `advise` then knows.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Start the experiments in a file of Morphling's manifests."""
    from trimtab_cli.experiments.progress import follow_to_the_end, print_results
    from trimtab_optimizer.morphling.manifest import read_manifests

    content = _read(file)
    images = assignments(image or (), "--image", "'team/model=python serve.py'")
    # A mistake in the file is no reason to start the services.
    read_manifests(content)
    with connect() as client:
        started = client.apply(content, images=images, oversubscribe=oversubscribe, job=job)
        for each in started if wait or not as_json else ():
            (note if wait else say)(f"{each.kind} {each.name}: {each.state}")
        names = [each.name for each in started]
        if wait:
            follow_to_the_end(client, names, as_json=as_json, stop_on_interrupt=False)
        elif as_json:
            print_results([client.experiment(name) for name in names], as_json=True)
        else:
            note(f"`trimtab get experiment {names[0]}` shows how it goes")


@app.command(rich_help_panel="Experiments", epilog="Example: trimtab plan -f experiment.yaml")
def plan(file: FileOption, as_json: JsonOption = False) -> None:
    """Check a file of manifests, and show what it would run. Needs no service."""
    from trimtab_optimizer.morphling.expansion import expand

    expansions = expand(_read(file))
    if as_json:
        print_json(expansions)
        return
    for index, each in enumerate(expansions):
        size = counted(each.space_size, "configuration") if each.space_size else "a vast space"
        say(
            ("\n" if index else "")
            + f"{each.kind} {each.namespace}/{each.name}: {counted(each.count, 'trial')} "
            f"out of {size}, by {each.algorithm}",
            "bold",
        )
        if each.algorithm != "grid":
            for p in each.parameters:
                say(f"  {p.name} ({p.category}): {', '.join(p.choices) or f'{p.low}..{p.high}'}")
            continue
        names = list(each.runs[0].values)
        runs = enumerate(each.runs[:_MOST_SHOWN_RUNS], 1)
        print_table(
            (">TRIAL", *(f">{name}" for name in names)),
            ((str(number), *(run.values[name] for name in names)) for number, run in runs),
        )
        if each.count > _MOST_SHOWN_RUNS:
            say(f"and {each.count - _MOST_SHOWN_RUNS:,} more; --json lists them all")


def _read(file: str) -> bytes:
    if file == "-":
        return sys.stdin.buffer.read(_MOST_READ_BYTES)
    try:
        with Path(file).open("rb") as opened:
            return opened.read(_MOST_READ_BYTES)
    except OSError as error:
        raise InvalidInputError(f"-f: cannot read {file}: {error.strerror}") from None
