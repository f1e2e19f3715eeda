"""`trimtab delete`."""

from typing import Annotated

import typer

from trimtab._shared.names import full_name
from trimtab.errors import InvalidInputError
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, print_json, say

app = typer.Typer()


@app.command(epilog="Example: trimtab delete job team/train")
def delete(
    kind: Annotated[str, typer.Argument(help="job")],
    name: Annotated[str, typer.Argument(help="NAMESPACE/NAME, or a name in `default`.")],
    as_json: JsonOption = False,
) -> None:
    """Delete something, with all that is stored about it."""
    if kind.lower() not in ("job", "jobs"):
        raise InvalidInputError(f"KIND: {kind!r} must be job")
    name = full_name(name, "NAME")
    with connect() as client:
        job = client.job(name)
        client.delete_job(name)
    if as_json:
        print_json([{"name": job.name, "id": job.id, "state": "deleted"}])
    else:
        say(f"Deleted job {name}.")
