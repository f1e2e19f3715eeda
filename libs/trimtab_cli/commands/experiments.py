"""`trimtab experiments`."""

import typer

app = typer.Typer()
