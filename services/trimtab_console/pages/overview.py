"""The overview, and the list of nodes. Neither asks about any one job."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from operator import attrgetter

from trimtab_console.pages import attention
from trimtab_console.pages.lists import search_experiments, search_jobs
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, OPTIMIZER, SERVICES, ServiceInfo
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import LIVE, Page, Query
from trimtab_present.pages.tables import page_of
from trimtab_protos.trimtab.collector.v1 import RunRow, RunRows, SearchJobsRequest, Use
from trimtab_protos.trimtab.operations.v1 import OperationsStub
from trimtab_protos.trimtab.optimizer.v1 import SearchExperimentsRequest

_OF_A_KIND = 5
_ROWS = 8
_FAILED_JOBS = "/jobs?only=troubled"
_FAILURE_PAGES = (10, 100, 500)
_JOBS_SINCE = timedelta(days=1)
_EXPERIMENTS_SINCE = timedelta(days=7)


async def overview(fetcher: Fetcher, query: Query) -> Page:
    now, ask = datetime.now(UTC), fetcher.ask
    troubled = SearchExperimentsRequest("", ["troubled"], now - _EXPERIMENTS_SINCE, _ROWS)
    (diagnoses, use, failed, experiments, advice, recent), dead_letters = await asyncio.gather(
        asyncio.gather(
            ask(COLLECTOR, lambda c: c.diagnoses(open_only=True, limit=4 * _OF_A_KIND)),
            ask(COLLECTOR, PageClient.use),
            ask(COLLECTOR, partial(_failed_jobs, now - _JOBS_SINCE)),
            ask(OPTIMIZER, partial(search_experiments, troubled)),
            ask(BRAIN, lambda c: c.advise_all(_OF_A_KIND + 1)),
            ask(COLLECTOR, partial(search_jobs, SearchJobsRequest(page_size=_OF_A_KIND))),
        ),
        asyncio.gather(*(ask(each, partial(_check, each)) for each in SERVICES)),
    )
    use = use or Use()
    # Each kind's items, and where the rest of them can be seen.
    kinds = {
        "slow jobs": (attention.slow(diagnoses or []), "/jobs?only=running"),
        "silent or idle jobs": (attention.silent_or_idle(use.jobs), "/jobs?only=running"),
        "failed jobs": (attention.ended_badly(failed.rows if failed else []), _FAILED_JOBS),
        "failed experiments and regressions": (
            attention.troubled(experiments.experiments if experiments else []),
            "/experiments?only=troubled",
        ),
        "oversized jobs (`trimtab advise --all` ranks them)": (
            attention.oversized(advice or []),
            "",
        ),
    }
    items, more = list[attention.Item](), {}
    for what, (found, link) in kinds.items():
        items += islice(found, _OF_A_KIND)
        if next(found, None):
            more[what] = link
    if failed and failed.next_page_token:
        more["failed jobs"] = _FAILED_JOBS
    content = {
        "items": items,
        "more": list(more.items()),
        "running": [(each, attention.link_to(each)) for each in use.jobs[:_ROWS]],
        "running_count": len(use.jobs),
        "recent": None if recent is None else recent.rows,
        "nodes": sorted(use.nodes, key=attrgetter("gpus", "cpu_cores"), reverse=True)[:_ROWS],
        "node_count": len(use.nodes),
        "services": list(zip(SERVICES, dead_letters, strict=True)),
    }
    return Page("overview", "Overview", "overview", LIVE, content)


async def nodes(fetcher: Fetcher, query: Query) -> Page:
    use = await fetcher.require(COLLECTOR, PageClient.use)
    rows = page_of(use.nodes, query, lambda node: " ".join([node.name, *node.pools, *node.jobs]))
    return Page("nodes", "Nodes", "overview", LIVE, {"rows": rows})


async def _check(service: ServiceInfo, client: PageClient) -> int:
    """Raises unless the service and its store answer. Returns its count of dead letters."""
    with client.links[service].call(OperationsStub) as stub:
        return len((await stub.list_dead_letters()).dead_letters)


async def _failed_jobs(since: datetime, client: PageClient) -> RunRows:
    """Finds failed latest runs, past the many earlier failures that a mended job may have."""
    latest, token = list[RunRow](), ""
    for size in _FAILURE_PAGES:
        found = await search_jobs(SearchJobsRequest("", "troubled", since, size, token), client)
        latest += [row for row in found.rows if row.latest]
        token = found.next_page_token
        if len(latest) > _OF_A_KIND or not token:
            break
    return RunRows(latest, token)
