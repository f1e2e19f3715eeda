"""Jobs, their runs and their members."""

from trimtab._client.base import AsyncBase
from trimtab._client.paging import read_pages
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api


class AsyncJobs(AsyncBase):
    async def jobs(self) -> list[api.Job]:
        """Every job, by name."""
        request = api.ListJobsRequest()
        with self._links[COLLECTOR].call(api.JobsStub) as collector:
            return await read_pages(collector.list_jobs, request, lambda page: page.jobs)

    async def job(self, name: str) -> api.Job:
        """One job, with its latest run's usage and progress."""
        with self._links[COLLECTOR].call(api.JobsStub) as collector:
            return await collector.get_job(api.GetJobRequest(name=name))

    async def runs(self, job: str) -> list[api.Run]:
        """The job's last 500 runs, newest first."""
        with self._links[COLLECTOR].call(api.JobsStub) as collector:
            return (await collector.list_runs(api.ListRunsRequest(job=job))).runs

    async def members(self, run_id: str) -> list[api.Member]:
        """The launchers and ranks of a run's latest attempt."""
        with self._links[COLLECTOR].call(api.JobsStub) as collector:
            return (await collector.list_members(api.ListMembersRequest(run_id=run_id))).members

    async def use(self) -> api.Use:
        """What each running job and trial uses now, and each node's capacity and use."""
        with self._links[COLLECTOR].call(api.LiveStub) as collector:
            return await collector.get_use(api.GetUseRequest())

    async def delete_job(self, name: str) -> None:
        """Forget a job: its runs, traces, switches and history. A running command runs on."""
        with self._links[COLLECTOR].call(api.JobsStub, timeout=300) as collector:
            await collector.delete_job(api.DeleteJobRequest(name=name))
