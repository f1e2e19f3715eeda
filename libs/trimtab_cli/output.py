"""Results go to standard output, and everything else to standard error.

Users' text is shown as text: never as markup, and never as a terminal's control codes. `rich` is
loaded on first use, so a command that prints only JSON does not wait for it.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from trimtab_cli.notices import visible
from trimtab_core.errors import InvalidInputError
from trimtab_present.states import Tone, tone

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_COLOURS = {Tone.GOOD: "green", Tone.BAD: "red", Tone.WARN: "yellow", Tone.LIVE: "cyan"}


class Styled(NamedTuple):
    text: str
    style: str


Row = Sequence[str | Styled]


@cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def say(text: str = "", style: str = "") -> None:
    console().print(visible(text), style=style, soft_wrap=True)


def note(text: str) -> None:
    console(stderr=True).print(visible(f"trimtab: {text}"), style="dim", soft_wrap=True)


def complain(text: str) -> None:
    with console(stderr=True) as buffered:
        buffered.print("trimtab: ", style="bold red", end="", soft_wrap=True)
        buffered.print(visible(text), soft_wrap=True)


def print_json(result: object, *, one_line: bool = False) -> None:
    """Print messages, or lists and dictionaries of them."""
    from trimtab_core.messages import to_plain

    print(json.dumps(to_plain(result), indent=None if one_line else 2, allow_nan=False))
    sys.stdout.flush()


def check_output_file(file: Path) -> None:
    """Refuses a bad --output before the work, which may take long."""
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidInputError(f"--output: {file} must be a file in a folder that exists")


def make_table(headers: Sequence[str], rows: Iterable[Row]) -> "Table":
    """A header that starts with `>` aligns its column to the right."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        justify_right = header.startswith(">")
        table.add_column(
            _one_line(header.removeprefix(">")),
            justify="right" if justify_right else "left",
            overflow="fold",
        )
    for row in rows:
        cells = (Styled(cell, "") if isinstance(cell, str) else cell for cell in row)
        table.add_row(*(Text(_one_line(text), style) for text, style in cells))
    return table


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def print_table(headers: Sequence[str], rows: Iterable[Row]) -> None:
    table, stdout = make_table(headers, rows), console()
    if stdout.is_terminal:
        stdout.print(table)
        return
    # A pipe has no width, and a reader such as grep wants each row on one line.
    for line in stdout.render_lines(table, stdout.options.update(width=10_000), pad=False):
        print("".join(segment.text for segment in line).rstrip(), flush=True)


def state_cell(state: str, detail: str = "") -> Styled:
    return Styled(f"{state}{detail}", _COLOURS.get(tone(state), ""))
