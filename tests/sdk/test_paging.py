"""The clients' reading of a list that comes in pages."""

import pytest

from tests.support.reports import MadeUpRank, linked
from trimtab._client.base import read_pages
from trimtab_protos.trimtab.collector import v1 as api


@pytest.mark.parametrize("limit", [None, 3])
async def test_a_list_is_read_across_its_pages(stack, name, limit):
    ours = [f"{name}-{number}" for number in range(5)]
    with linked(stack, api.ReportsStub) as reports:
        for job in ours:
            await (await MadeUpRank(reports, job).join()).leave()
    with linked(stack, api.JobsStub) as jobs:
        # The token is the name that the list goes on from, which spares us other tests' jobs.
        request = api.ListJobsRequest(page_size=2, page_token=name)
        found = await read_pages(jobs.list_jobs, request, lambda page: page.jobs, limit)
    assert [job.name for job in found if job.name.startswith(name)] == ours[:limit]
