"""The entry point. Commands import what they need when they run, which keeps `--help` quick."""

import importlib
import io
import sys
from typing import Annotated

import typer

from trimtab_cli.help import Group, use_plain_help
from trimtab_core.errors import InvalidInputError, NotFoundError, TrimtabError

app = typer.Typer(
    name="trimtab",
    cls=Group,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Example: trimtab run --name team/train -- python train.py "
    "Example: trimtab diagnose team/train Example: trimtab help tune",
)
_MODULES = (
    *("demo", "services", "connect", "backup", "run", "jobs", "top", "diagnose", "trace", "advise"),
    *("tune", "manifests", "get", "experiments", "benchmarks", "load", "parse", "report"),
    *("events", "delete"),
)
# A job waits for `run`, which need not wait for the other commands to be set up.
for module in ("run",) if sys.argv[1:2] == ["run"] else _MODULES:
    app.add_typer(importlib.import_module(f"trimtab_cli.commands.{module}").app)
use_plain_help(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trimtab {version('trimtab')}")
        raise typer.Exit


@app.callback()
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may be in a script that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trimtab")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except (TrimtabError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, InvalidInputError | NotFoundError) else 1)


def _fail(message: str, status: int) -> None:
    from trimtab_cli.output import complain

    complain(message)
    sys.exit(status)


if __name__ == "__main__":
    main()
