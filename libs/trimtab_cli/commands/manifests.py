"""`trimtab apply` and `trimtab plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note, print_json, print_table, say
from trimtab_core.files import MAX_MANIFEST_BYTES, exact_text, read_bytes
from trimtab_present.wording import counted

if TYPE_CHECKING:
    from trimtab_protos.trimtab.optimizer.v1 import Expansion

app = typer.Typer()

FileOption = Annotated[
    str,
    typer.Option(
        "-f", "--file", "--filename", metavar="FILE", help="YAML or JSON; - for standard input."
    ),
]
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
    job: completion.JobOption = "",
    build: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The build that a benchmark is to measure."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start the experiments and benchmarks in a file of Morphling's or CPE's manifests."""
    from trimtab_cli.show.progress import follow_to_the_end, print_results
    from trimtab_core.terms import parse_assignments
    from trimtab_manifests.bundle import Bundle

    content = _read(file)
    images = parse_assignments(image or (), "--image", "'team/model=python serve.py'")
    # A mistake in the file is no reason to start the services.
    operators = Bundle.read(content).operators
    with connect() as client:
        started = client.apply(
            content, images=images, oversubscribe=oversubscribe, job=job, builds=build or ()
        )
        for name in operators:
            (note if wait or as_json else say)(f"BenchmarkOperator {name}: stored")
        if not started:
            if as_json:
                print_json([client.benchmark_operator(name) for name in operators])
            return
        for each in started if wait or not as_json else ():
            (note if wait else say)(f"{each.kind} {each.name}: {each.state}")
        names = [each.name for each in started]
        if wait:
            follow_to_the_end(client, names, as_json=as_json, stop_on_interrupt=False)
        elif as_json:
            print_results([client.experiment(name) for name in names], as_json=True)
        else:
            kind = "benchmark" if started[0].benchmark else "experiment"
            note(f"`trimtab get {kind} {names[0]}` shows how it goes")


@app.command(rich_help_panel="Experiments", epilog="Example: trimtab plan -f experiment.yaml")
def plan(file: FileOption, as_json: JsonOption = False) -> None:
    """Check a file of manifests, and show what it would run. Needs no service."""
    from trimtab_manifests.bundle import Bundle

    expansions = Bundle.read(_read(file)).expand()
    for text in (text for each in expansions for text in each.notes):
        note(text)
    if as_json:
        print_json([_plain(each) for each in expansions])
        return
    for index, each in enumerate(expansions):
        say(("\n" if index else "") + _headline(each), "bold")
        if each.algorithm != "grid":
            for p in each.parameters:
                category = f" ({p.category})" if p.category else ""
                say(f"  {p.name}{category}: {', '.join(p.choices) or f'{p.low}..{p.high}'}")
            continue
        names, are_jobs = list(each.runs[0].values), each.kind == "Benchmark"
        print_table(
            ("JOB" if are_jobs else ">TRIAL", *(f">{name}" for name in names)),
            (
                (run.name if are_jobs else str(number), *(run.values[name] for name in names))
                for number, run in enumerate(each.runs[:_MOST_SHOWN_RUNS], 1)
            ),
        )
        if each.count > _MOST_SHOWN_RUNS:
            say(f"and {each.count - _MOST_SHOWN_RUNS:,} more; --json lists them all")


def _headline(each: "Expansion") -> str:
    title = f"{each.kind} {each.namespace}{'/' if each.namespace else ''}{each.name}"
    size = counted(each.space_size, "configuration") if each.space_size else "a vast space"
    if each.kind == "Benchmark":
        combinations = counted(each.space_size or 0, "combination")
        return f"{title}: {counted(each.count, 'job')} for {combinations}"
    if each.count:
        return f"{title}: {counted(each.count, 'trial')} out of {size}, by {each.algorithm}"
    return f"{title}: {size} for node tuning" if each.parameters else f"{title}: no jobs of its own"


def _plain(expansion: "Expansion") -> dict[str, Any]:
    from trimtab_core.messages import to_plain

    plain: dict[str, Any] = to_plain(expansion)
    for run in plain["runs"]:
        run["spec"] = json.loads(run["spec"] or "null")
    return plain


def _read(file: str) -> bytes:
    content = read_bytes(file, "-f", MAX_MANIFEST_BYTES, "split it")
    if Path(file).suffix.lower() not in (".int", ".float", ".set"):
        return content
    # One file of a search space for node tuning.
    name = Path(file).name.lower()
    data = {name: exact_text(content, name)}
    return json.dumps({"kind": "ConfigMap", "metadata": {"name": name}, "data": data}).encode()
