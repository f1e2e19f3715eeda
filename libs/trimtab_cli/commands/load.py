"""`trimtab load`."""

import typer

app = typer.Typer()
