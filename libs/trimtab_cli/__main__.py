"""The entry point. Commands import what they need when they run, which keeps `--help` quick."""

import atexit
import gc
import importlib
import io
import sys
from typing import Annotated

import typer

from trimtab_cli.help import Group, use_plain_help
from trimtab_cli.output import complain
from trimtab_core.access.token_text import own_namespace
from trimtab_core.errors import InvalidInputError, NotFoundError, TrimtabError
from trimtab_core.names import default_namespace

# The modules of `trimtab_cli.commands`, each with its commands, in the order that help lists them.
COMMANDS = {
    "demo": ("demo",),
    "services": ("up", "down", "status", "console"),
    "connect": ("connect",),
    "backup": ("backup", "restore"),
    "disk": ("disk",),
    "tokens": ("tokens",),
    "run": ("run",),
    "jobs": ("jobs",),
    "top": ("top",),
    "diagnose": ("diagnose",),
    "logs": ("logs",),
    "speedup": ("speedup",),
    "diff": ("diff",),
    "trace": ("trace",),
    "advise": ("advise",),
    "fleet": ("fleet",),
    "tune": ("tune",),
    "manifests": ("apply", "plan"),
    "get": ("get",),
    "experiments": ("pause", "resume", "stop", "export"),
    "benchmarks": ("build", "builds", "compare", "reparse"),
    "load": ("load",),
    "parse": ("parse",),
    "report": ("report",),
    "share": ("share",),
    "notify": ("notify",),
    "events": ("events",),
    "delete": ("delete",),
}


def make_app(command: str = "") -> typer.Typer:
    """Sets up only the module of `command`. Help, completion and a mistyped name need them all."""
    app = typer.Typer(
        name="trimtab",
        cls=Group,
        callback=_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog="Example: trimtab run --name team/train -- python train.py "
        "Example: trimtab diagnose team/train Example: trimtab help tune",
    )
    for module in [each for each, names in COMMANDS.items() if command in names] or COMMANDS:
        app.add_typer(importlib.import_module(f"trimtab_cli.commands.{module}").app)
    use_plain_help(app)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trimtab {version('trimtab')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_show_version),
    ] = False,
) -> None:
    """Why an ML job is slow, what resources it needs, and which configuration runs it best.

    New here? Try `trimtab demo`.
    """


def main() -> None:
    # Python's last garbage collections, of all that was imported, take a third of a short command.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may be in a script that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    default_namespace.set(own_namespace())
    try:
        make_app("".join(sys.argv[1:2]))(prog_name="trimtab")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except (TrimtabError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, InvalidInputError | NotFoundError) else 1)


def _fail(message: str, status: int) -> None:
    complain(message)
    sys.exit(status)


if __name__ == "__main__":
    main()
