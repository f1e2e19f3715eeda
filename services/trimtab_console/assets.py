"""The console's templates and static files, beside those that it shares with reports."""

from pathlib import Path

from trimtab_present.pages.render import STYLE_SHEET, templates

TEMPLATES = templates(Path(__file__).with_name("templates"))
STATIC_FILES = (STYLE_SHEET, Path(__file__).with_name("static") / "console.js")
