"""`trimtab backup` and `restore`."""

import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from trimtab_cli.notices import tell
from trimtab_cli.output import JsonOption, print_json, say
from trimtab_core.home import Home
from trimtab_present.wording import counted

app = typer.Typer()
_PANEL = "The local services"


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab backup trimtab.zip")
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The archive to write.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Write over the file if it exists.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Save the local data, files and tokens in one archive. The services may be running."""
    from trimtab_cli.backup import homes

    _clean_up_when_terminated()
    home, file = Home.find(), file.absolute()
    contents = homes.back_up(home, file, replace=replace)
    if as_json:
        print_json({"file": str(file), "home": str(home.root), **asdict(contents)})
    else:
        records, files = counted(contents.documents, "record"), counted(contents.files, "file")
        say(f"Saved {records} and {files} in {file}.")
        say("It holds the tokens, so keep it private.")


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab restore trimtab.zip")
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `trimtab backup` wrote.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="If the home has data, move that to a folder aside.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Fill the local home from a backup. The services must be stopped."""
    from trimtab_cli.backup import homes

    _clean_up_when_terminated()
    home, file = Home.find(), file.absolute()
    contents, aside, doubtful = homes.restore(home, file, replace=replace)
    if doubtful:
        tell(
            f"these tokens work as they did at {contents.created_at}, so revoke or replace again "
            f"any that you have since: {', '.join(doubtful)}"
        )
    if as_json:
        places = {"file": str(file), "home": str(home.root), "set_aside": aside and str(aside)}
        print_json({**places, **asdict(contents)})
        return
    say(f"Restored {home.root} as it was at {contents.created_at}. `trimtab up` starts it.")
    if aside:
        say(f"What it held before is in {aside}.")


def _clean_up_when_terminated() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
