"""The overview, and the list of nodes. Neither asks about any one job."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import attrgetter

from trimtab_console.backend import Backend
from trimtab_console.pages import attention
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, OPTIMIZER, SERVICES
from trimtab_present.pages.client import Fetcher
from trimtab_present.pages.render import LIVE, Page, Query
from trimtab_present.pages.tables import page_of
from trimtab_protos.trimtab.collector.v1 import RunRow, RunRows, Use

_OF_A_KIND = 5
_ROWS = 8
_FAILURE_PAGES = (10, 100, 500)
_JOBS_SINCE = timedelta(days=1)
_EXPERIMENTS_SINCE = timedelta(days=7)


async def overview(fetcher: Fetcher[Backend], query: Query) -> Page:
    now, ask = datetime.now(UTC), fetcher.ask
    since = now - _EXPERIMENTS_SINCE
    (diagnoses, use, failed, experiments, advice, recent), dead_letters = await asyncio.gather(
        asyncio.gather(
            ask(COLLECTOR, lambda c: c.diagnoses(open_only=True, limit=4 * _OF_A_KIND)),
            ask(COLLECTOR, Backend.use),
            ask(COLLECTOR, partial(_failed_jobs, now - _JOBS_SINCE)),
            ask(OPTIMIZER, lambda c: c.search_experiments("", "troubled", since=since, size=_ROWS)),
            ask(BRAIN, lambda c: c.advise_all(_OF_A_KIND + 1)),
            ask(COLLECTOR, lambda c: c.search_jobs(size=_OF_A_KIND)),
        ),
        asyncio.gather(*(ask(each, partial(Backend.check, service=each)) for each in SERVICES)),
    )
    use = use or Use()
    # Each kind with where the rest of it can be seen.
    kinds = [
        ([*attention.slow(diagnoses or [])], "slow jobs", "/jobs?only=running"),
        ([*attention.silent_or_idle(use.jobs)], "silent or idle jobs", "/jobs?only=running"),
        (
            [*attention.ended_badly(failed.rows if failed else [])],
            "failed jobs",
            "/jobs?only=troubled",
        ),
        (
            [*attention.troubled(experiments.experiments if experiments else [])],
            "failed experiments and regressions",
            "/experiments?only=troubled",
        ),
        (
            [*attention.oversized(advice or [])],
            "oversized jobs (`trimtab advise --all` ranks them)",
            "",
        ),
    ]
    more = {what: link for items, what, link in kinds if len(items) > _OF_A_KIND}
    if failed and failed.next_page_token:
        more["failed jobs"] = "/jobs?only=troubled"
    content = {
        "items": [item for items, *_ in kinds for item in items[:_OF_A_KIND]],
        "more": list(more.items()),
        "running": [(each, attention.link_to(each)) for each in use.jobs[:_ROWS]],
        "running_count": len(use.jobs),
        "recent": None if recent is None else recent.rows,
        "nodes": sorted(use.nodes, key=attrgetter("gpus", "cpu_cores"), reverse=True)[:_ROWS],
        "node_count": len(use.nodes),
        "services": list(zip(SERVICES, dead_letters, strict=True)),
    }
    return Page("overview", "Overview", "overview", LIVE, content)


async def nodes(fetcher: Fetcher[Backend], query: Query) -> Page:
    use = await fetcher.require(COLLECTOR, Backend.use)
    rows = page_of(use.nodes, query, lambda node: " ".join([node.name, *node.pools, *node.jobs]))
    return Page("nodes", "Nodes", "overview", LIVE, {"rows": rows})


async def _failed_jobs(since: datetime, backend: Backend) -> RunRows:
    """Finds failed latest runs, past the many earlier failures that a mended job may have."""
    latest, token = list[RunRow](), ""
    for size in _FAILURE_PAGES:
        found = await backend.search_jobs(only="troubled", since=since, size=size, after=token)
        latest += [row for row in found.rows if row.latest]
        token = found.next_page_token
        if len(latest) > _OF_A_KIND or not token:
            break
    return RunRows(latest, token)
