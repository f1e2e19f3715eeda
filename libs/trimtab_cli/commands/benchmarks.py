"""The commands that only benchmarks have: `build`, `builds`, `compare` and `reparse`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import trimtab
from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, complain, note, print_json, print_table, say
from trimtab_core.errors import NotFoundError
from trimtab_present.wording import ago, counted

if TYPE_CHECKING:
    from trimtab_protos.trimtab.optimizer.v1 import Experiment

app = typer.Typer()

Name = Annotated[
    str,
    typer.Argument(
        help="The benchmark's NAMESPACE/NAME.", autocompletion=completion.benchmark_names
    ),
]
_PANEL = "Benchmarks"
_MOST_SHOWN_PROBLEMS = 10


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab build team/sysbench v1.4.2 --wait")
def build(
    name: Annotated[
        str,
        typer.Argument(
            help="A benchmark, or a build config that some track.",
            autocompletion=completion.benchmark_names,
        ),
    ],
    builds: Annotated[
        list[str], typer.Argument(metavar="BUILD...", help="The new build's name, or several.")
    ],
    kind: Annotated[str, typer.Option(help="That config's kind.")] = "BuildConfig",
    wait: Annotated[bool, typer.Option("--wait", help="Follow its jobs to their end.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Announce a new build, and run a benchmark's matrix again for it."""
    from trimtab_cli.show.progress import follow_to_the_end, print_results
    from trimtab_experiments.states import State

    with connect() as client:
        told = client.announce_builds(name, *builds, kind=kind)
        for each in told:
            if each.state in (State.PAUSED, State.STOPPED):
                note(f"{each.name} is {each.state}; `trimtab resume {each.name}` runs the build")
            elif each.state != State.RUNNING:
                note(f"{each.name} has run this build already")
            elif not (wait or as_json):
                say(f"{each.name} is running. `trimtab compare {each.name}` judges the build.")
        names = [each.name for each in told]
        if wait:
            follow_to_the_end(client, names, as_json=as_json, stop_on_interrupt=False)
        elif as_json:
            print_results([client.experiment(each) for each in names], as_json=True)


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab builds team/sysbench")
def builds(name: Name, as_json: JsonOption = False) -> None:
    """List a benchmark's builds."""
    from trimtab_experiments.states import State
    from trimtab_manifests.cpe.jobs import benchmark_of, current_jobs, record_of

    with connect() as client:
        experiment = find_benchmark(client, name)
    if as_json:
        print_json(benchmark_of(experiment).builds)
        return
    current = current_jobs(experiment, experiment.trials)
    jobs = Counter((record_of(trial).build, trial.state) for trial in current)
    print_table(
        ("BUILD", "ANNOUNCED", ">SUCCEEDED", ">FAILED", ""),
        (
            (
                each.name,
                ago(each.announced_at),
                *(str(jobs[each.name, state]) for state in (State.SUCCEEDED, State.FAILED)),
                "slower than the build before" * each.regressed,
            )
            for each in benchmark_of(experiment).builds
        ),
    )


@app.command(
    rich_help_panel=_PANEL, epilog="Example: trimtab compare team/sysbench --fail-on-regression 5%"
)
def compare(
    name: Name,
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT",
            autocompletion=completion.one_of("build", "configuration"),
            help="build or configuration. Default: builds, if there are several.",
        ),
    ] = "",
    baseline: Annotated[
        str,
        typer.Option(
            help="A build, or a configuration such as threads=1. Default: the build before, "
            "or the first configuration."
        ),
    ] = "",
    build: Annotated[str, typer.Option(help="The build to judge. Default: the latest.")] = "",
    fail_on_regression: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 unless the runs rule out that anything is slower by this much.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a build or a configuration is faster, slower, or not clearly different."""
    from trimtab_cli.show.benchmarks import print_comparison
    from trimtab_search.statistics import parse_threshold

    threshold = None if fail_on_regression is None else parse_threshold(fail_on_regression)
    with connect() as client:
        found = client.compare(name, by=by, baseline=baseline, build=build, threshold=threshold)
    (print_json if as_json else print_comparison)(found)
    slower = sum(difference.regression for difference in found.differences)
    if fail_on_regression is not None and (slower or found.gaps):
        complain(
            f"{counted(slower, 'regression')} of {fail_on_regression} or more"
            if slower
            else f"a regression cannot be ruled out: {found.gaps[0]}"
        )
        raise typer.Exit(1)


@app.command(
    rich_help_panel=_PANEL, epilog="Example: trimtab reparse team/server --parser pairs:p99_ms"
)
def reparse(
    name: Name,
    parser: Annotated[str, typer.Option(help="Becomes the benchmark's parserKey.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Parse a benchmark's raw logs again, without running anything."""
    from trimtab_cli.show.benchmarks import print_benchmark

    with connect() as client:
        reply = client.reparse(name, parser)
        if as_json:
            print_json(reply)
        else:
            print_benchmark(client.experiment(name), every_build=True)
    note(f"parsed {counted(reply.parsed, 'log')}")
    for job, problem in list(reply.problems.items())[:_MOST_SHOWN_PROBLEMS]:
        complain(f"{job}: {problem}")
    if reply.problems:
        raise typer.Exit(1)


def find_benchmark(client: "trimtab.Client", name: str) -> "Experiment":
    try:
        experiment = client.experiment(name)
    except NotFoundError as error:
        message = str(error).replace("such experiment", "such benchmark", 1)
        raise NotFoundError(message.replace("get experiments", "get benchmarks")) from None
    if experiment.benchmark is None:
        raise NotFoundError(f"no such benchmark: {name}; there is an experiment of that name")
    return experiment
