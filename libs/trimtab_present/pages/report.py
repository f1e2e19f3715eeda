"""A job's, an experiment's or a benchmark's page as one file, with no script and no link."""

import base64
import hashlib
from datetime import UTC, datetime
from typing import NamedTuple

from markupsafe import Markup

from trimtab_present.pages import experiment, job
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import STYLE_SHEET, render, templates

_PATIENCE_SECONDS = 120


class Report(NamedTuple):
    # "job", "experiment" or "benchmark".
    kind: str
    html: str
    # Why parts of it are missing, by the service's name.
    gaps: dict[str, str]


async def make_report(client: PageClient, name: str, *, of_job: bool, run_id: str = "") -> Report:
    fetcher = Fetcher(client, _PATIENCE_SECONDS)
    if of_job:
        # The page would make do with the other services, but a report of no run says nothing.
        await client.job_with_run(name, run_id)
    query = {"name": name, "run": run_id, "rows": "all"}
    page = await (job.job if of_job else experiment.experiment)(fetcher, query)
    style = STYLE_SHEET.read_text(encoding="utf-8")
    about = {
        "made_at": datetime.now(UTC),
        "style": Markup(style),
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    }
    html = render(templates(), page, report=about, gaps=fetcher.gaps, query=query)
    return Report(page.template, html, fetcher.gaps)
