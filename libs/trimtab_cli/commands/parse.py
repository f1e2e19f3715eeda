from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli.output import JsonOption, note, print_json, print_table, say
from trimtab_core.errors import TrimtabError
from trimtab_core.files import read_bytes
from trimtab_present.wording import pairs

if TYPE_CHECKING:
    from trimtab_parsers import Value

app = typer.Typer()
_MOST_BYTES = 256 * 2**20
_POINTS_SHOWN = 5


@app.command(
    rich_help_panel="Experiments",
    epilog="Example: sysbench cpu run | trimtab parse --parser sysbench -",
)
def parse(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The log; - for standard input.")],
    name: Annotated[
        str,
        typer.Option(
            "--parser",
            metavar="NAME",
            help="A tool's parser, such as fio, iperf3, stress, sysbench or time; "
            "or regex:PATTERN, pairs:KEY or jsonl:KEY.",
        ),
    ],
    as_json: JsonOption = False,
) -> None:
    """Read the result of a benchmark from its log. Needs no service."""
    from trimtab_parsers import find_parser

    parser = find_parser(name, "--parser")
    result = parser(read_bytes(file, "FILE", _MOST_BYTES, "pass its end, with `tail`"))
    if as_json:
        remarks = {"invalid": result.invalid, "notes": list(result.notes)}
        found = {"key": result.key, "value": result.value, "values": result.plain()}
        print_json(found | {name: remark for name, remark in remarks.items() if remark})
    else:
        say(f"{result.key} = {result.value:.12g}" + " (invalid)" * bool(result.invalid), "bold")
        say()
        print_table(("KEY", "VALUE"), ((key, _shown(each)) for key, each in result.values.items()))
    for text in result.notes:
        note(text)
    if result.invalid:
        raise TrimtabError(f"the run is invalid: {result.invalid}")


def _shown(value: "Value") -> str:
    if isinstance(value, int | float):
        return f"{value:.12g}"
    from trimtab_parsers import Labelled

    if isinstance(value, Labelled):
        labels = pairs(value.labels)
        return _shown(value.value) + (labels and f" ({labels})")
    numbers = [point.value if isinstance(point, Labelled) else point for point in value]
    last = ", ".join(map(_shown, numbers[-_POINTS_SHOWN:]))
    return last if len(value) <= _POINTS_SHOWN else f"..., {last} ({len(value):,} in all)"
