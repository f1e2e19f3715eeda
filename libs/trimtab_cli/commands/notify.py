import getpass
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, Row, Styled, print_json, print_table, say
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import exact_text, read_bytes
from trimtab_core.names import full_name, split_labels
from trimtab_present.wording import ago

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Destination

app = typer.Typer()
notify = typer.Typer(no_args_is_help=True)
app.add_typer(
    notify,
    name="notify",
    rich_help_panel="Jobs",
    help="Tell a team of its incidents, at a webhook or in chat.",
)

_MAX_URL_BYTES = 2**16

Name = Annotated[
    str, typer.Argument(help="NAMESPACE/NAME of the destination, or a name in `default`.")
]


@notify.command(epilog="Example: trimtab notify add team/chat --on hang,failure --url-file url.txt")
def add(
    name: Name,
    url_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Holds the URL. Default: standard input, or a prompt."),
    ] = None,
    on: Annotated[
        str,
        typer.Option(
            metavar="KINDS",
            help="Of hang, failure, preemption, slowdown, memory_growth, idle_gpu and "
            "suspect_host, with commas. Default: all.",
        ),
    ] = "",
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", help="Tell it of every team's incidents.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Change the destination of this name.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Add a destination, which hears of the jobs in its namespace from now on.

    Its URL is a webhook's, or any of Apprise's. That is a secret, and so is not an argument.
    """
    name, kinds = _checked(name), split_labels(on, "--on")
    url = _read_url(url_file)
    with connect() as client:
        added = client.add_destination(
            name, url, kinds=kinds, all_namespaces=all_namespaces, replace=replace
        )
    if as_json:
        print_json(added)
    else:
        whose = "every namespace" if all_namespaces else name.partition("/")[0]
        say(f"{name} ({added.service}) will hear of {whose}: {', '.join(added.kinds)}.")
        say("`trimtab notify test` sends it a message now.")


@notify.command("list", epilog="Example: trimtab notify list --json")
def list_destinations(as_json: JsonOption = False) -> None:
    """List the destinations, and how their deliveries go."""
    with connect() as client:
        found = client.destinations()
    if as_json:
        print_json(found)
    elif found:
        headers = ("DESTINATION", "SERVICE", "HEARS OF", ">WAITING", "DELIVERED", "LAST ERROR")
        print_table(headers, map(_cells, found))
    else:
        say("No destinations yet. Add one with `trimtab notify add team/chat`.")


@notify.command("test", epilog="Example: trimtab notify test team/chat")
def send_test(name: Name, as_json: JsonOption = False) -> None:
    """Send a destination one message now. Exits with 1 if it does not take that."""
    name = _checked(name)
    with connect() as client:
        client.test_destination(name)
    if as_json:
        print_json({"name": name, "state": "delivered"})
    else:
        say(f"{name} took the message.")


@notify.command(epilog="Example: trimtab notify remove team/chat")
def remove(name: Name, as_json: JsonOption = False) -> None:
    """Remove a destination, and the messages that wait for it."""
    name = _checked(name)
    with connect() as client:
        removed = client.remove_destination(name)
    if as_json:
        print_json(removed)
    else:
        say(f"Removed {name}.")


def _checked(name: str) -> str:
    """The usual refusal of a name would quote the secret."""
    if "://" in name:
        raise InvalidInputError(
            "NAME: give a name such as team/chat, and the URL on standard input"
        )
    return full_name(name, "NAME")


def _read_url(file: Path | None) -> str:
    if file is None and sys.stdin.isatty():
        return getpass.getpass("URL (not shown): ")
    source = "-" if file is None else str(file)
    content = read_bytes(source, "--url-file", _MAX_URL_BYTES, "it must hold only the URL")
    return exact_text(content, "--url-file").strip()


def _cells(each: "Destination") -> Row:
    has_recovered = each.delivered_at and each.failed_at and each.delivered_at > each.failed_at
    error = f"{ago(each.failed_at)}: {each.last_error}" if each.last_error else "-"
    return (
        each.name,
        each.service,
        ",".join(each.kinds) + " in all namespaces" * each.all_namespaces,
        f"{each.waiting:,}",
        ago(each.delivered_at) if each.delivered_at else "never",
        Styled(error, "red" if each.last_error and not has_recovered else ""),
    )
