import math
import os
import shutil
import time
from collections.abc import Collection
from typing import Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import ensure_services
from trimtab_cli.output import JsonOption, complain, note, print_json, say
from trimtab_core import proc
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest, full_name
from trimtab_core.units import parse_bytes, parse_seconds

app = typer.Typer()
_LAST_LINES = 20


@app.command(
    rich_help_panel="Jobs",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: trimtab speedup -- python train.py\n\n"
    "Example: trimtab speedup --timeout 15m --try compile -- python train.py",
)
def speedup(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="What runs the job.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            envvar="TRIMTAB_JOB",
            help="NAMESPACE/NAME, as `trimtab run` has it. Default: the script's.",
            autocompletion=completion.job_names,
        ),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="For all of it, such as 10m. Default: 5m, or 12 trials if one takes over 35s.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="What the job must fit in. Default: what is free here."),
    ] = None,
    asked: Annotated[
        list[str] | None,
        typer.Option(
            "--try",
            metavar="SETTING",
            help="Also try one that has a risk: compile, precision, fused_optimizer, batch_size, "
            "persistent_workers or find_unused_parameters.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING", help="Try this one, and none that is not named."),
    ] = None,
    unguarded: Annotated[
        bool,
        typer.Option("--unguarded", help="Let trials write files, and so overwrite checkpoints."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Find the settings that make an unedited job faster, and prove the gain."""
    import asyncio

    from trimtab_cli.commands.run import default_name
    from trimtab_cli.show.speedups import print_speedup, speedup_json
    from trimtab_cli.speedup.session import Request, Session
    from trimtab_experiments.states import State

    ourselves = proc.read_process(os.getpid())
    began = time.monotonic() - (ourselves.age_seconds if ourselves else 0)
    request = Request(
        job=full_name(default_name(command) if name is None else name, "--name"),
        command=command,
        allowed=_allowed(asked or [], only or []),
        deadline=math.inf if timeout is None else began + parse_seconds(timeout, "--timeout"),
        memory_bytes=0 if memory is None else parse_bytes(memory, "--memory"),
        guard_files=not unguarded,
    )
    if shutil.which(command[0]) is None:
        raise InvalidInputError(f"COMMAND: {command[0][:200]!r} is not a program that can be run")
    _announce(request.allowed, is_guarded=request.guard_files)
    ensure_services()
    session = Session(request)
    experiment = asyncio.run(session.run())
    if experiment.state != State.SUCCEEDED:
        words = "\n  ".join(session.last_words.rstrip().splitlines()[-_LAST_LINES:])
        complain(f"{experiment.message}." + f" Its last words:\n  {words}" * bool(words))
        raise typer.Exit(1)
    if as_json:
        print_json(speedup_json(experiment))
    else:
        say()
        print_speedup(experiment)


def _allowed(asked: list[str], only: list[str]) -> list[str]:
    from trimtab.settings import SETTINGS

    usual = [name for name, setting in SETTINGS.items() if setting.is_default]
    names = {*_settings_in(asked, "--try"), *(_settings_in(only, "--only") or usual)}
    return [name for name in SETTINGS if name in names]


def _settings_in(texts: list[str], option: str) -> list[str]:
    from trimtab.settings import SETTINGS

    names = [name.strip() for text in texts for name in text.split(",")]
    for name in names:
        if name not in SETTINGS:
            meant = closest(name, SETTINGS)
            cure = f"did you mean {meant}?" if meant else f"give one of {', '.join(SETTINGS)}"
            raise InvalidInputError(f"{option}: {name[:60]!r} is not a setting; {cure}")
    return names


def _announce(allowed: Collection[str], *, is_guarded: bool) -> None:
    from trimtab.settings import SETTINGS
    from trimtab_cli.trial.guard import NOT_HELD_BACK, check_guard

    files = check_guard() if is_guarded else "Each start writes its files for real."
    note(f"this will start the command several times, and stop it after some steps. {files}")
    note(f"it cannot hold back {'; '.join(NOT_HELD_BACK)}.")
    for setting in (SETTINGS[name] for name in allowed if not SETTINGS[name].is_default):
        note(f"{setting.name} is tried as you asked. Risk: {setting.risk}")
