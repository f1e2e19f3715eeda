from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from trimtab_cli import completion
from trimtab_cli.connect import ensure_services
from trimtab_cli.output import JsonOption, note, print_json, print_table, say
from trimtab_core.access.sign_in import console_url
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.units import parse_seconds
from trimtab_present.addresses import url
from trimtab_present.wording import ago

if TYPE_CHECKING:
    from trimtab_protos.trimtab.switch.v1 import JobLinksStub

_T = TypeVar("_T")
_UTC = "%Y-%m-%d %H:%M UTC"

app = typer.Typer()


@app.command(epilog="Example: trimtab share team/train --expires 2d")
def share(
    job: Annotated[str, typer.Argument(help="The job.", autocompletion=completion.any_names)],
    expires: Annotated[
        str, typer.Option(metavar="TIME", help="How long the link works; at most 90d.")
    ] = "7d",
    listing: Annotated[bool, typer.Option("--list", help="List the job's links instead.")] = False,
    withdraw: Annotated[str, typer.Option(metavar="ID", help="End this link instead.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Print a read-only link to one job's page in the console. It needs no token."""
    from trimtab_protos.trimtab.switch import v1 as api

    if listing and withdraw:
        raise InvalidInputError("--list: give either this or --withdraw")
    seconds = parse_seconds(expires, "--expires")
    ensure_services()
    if listing:
        _list(job, as_json)
    elif withdraw:
        _call(lambda stub: stub.withdraw_job_link(api.WithdrawJobLinkRequest(job, withdraw)))
        print_json({"withdrawn": withdraw}) if as_json else say(f"Withdrew the link {withdraw}.")
    elif (console := console_url()) is None:
        raise UnavailableError("set TRIMTAB_CONSOLE_URL to the address of the services' console")
    else:
        made = _call(lambda stub: stub.create_job_link(api.CreateJobLinkRequest(job, seconds)))
        link = console + url("/shared", link=made.code)
        if as_json:
            print_json(
                {"id": made.id, "job": made.job, "link": link, "expires_at": made.expires_at}
            )
        else:
            say(link)
            note(f"it works until {made.expires_at:{_UTC}}; --withdraw {made.id} ends it sooner")


def _list(job: str, as_json: bool) -> None:
    from trimtab_protos.trimtab.switch.v1 import ListJobLinksRequest

    links = _call(lambda stub: stub.list_job_links(ListJobLinksRequest(job))).links
    if as_json:
        print_json(links)
    elif links:
        rows = ((k.id, k.created_by, ago(k.created_at), f"{k.expires_at:{_UTC}}") for k in links)
        print_table(("ID", "MADE BY", "MADE", "EXPIRES"), rows)
    else:
        say(f"{job} has no link.")


def _call(method: "Callable[[JobLinksStub], Awaitable[_T]]") -> _T:
    import asyncio

    from trimtab_core.rpc.discovery import SWITCH, find_token
    from trimtab_core.rpc.link import Link
    from trimtab_protos.trimtab.switch.v1 import JobLinksStub

    async def call() -> _T:
        with (
            closing(Link(SWITCH, lambda: find_token("admin"))) as link,
            link.call(JobLinksStub) as stub,
        ):
            return await method(stub)

    return asyncio.run(call())
