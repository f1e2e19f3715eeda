from typing import Annotated

import typer

import trimtab
from trimtab_cli import completion
from trimtab_cli.commands.benchmarks import find_benchmark
from trimtab_cli.connect import connect
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_cli.output import JsonOption, print_json, say
from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_core.names import full_name

app = typer.Typer()


@app.command(epilog="Example: trimtab delete job team/train")
def delete(
    kind: Annotated[
        str,
        typer.Argument(
            help="job, or any kind that `get` takes.",
            autocompletion=completion.one_of(*Kind),
        ),
    ],
    name: Annotated[
        str,
        typer.Argument(
            help="NAMESPACE/NAME, or a name in `default`.", autocompletion=completion.names_of_kind
        ),
    ],
    as_json: JsonOption = False,
) -> None:
    """Delete something, with all that is stored about it."""
    kind, name = parse_kind(kind), full_name(name, "NAME")
    with connect() as client:
        if kind == Kind.JOB:
            identifier = client.job(name).id
            client.delete_job(name)
        elif kind == Kind.BENCHMARK_OPERATOR:
            identifier = client.delete_benchmark_operator(name).name
        elif kind == Kind.BENCHMARK:
            identifier = client.delete_experiment(find_benchmark(client, name).name).uid
        else:
            _check_kind(client, kind, name)
            identifier = client.delete_experiment(name).uid
    if as_json:
        print_json([{"name": name, "id": identifier, "state": "deleted"}])
    else:
        say(f"Deleted {kind} {name}.")


def _check_kind(client: "trimtab.Client", kind: str, name: str) -> None:
    try:
        actual = client.experiment(name).kind
    except NotFoundError:
        if kind != Kind.TRIAL:
            raise
        raise InvalidInputError(
            f"NAME: this trial is part of the record of {client.trial(name).experiment}; "
            "delete that experiment instead"
        ) from None
    if kind not in (Kind.EXPERIMENT, actual.lower()):
        raise NotFoundError(f"no such {kind}: {name}; there is an experiment of that name")
