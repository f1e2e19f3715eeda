"""The lists of jobs, experiments and benchmarks, and the searches behind them."""

from datetime import UTC
from functools import partial
from typing import Any

from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import LIVE, Page, Query
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import JobViewsStub, RunRow, RunRows, SearchJobsRequest
from trimtab_protos.trimtab.optimizer import v1 as optimizer

_TIMES = ("started_at", "ended_at")


async def jobs(fetcher: Fetcher, query: Query) -> Page:
    text, only, after = (query.get(name, "") for name in ("q", "only", "after"))
    request = SearchJobsRequest(text, only, page_token=after)
    found = await fetcher.require(COLLECTOR, partial(search_jobs, request))
    return Page("jobs", "Jobs", "jobs", LIVE, {"found": found})


async def experiments(kind: str, fetcher: Fetcher, query: Query) -> Page:
    text, only, after = (query.get(name, "") for name in ("q", "only", "after"))
    tags = [kind, only] if only else [kind]
    request = optimizer.SearchExperimentsRequest(text, tags, page_token=after)
    found = await fetcher.require(OPTIMIZER, partial(search_experiments, request))
    content = {"found": found, "kind": kind}
    return Page("experiments", f"{kind.capitalize()}s", f"{kind}s", LIVE, content)


async def search_jobs(request: SearchJobsRequest, client: PageClient) -> RunRows:
    with client.links[COLLECTOR].call(_SearchStub) as stub:
        return await stub.search(request)


async def search_experiments(
    request: optimizer.SearchExperimentsRequest, client: PageClient
) -> optimizer.ListExperimentsReply:
    with client.links[OPTIMIZER].call(optimizer.ExperimentViewsStub) as stub:
        return await stub.search_experiments(request)


class _SearchStub(JobViewsStub):
    """Has the C runtime read the reply, so that a full page costs little more than one row."""

    async def search(self, request: SearchJobsRequest) -> RunRows:
        route = "/trimtab.collector.v1.JobViews/SearchJobs"
        reply_type: Any = native.RunRows
        reply: native.RunRows = await self._unary_unary(route, request, reply_type)
        return RunRows([_row_of(row) for row in reply.rows], reply.next_page_token)


def _row_of(row: native.RunRow) -> RunRow:
    fields = {field.name: value for field, value in row.ListFields()}
    times = {name: fields[name].ToDatetime(UTC) for name in _TIMES if name in fields}
    return RunRow(**fields | times)
