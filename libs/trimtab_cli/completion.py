"""What the shell offers at a Tab. It starts no service, and says nothing when it cannot ask one."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trimtab_cli.connect import ask_within
from trimtab_cli.kinds import Kind, parse_kind
from trimtab_core.errors import InvalidInputError, TrimtabError
from trimtab_core.home import Home
from trimtab_core.names import default_namespace
from trimtab_core.rpc.discovery import is_configured

if TYPE_CHECKING:
    from trimtab import AsyncClient

_SECONDS = 3.0
# A name is anyone's text, and a shell puts what is offered on its command line unquoted.
_NEEDS_NO_QUOTES = re.compile(r"\w[\w./-]*")


def job_names(incomplete: str) -> list[str]:
    return _names(lambda client: client.jobs(), incomplete)


def experiment_names(incomplete: str) -> list[str]:
    """The names of experiments, benchmarks included."""
    return _names(lambda client: client.experiments(), incomplete)


def benchmark_names(incomplete: str) -> list[str]:
    return _names(lambda client: client.benchmarks(), incomplete)


def any_names(incomplete: str) -> list[str]:
    return sorted({*job_names(incomplete), *experiment_names(incomplete)})


def names_of_kind(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        kind = parse_kind(ctx.params.get("kind") or next(iter(ctx.args), ""))
    except InvalidInputError:
        return []
    if kind == Kind.BENCHMARK_OPERATOR:
        return _names(lambda client: client.benchmark_operators(), incomplete)
    lookups = {Kind.JOB: job_names, Kind.BENCHMARK: benchmark_names}
    return lookups.get(kind, experiment_names)(incomplete)


def one_of(*words: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def _names(ask: Callable[["AsyncClient"], Awaitable[Sequence[Any]]], incomplete: str) -> list[str]:
    if not (is_configured() or Home.find().is_up()):
        return []
    names: list[str] = []
    with suppress(TrimtabError, OSError):
        names = [each.name for each in ask_within(_SECONDS, ask)]
    if not incomplete.startswith(f"{default_namespace.get()}/"):
        names = [name.removeprefix(f"{default_namespace.get()}/") for name in names]
    return [n for n in names if n.startswith(incomplete) and _NEEDS_NO_QUOTES.fullmatch(n)]


# The --job of `tune` and `apply`.
JobOption = Annotated[
    str,
    typer.Option(help="The job that this is for; `advise` then knows.", autocompletion=job_names),
]
