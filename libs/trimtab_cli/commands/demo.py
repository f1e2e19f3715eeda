import sys
from contextlib import redirect_stdout

import typer

from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, print_json

app = typer.Typer()


@app.command(epilog="Example: trimtab demo")
def demo(as_json: JsonOption = False) -> None:
    """Track, trace, size, tune and speed up a small training job."""
    from trimtab_cli.demo.tour import Tour

    with connect() as client, redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = Tour(client).run()
    if as_json:
        print_json(result)
