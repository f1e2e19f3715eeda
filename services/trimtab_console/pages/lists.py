"""The lists of jobs, experiments and benchmarks."""

from trimtab_console.backend import Backend
from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER
from trimtab_present.pages.client import Fetcher
from trimtab_present.pages.render import LIVE, Page, Query


async def jobs(fetcher: Fetcher[Backend], query: Query) -> Page:
    text, only, after = (query.get(name, "") for name in ("q", "only", "after"))
    found = await fetcher.require(COLLECTOR, lambda c: c.search_jobs(text, only, after=after))
    return Page("jobs", "Jobs", "jobs", LIVE, {"found": found})


async def experiments(kind: str, fetcher: Fetcher[Backend], query: Query) -> Page:
    text, only, after = (query.get(name, "") for name in ("q", "only", "after"))
    found = await fetcher.require(
        OPTIMIZER, lambda c: c.search_experiments(text, kind, only, after=after)
    )
    content = {"found": found, "kind": kind}
    return Page("experiments", f"{kind.capitalize()}s", f"{kind}s", LIVE, content)
