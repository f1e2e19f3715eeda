"""One module for each command or family of commands. Each has a Typer `app`."""
