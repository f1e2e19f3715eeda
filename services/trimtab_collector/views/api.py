"""The API that searches jobs and gives their charts."""

import asyncio
from collections.abc import Sequence

from trimtab_collector.jobs.catalog import TROUBLED, Catalog
from trimtab_collector.views.rollups import Rollups
from trimtab_core.errors import InvalidInputError
from trimtab_core.messages import to_plain
from trimtab_core.names import full_name
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.store import Document
from trimtab_runtime.store.listing import at_most

_AS_STORED = ("job", "id", "latest", "state", "started_at", "ended_at", "exit_code")


class JobViewsApi(api.JobViewsBase):
    def __init__(self, catalog: Catalog, rollups: Rollups) -> None:
        self._catalog = catalog
        self._rollups = rollups

    @allow(Access.VIEWER, scoped=True)
    async def search_jobs(self, message: api.SearchJobsRequest) -> native.RunRows:  # type: ignore[override]
        if message.only not in ("", RunState.RUNNING, TROUBLED):
            raise InvalidInputError(
                f"only: {message.only[:60]!r} must be {RunState.RUNNING} or {TROUBLED}"
            )
        return await self._rows(*await self._catalog.search(caller(), message))

    @allow(Access.GUEST, "job")
    async def list_run_rows(self, message: api.ListRunsRequest) -> native.RunRows:  # type: ignore[override]
        limit = at_most(message.limit)
        return await self._rows(await self._catalog.stored_runs(full_name(message.job), limit), "")

    @allow(Access.GUEST, scoped=True)
    async def get_charts(self, message: api.GetChartsRequest) -> api.Charts:
        run = await self._catalog.run_for(caller(), message.run_id)
        # Shielded, or callers that give up on a long catch-up would keep it from ever ending.
        rollup = await asyncio.shield(self._rollups.current(run.job, run.id, run.attempt))
        return rollup.charts()

    async def _rows(self, runs: Sequence[Document], token: str) -> native.RunRows:
        """Builds the rows in protobuf's C runtime, since betterproto would be most of the call."""
        # Runs that have not yet published a job.usage get the sums of their members' figures.
        young = [run for run in runs if run["state"] == RunState.RUNNING and not run["progress"]]
        summed = [api.Run(id=r["id"], attempt=r["attempt"], state=r["state"]) for r in young]
        await self._catalog.refresh(summed)
        for stored, sums in zip(young, summed, strict=True):
            stored.update(progress=to_plain(sums.progress), usage=to_plain(sums.usage))
        reply = native.RunRows(next_page_token=token)
        for run in runs:
            progress = run["progress"] or {}
            reply.rows.add(
                **{name: run[name] for name in _AS_STORED},
                steps=progress.get("steps"),
                steps_per_second=progress.get("steps_per_second"),
                memory_peak_bytes=max((r["memory_peak_bytes"] for r in run["usage"]), default=0),
            )
        return reply
