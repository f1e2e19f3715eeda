"""`trimtab advise`."""

import typer

app = typer.Typer()
