from contextlib import suppress
from typing import Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note, print_json, print_table, say
from trimtab_core.units import parse_seconds
from trimtab_present.events import describe_event
from trimtab_present.wording import ago

app = typer.Typer()


@app.command(epilog="Example: trimtab events --since 1h --type job.ended --no-follow")
def events(
    name: Annotated[
        str,
        typer.Argument(
            help="Only this job's or experiment's events.", autocompletion=completion.any_names
        ),
    ] = "",
    event_type: Annotated[
        str, typer.Option("--type", help="Only this topic (job) or type (job.ended).")
    ] = "",
    since: Annotated[
        str, typer.Option(metavar="TIME", help="Begin this long ago; `now` for no past.")
    ] = "10m",
    follow: Annotated[bool, typer.Option(help="Wait for new events, until Ctrl-C.")] = True,
    dead_letters: Annotated[
        bool, typer.Option("--dead-letters", help="List the events that no service could handle.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Follow the events on the bus. With --json, each is a CloudEvents document on one line."""
    if dead_letters:
        _list_dead_letters(as_json)
        return
    seconds = 0 if since == "now" else parse_seconds(since, "--since")
    with connect() as client, suppress(KeyboardInterrupt):
        if follow:
            note("following events; Ctrl-C stops")
        seen = 0
        for event in client.events(
            since_seconds=seconds, follow=follow, event_type=event_type, subject=name
        ):
            seen += 1
            if as_json:
                print_json(event, one_line=True)
            else:
                say(describe_event(event))
        if not seen:
            which = f"{event_type} events".strip() + (name and f" of {name}")
            note(f"no {which} since {since}{'' if since == 'now' else ' ago'}")


def _list_dead_letters(as_json: bool) -> None:
    with connect() as client:
        letters = client.dead_letters()
    if as_json:
        print_json(letters)
    elif letters:
        print_table(
            ("SET ASIDE", "SERVICE", "SUBJECT", "REASON"),
            ((ago(each.set_aside_at), each.service, each.subject, each.reason) for each in letters),
        )
    else:
        say("No event has been set aside.")
