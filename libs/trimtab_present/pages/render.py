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

from trimtab_console import wording
from trimtab_core.terms import format_limit
from trimtab_core.units import format_bytes, format_ranks

STATIC = Path(__file__).with_name("static")
Query = Mapping[str, str]
# For a page about something under way, and for one that is unlikely to change.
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


def render(page: Page, **context: Any) -> str:
    defaults: dict[str, Any] = {
        "gaps": {},
        "report": None,
        "signed_in": True,
        "query": {},
        "path": "",
    }
    template = templates().get_template(f"{page.template}.html")
    return template.render(defaults | context | {"page": page, **page.content})


def _prose(text: str) -> Markup:
    """A service's message, with what it quotes in backticks set as code."""
    parts = re.split(r"`([^`]+)`", text)
    styles = cycle([Markup("{}"), Markup("<code>{}</code>")])
    return Markup().join(style.format(part) for part, style in zip(parts, styles, strict=False))


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"url": wording.url, "elapsed": wording.elapsed}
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
        "ranks": format_ranks,
        "seconds": wording.seconds,
        "sentence": wording.sentence,
        "state_name": wording.state_name,
        "tone": wording.tone,
        "whole": "{:,}".format,
    }
    return environment
