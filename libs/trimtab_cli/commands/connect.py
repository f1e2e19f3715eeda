import os
import shlex
import signal
import subprocess
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Annotated

import typer

from trimtab_cli.output import note
from trimtab_cli.remote.compose import variables_of
from trimtab_cli.remote.installation import OVERRIDING_VARIABLES
from trimtab_core.errors import InvalidInputError

app = typer.Typer()
connect = typer.Typer(no_args_is_help=True)
app.add_typer(
    connect,
    name="connect",
    help="Point the CLI and the SDK at services that compose or Kubernetes runs.",
    rich_help_panel="The local services",
)

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND...]", help="What to run. Without one, your shell."),
]
_OPTIONS_FIRST = {"allow_interspersed_args": False}
_POLL_SECONDS = 0.1


@connect.command(
    context_settings=_OPTIONS_FIRST, epilog='Example: eval "$(trimtab connect compose --export)"'
)
def compose(
    command: CommandArgument = None,
    project: Annotated[
        str, typer.Option(envvar="COMPOSE_PROJECT_NAME", help="The compose project.")
    ] = "trimtab",
    export: Annotated[
        bool, typer.Option("--export", help="Print the variables for `eval`, and run nothing.")
    ] = False,
) -> None:
    """Run a shell or a command that uses the services of `docker compose up`."""
    if export and command:
        raise InvalidInputError("--export: runs no command; leave out one or the other")
    variables = variables_of(project)
    if not export:
        raise typer.Exit(_run(variables, command))
    print("unset", *OVERRIDING_VARIABLES)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


@connect.command(
    context_settings=_OPTIONS_FIRST, epilog="Example: trimtab connect kubernetes -- trimtab jobs"
)
def kubernetes(
    command: CommandArgument = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="Where Trimtab is installed.")
    ] = "trimtab-system",
    context: Annotated[
        str | None, typer.Option(help="kubectl's context, if not the current one.")
    ] = None,
) -> None:
    """Run a shell or a command that uses a cluster's services, forwarding ports until it ends."""
    from trimtab_cli.remote.kubernetes import Tunnels

    with closing(Tunnels(namespace, context)) as tunnels:
        raise typer.Exit(_run(tunnels.open(), command, meanwhile=tunnels.keep_open))


def _run(
    variables: dict[str, str],
    command: list[str] | None,
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """Returns the exit status, as a shell would give it."""
    inherited = {name: v for name, v in os.environ.items() if name not in OVERRIDING_VARIABLES}
    if not command:
        note("in this shell, the CLI and the SDK use those services; `exit` leaves it")
    command = command or [os.environ.get("SHELL") or "sh"]
    # The terminal sends Ctrl-C to the command too, which decides what comes of it.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=inherited | variables)
    except OSError as error:
        raise InvalidInputError(f"command: cannot run {command[0]!r}: {error.strerror}") from None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    while True:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(_POLL_SECONDS)
            return status if status >= 0 else 128 - status
        meanwhile()
