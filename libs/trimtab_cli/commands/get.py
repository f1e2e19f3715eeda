"""`trimtab get`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

import trimtab
from trimtab_cli import completion
from trimtab_cli.commands.benchmarks import find_benchmark
from trimtab_cli.commands.jobs import jobs
from trimtab_cli.connect import connect
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_cli.output import JsonOption, print_json, say
from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_core.names import full_name

if TYPE_CHECKING:
    from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial

app = typer.Typer()


@app.command(rich_help_panel="Experiments", epilog="Example: trimtab get experiment team/resnet")
def get(
    kind: Annotated[
        str,
        typer.Argument(
            help="job, experiment (or pe), trial, llmserviceversion, benchmark or "
            "benchmarkoperator.",
            autocompletion=completion.one_of(*Kind),
        ),
    ],
    name: Annotated[
        str | None,
        typer.Argument(
            help="One of them. For trials, also their experiment.",
            autocompletion=completion.names_of_kind,
        ),
    ] = None,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="FORMAT",
            help="yaml or json: the Kubernetes resource, with its status.",
            autocompletion=completion.one_of("yaml", "json"),
        ),
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """List experiments, benchmarks or trials, or show one."""
    kind, output = parse_kind(kind), output.lower()
    if output not in ("", "yaml", "json"):
        raise InvalidInputError(f"--output: {output[:60]!r} must be yaml or json")
    if kind == Kind.JOB:
        jobs(name, as_json or bool(output))
        return
    with connect() as client:
        if kind == Kind.TRIAL:
            _get_trials(client, name, output, as_json)
        elif kind == Kind.BENCHMARK_OPERATOR:
            _get_operators(client, name, output, as_json)
        else:
            _get_experiments(client, kind, name, output, as_json)


def _get_experiments(
    client: "trimtab.Client", kind: str, name: str | None, output: str, as_json: bool
) -> None:
    from trimtab_cli.show import experiments as show

    if name is not None:
        if kind == Kind.BENCHMARK:
            name = find_benchmark(client, name).name
        if output:
            _print_resources([client.resource(client.experiment(name).name)], output, is_one=True)
        elif as_json:
            print_json(show.experiment_json(client.experiment(name)))
        else:
            show.print_result(client.experiment(name), every_trial=True)
        return
    found = [each for each in client.experiments() if each.kind != "Trial" and _is_of(kind, each)]
    if output:
        _print_resources([client.resource(each.name) for each in found], output, is_one=False)
    elif as_json:
        print_json([show.experiment_json(client.experiment(each.name)) for each in found])
    elif found and kind == Kind.BENCHMARK:
        from trimtab_cli.show.benchmarks import print_benchmarks

        print_benchmarks(found)
    elif found:
        show.print_experiments(found)
    else:
        say("None yet. Start one with `trimtab tune` or `trimtab apply -f FILE`.")


def _is_of(kind: str, experiment: "Experiment") -> bool:
    if experiment.benchmark:
        return kind == Kind.BENCHMARK
    return kind in (Kind.EXPERIMENT, experiment.kind.lower())


def _get_operators(client: "trimtab.Client", name: str | None, output: str, as_json: bool) -> None:
    from trimtab_cli.show.benchmarks import print_operators

    found = [client.benchmark_operator(name)] if name else client.benchmark_operators()
    if output:
        _print_resources([json.loads(each.manifest) for each in found], output, is_one=bool(name))
    elif as_json:
        print_json(found[0] if name else found)
    elif found:
        print_operators(found)
    else:
        say("None yet. Plain Jobs need none: their operator, `none`, is built in.")


def _get_trials(client: "trimtab.Client", name: str | None, output: str, as_json: bool) -> None:
    from trimtab_cli.show import experiments as show

    found = find_trials(client, name)
    is_one = name is not None and [each.name for _, each in found] == [full_name(name)]
    if output:
        _print_resources([client.resource(each.name) for _, each in found], output, is_one=is_one)
    elif as_json:
        plain = [show.trial_json(trial, experiment.kind) for experiment, trial in found]
        print_json(plain[0] if is_one else plain)
    elif found:
        show.print_trial_list(found)
        if is_one and found[0][1].state in show.UNMEASURED:
            say(f"\n{found[0][1].reason}: {found[0][1].message}")
    else:
        say("No trials yet.")


def find_trials(client: "trimtab.Client", name: str | None) -> list[tuple["Experiment", "Trial"]]:
    """Every trial, those of the experiment `name`, or the trial `name`."""
    if name is None:
        experiments = [client.experiment(each.name) for each in client.experiments()]
    else:
        try:
            experiments = [client.experiment(name)]
        except NotFoundError as error:
            try:
                trial = client.trial(name)
            except NotFoundError:
                raise NotFoundError(str(error).replace(":", " or trial:", 1)) from None
            return [(client.experiment(trial.experiment), trial)]
    return [(experiment, trial) for experiment in experiments for trial in experiment.trials]


def _print_resources(items: list[object], output: str, *, is_one: bool) -> None:
    resource = items[0] if is_one else {"apiVersion": "v1", "kind": "List", "items": items}
    if output == "json":
        print_json(resource)
        return
    import yaml

    print(yaml.safe_dump(resource, sort_keys=False, allow_unicode=True), end="")
