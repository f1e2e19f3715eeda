"""`trimtab up`, `down`, `status` and `console`."""

import os
from contextlib import closing
from typing import Annotated, Any

import typer

from trimtab_cli.connect import ensure_services
from trimtab_cli.local.ports import PortChoice
from trimtab_cli.output import JsonOption, note, print_json, print_table, say, state_cell
from trimtab_core.access import token_text
from trimtab_core.access.sign_in import CONSOLE, console_url, sign_in_link, web_url
from trimtab_core.errors import AccessDeniedError, UnauthenticatedError, UnavailableError
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import SWITCH, find_token, is_configured

app = typer.Typer()
_PANEL = "The local services"


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab up --detach")
def up(
    detach: Annotated[
        bool,
        typer.Option("--detach", "-d", help="Return once they are up, and leave them running."),
    ] = False,
    free_ports: Annotated[
        bool, typer.Option("--free-ports", help="Listen on any free ports, not the default ones.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Start MongoDB, NATS, the four services and the console on this machine."""
    from trimtab_cli.local import control, health

    home = Home.find()
    ports = PortChoice.FREE if free_ports else PortChoice.DEFAULT

    def show() -> None:
        found = health.local_status(home)
        url = os.environ.get("TRIMTAB_CONSOLE_URL") or web_url(
            found["processes"][CONSOLE]["http"], (home.state() or {}).get("tls", {})
        )
        link = sign_in_link(url.rstrip("/"), home.token_file("admin").read_text().strip())
        _show({**found, "console_link": link}, as_json)
        if not as_json:
            say(f"The console: {link}")

    def show_and_stay() -> None:
        show()
        note("the services are up; Ctrl-C stops them")

    if home.is_up():
        note(f"the services of {home.root} are already running; `trimtab down` stops them")
    elif not detach:
        control.run_in_foreground(home, ports, show_and_stay)
        return
    control.start_detached(home, ports)
    show()


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab down")
def down(as_json: JsonOption = False) -> None:
    """Stop the local services. Their data stays."""
    from trimtab_cli.local import control, health

    home = Home.find()
    was_running = control.stop(home)
    if as_json:
        print_json(health.local_status(home))
    else:
        say(f"Stopped. The data stays in {home.root}." if was_running else "Nothing was running.")


@app.command(rich_help_panel=_PANEL, epilog="Example: trimtab status --json")
def status(as_json: JsonOption = False) -> None:
    """Show each process, its health and its version. Exits with 1 unless all are healthy."""
    from trimtab_cli.local import health, versions

    found = health.remote_status() if is_configured() else health.local_status(Home.find())
    _show(versions.with_versions(found), as_json)
    if not (found["processes"] and all(p["healthy"] for p in found["processes"].values())):
        raise typer.Exit(1)


@app.command(rich_help_panel=_PANEL, epilog='Example: xdg-open "$(trimtab console)"')
def console(as_json: JsonOption = False) -> None:
    """Print a link that signs a browser in with your token. It works once, within an hour."""
    if console_url() is None:
        ensure_services()
    url, token = console_url(), find_token("admin")
    if url is None:
        raise UnavailableError("set TRIMTAB_CONSOLE_URL to the address of the services' console")
    if token is None:
        raise UnauthenticatedError("set TRIMTAB_TOKEN or TRIMTAB_TOKEN_FILE to your token")
    link = _link_for(token, url)
    if as_json:
        print_json({"url": url, "console_link": link})
    else:
        say(link)


def _link_for(token: str, url: str) -> str:
    import asyncio

    from trimtab_core.rpc.link import Link
    from trimtab_protos.trimtab.switch.v1 import PassesStub

    async def ask() -> str:
        with closing(Link(SWITCH, lambda: token)) as link, link.call(PassesStub) as stub:
            return (await stub.issue_sign_in()).code

    try:
        return f"{url}/sign-in?code={asyncio.run(ask())}"
    except AccessDeniedError as error:
        raise AccessDeniedError(f"this token cannot sign in to the console: {error}") from None
    except UnavailableError as error:
        if token_text.is_named(token):
            raise
        # Someone who can reach only the console can still sign with the admin token.
        note(f"this link works only if your token is the admin token, which is unchecked: {error}")
        return sign_in_link(url, token)


def _show(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif not found["processes"]:
        say("The services are not running. Start them with `trimtab up`.")
    else:
        versions = found.get("versions", {})
        print_table(
            (
                "PROCESS",
                "HEALTH",
                ">PID",
                ">RESTARTS",
                "GRPC",
                "HTTP",
                *["VERSION"] * bool(versions),
            ),
            (
                (
                    name,
                    state_cell("healthy" if process["healthy"] else "unhealthy"),
                    str(process["pid"] or "-"),
                    str(process["restarts"]) if process["pid"] else "-",
                    process["grpc"] or "-",
                    process["http"] or "-",
                    *[versions.get(name) or "-"] * bool(versions),
                )
                for name, process in found["processes"].items()
            ),
        )
        if behind := [f"{n} {v}" for n, v in versions.items() if v and n not in found["processes"]]:
            say(f"\nThe services use {' and '.join(behind)}")
        for process in found["processes"].values():
            if problem := process.get("problem"):
                note(problem)
        if found["home"]:
            say(f"\nData, logs and tokens are in {found['home']}")
