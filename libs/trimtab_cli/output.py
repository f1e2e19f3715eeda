"""Results go to standard output, and everything else to standard error.

Users' text is shown as text: never as markup, and never as a terminal's control codes.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimtab_cli.notices import visible
from trimtab_core.errors import InvalidInputError

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_STATE_STYLES = {
    **dict.fromkeys(("healthy", "succeeded", "on"), "green"),
    **dict.fromkeys(("unhealthy", "failed", "oom_killed", "lost"), "red"),
    "running": "cyan",
    "off": "dim",
}


def say(text: str = "", style: str = "") -> None:
    stdout.print(Text(visible(text), style), soft_wrap=True)


def note(text: str) -> None:
    stderr.print(Text(visible(f"trimtab: {text}"), "dim"), soft_wrap=True)


def complain(text: str) -> None:
    stderr.print(Text.assemble(("trimtab: ", "bold red"), visible(text)), soft_wrap=True)


def print_json(result: object, *, one_line: bool = False) -> None:
    """Print messages, or lists and dictionaries of them."""
    from trimtab_core.messages import to_plain

    print(json.dumps(to_plain(result), indent=None if one_line else 2, allow_nan=False))
    sys.stdout.flush()


def check_output_file(file: Path) -> None:
    """Before the work is done, which may take long."""
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidInputError(f"--output: {file} must be a file in a folder that exists")


def make_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A header that starts with `>` aligns its column to the right."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        justify_right = header.startswith(">")
        table.add_column(
            _one_line(header.removeprefix(">")),
            justify="right" if justify_right else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(_one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    return table


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = make_table(headers, rows)
    if stdout.is_terminal:
        stdout.print(table)
        return
    # A pipe has no width, and a reader such as grep wants each row on one line.
    for line in stdout.render_lines(table, stdout.options.update(width=10_000), pad=False):
        print("".join(segment.text for segment in line).rstrip(), flush=True)


def state_cell(state: str) -> Text:
    return Text(visible(state), _STATE_STYLES.get(state.lower(), ""))


def ago(time: datetime | None) -> str:
    if time is None:
        return "-"
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length} {unit} ago"
    return f"{seconds} s ago"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
