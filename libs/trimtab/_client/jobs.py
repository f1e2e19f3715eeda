"""Jobs, their runs and members, and why they are slow."""

from trimtab._client.base import AsyncBase, read_pages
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

    async def diagnose(self, job: str) -> api.Diagnosis:
        """Why the job's latest run failed or is slow. It has no findings if the run is healthy."""
        with self._links[COLLECTOR].call(api.DiagnosesStub, timeout=60) as collector:
            return await collector.diagnose(api.DiagnoseRequest(job=job))

    async def error_output(self, job: str, *, rank: int | None = None) -> list[api.ErrorOutput]:
        """The end of each rank's error output in the job's latest run, and of each command's."""
        request = api.ReadErrorOutputRequest(job, rank)
        with self._links[COLLECTOR].call(api.ErrorOutputsStub, timeout=60) as collector:
            return [each async for each in collector.read_error_output(request)]

    async def diagnoses(
        self, job: str = "", *, run_id: str = "", open_only: bool = False, limit: int = 100
    ) -> list[api.Diagnosis]:
        """The diagnoses of one job, or of all, newest first."""
        request = api.ListDiagnosesRequest(job, run_id, open_only, limit)
        with self._links[COLLECTOR].call(api.DiagnosesStub) as collector:
            return (await collector.list_diagnoses(request)).diagnoses
