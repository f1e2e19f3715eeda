"""Pages as HTML. Templates escape everything, and no code here marks a user's text as safe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trimtab_core.terms import format_limit
from trimtab_core.units import format_bytes, format_seconds
from trimtab_present import states, switches, trials, verdicts, wording
from trimtab_present.addresses import url

STYLE_SHEET = Path(__file__).with_name("static") / "console.css"
Query = Mapping[str, str]
# Seconds between refreshes: of a page about something under way, and of one unlikely to change.
LIVE, CALM = 2, 15


@dataclass(frozen=True)
class Page:
    template: str
    title: str
    # The entry of the navigation that it belongs to.
    section: str = ""
    # After how many seconds the browser asks again; 0 means never.
    refresh: int = 0
    content: Mapping[str, Any] = field(default_factory=dict)


def render(environment: jinja2.Environment, page: Page, **context: Any) -> str:
    defaults: dict[str, Any] = {"gaps": {}, "report": None, "visitor": None, "path": ""}
    # A report has no visitor, and a guest is one who holds a link to one job.
    visitor = context.get("visitor")
    defaults["guest"] = bool(visitor and visitor.is_guest)
    defaults["signed_in"] = bool(visitor and not visitor.is_guest)
    template = environment.get_template(f"{page.template}.html")
    return template.render({**defaults, **context, "page": page, **page.content})


def _prose(text: str) -> Markup:
    """A service's message, with what it quotes in backticks set as code."""
    parts = re.split(r"`([^`]+)`", text)
    styles = cycle([Markup("{}"), Markup("<code>{}</code>")])
    return Markup().join(style.format(part) for part, style in zip(parts, styles, strict=False))


@cache
def templates(*more_folders: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), *more_folders]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "url": url,
        "elapsed": wording.elapsed,
        "switches": switches,
        "trials": trials,
        "verdicts": verdicts,
    }
    environment.filters |= {
        "ago": wording.ago,
        "bytes": format_bytes,
        "change": wording.change,
        "cores": wording.cores,
        "counted": wording.counted,
        "figure": wording.figure,
        "limit": format_limit,
        "pairs": wording.pairs,
        "percent": lambda share: f"{100 * share:.2f}%",
        "prose": _prose,
        "seconds": format_seconds,
        "sentence": wording.sentence,
        "state_label": states.state_label,
        "tone": states.tone,
        "whole": "{:,}".format,
    }
    return environment
