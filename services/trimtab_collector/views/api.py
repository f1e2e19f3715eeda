"""The API that searches jobs and gives their charts."""

import asyncio

from trimtab.errors import InvalidInputError
from trimtab_collector.registry import TROUBLED, Registry
from trimtab_collector.summary import RUNNING
from trimtab_collector.views.rollups import Rollups
from trimtab_protos.trimtab.collector import v1 as api


class JobViewsApi(api.JobViewsBase):
    def __init__(self, registry: Registry, rollups: Rollups) -> None:
        self._registry = registry
        self._rollups = rollups

    async def search_jobs(self, message: api.SearchJobsRequest) -> api.SearchJobsReply:
        if message.only not in ("", RUNNING, TROUBLED):
            raise InvalidInputError(f"only: {message.only[:60]!r} must be {RUNNING} or {TROUBLED}")
        jobs, token = await self._registry.search(message)
        # A run has no figures of its own before its first job.usage.
        young = [job.run for job in jobs if job.run and job.run.progress is None]
        await asyncio.gather(*map(self._registry.refresh, young))
        return api.SearchJobsReply(jobs, token)

    async def get_charts(self, message: api.GetChartsRequest) -> api.Charts:
        run = await self._registry.get_run(message.run_id)
        # Shielded, or callers that give up on a long catch-up would keep it from ever ending.
        rollup = await asyncio.shield(self._rollups.current(run.job, run.id, run.attempt))
        return rollup.charts()
