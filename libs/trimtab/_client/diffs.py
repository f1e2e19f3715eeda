"""What changed between two runs."""

from trimtab._client.base import AsyncBase
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api


class AsyncDiffs(AsyncBase):
    async def diff(
        self,
        job: str,
        *,
        old: str | api.RunSummary = "",
        new: str = "",
        fail_on_slowdown: float | None = None,
    ) -> api.Diff:
        """Compare two of the job's runs, by default its last two.

        `old` and `new` are runs' ids, and `old` may be a summary instead. With a threshold, such
        as 0.1 for 10%, the result's `gate` says whether the new run passed.
        """
        request = api.DiffRunsRequest(job, new_run=new, fail_on_slowdown=fail_on_slowdown)
        if isinstance(old, str):
            request.old_run = old
        else:
            request.baseline = old
        with self._links[COLLECTOR].call(api.DiffsStub, timeout=60) as collector:
            return await collector.diff_runs(request)

    async def run_summary(self, job: str, run: str = "") -> api.RunSummary:
        """All that `diff` needs of a run, by default the job's latest."""
        with self._links[COLLECTOR].call(api.DiffsStub, timeout=60) as collector:
            return await collector.summarize_run(api.SummarizeRunRequest(job, run))
