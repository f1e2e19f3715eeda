"""`trimtab run`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from trimtab._shared.names import check_identifier, full_name
from trimtab._shared.units import parse_bytes, parse_cores
from trimtab.errors import TrimtabError
from trimtab_cli.connect import ensure_services
from trimtab_cli.output import note

app = typer.Typer()


@app.command(
    rich_help_panel="Jobs",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: trimtab run --name team/train --memory 8Gi -- python train.py",
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    name: Annotated[
        str,
        typer.Option(
            envvar="TRIMTAB_JOB", help="NAMESPACE/NAME. Runs of one name share a history."
        ),
    ],
    cpu: Annotated[
        str | None, typer.Option(metavar="N", help="The cores requested. Recorded, not enforced.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="Q", help="The memory requested, such as 4Gi. Past it, it is killed."),
    ] = None,
    role: Annotated[
        str, typer.Option(help="This launcher's part in the run, such as worker or ps.")
    ] = "",
    torch: Annotated[
        bool, typer.Option("--torch", help="Trace PyTorch with no edit to the script.")
    ] = False,
) -> None:
    """Run any program as a tracked job. Output, signals and exit status pass through."""
    from trimtab_cli.launch.launcher import Launch, launch

    spec = Launch(
        job=full_name(name, "--name"),
        command=command,
        role=check_identifier(role, "--role") if role else "",
        cpu_cores=parse_cores(cpu, "--cpu") if cpu else 0,
        memory_bytes=parse_bytes(memory, "--memory") if memory else 0,
        environment=_torch_environment() if torch else {},
    )
    try:
        ensure_services()
    except (TrimtabError, OSError) as error:
        note(str(error))
    ending = launch(spec)
    if ending.interrupted:
        # A shell stops a loop only if its command really died of the interrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        os.kill(os.getpid(), signal.SIGINT)
    raise typer.Exit(ending.exit_code)


def _torch_environment() -> dict[str, str]:
    """Has every Python that the command starts load our `sitecustomize`."""
    import trimtab

    folder = Path(trimtab.__file__).with_name("_autoload")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    }
