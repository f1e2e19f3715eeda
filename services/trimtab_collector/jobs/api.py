"""The API that reads and deletes jobs."""

from collections.abc import AsyncIterator

from trimtab_collector.jobs.profiles import Profiles
from trimtab_collector.jobs.registry import Registry
from trimtab_core.names import full_name
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.store.listing import at_most


class JobsApi(api.JobsBase):
    def __init__(self, registry: Registry, profiles: Profiles) -> None:
        self._registry = registry
        self._catalog = registry.catalog
        self._profiles = profiles

    @allow(Access.VIEWER, scoped=True)
    async def list_jobs(self, message: api.ListJobsRequest) -> api.ListJobsReply:
        size = at_most(message.page_size)
        jobs = await self._catalog.list_jobs(caller(), message.page_token, size)
        await self._catalog.refresh(job.run for job in jobs if job.run is not None)
        token = jobs[-1].name if len(jobs) == size else ""
        return api.ListJobsReply(jobs=jobs, next_page_token=token)

    @allow(Access.GUEST, "name", scoped=True)
    async def find_job(self, message: api.GetJobRequest) -> api.Job:
        if message.run_id is None:
            return await self._catalog.find_job(full_name(message.name or ""))
        run = await self._catalog.run_for(caller(), message.run_id)
        job = await self._catalog.find_job(run.job)
        job.id = run.id
        return job

    @allow(Access.GUEST, "name", scoped=True)
    async def get_job(self, message: api.GetJobRequest) -> api.Job:
        job = await self.find_job(message)
        job.run = await self._catalog.latest_run(job)
        await self._catalog.refresh([job.run])
        job.id, job.state = job.run.id, job.run.state
        return job

    @allow(Access.GUEST, "job")
    async def list_runs(self, message: api.ListRunsRequest) -> api.ListRunsReply:
        runs = await self._catalog.list_runs(full_name(message.job), at_most(message.limit))
        await self._catalog.refresh(runs)
        return api.ListRunsReply(runs=runs)

    @allow(Access.GUEST, scoped=True)
    async def list_members(self, message: api.ListMembersRequest) -> api.ListMembersReply:
        run = await self._catalog.run_for(caller(), message.run_id)
        members = await self._registry.members.of_attempt(run.id, message.attempt or run.attempt)
        if run.state != RunState.RUNNING:
            # A rank that is killed cannot say so; it ended with its launcher.
            for member in members:
                if member.state == RunState.RUNNING:
                    member.state = run.state
        return api.ListMembersReply(members=members)

    @allow(Access.GUEST, scoped=True)
    async def read_batches(  # type: ignore[override]
        self, message: api.ReadBatchesRequest
    ) -> AsyncIterator[native.MemberBatch]:
        await self._catalog.run_for(caller(), message.run_id)
        async for batch in self._registry.series.batches(
            message.run_id,
            since=message.since,
            samples_only=message.samples_only,
            without_spans=message.without_spans,
        ):
            yield batch

    @allow(Access.GUEST, scoped=True)
    async def read_profiles(  # type: ignore[override]
        self, message: api.ReadProfilesRequest
    ) -> AsyncIterator[native.Profile]:
        await self._catalog.run_for(caller(), message.run_id)
        async for profile in self._profiles.of_run(message.run_id):
            yield profile

    @allow(Access.VIEWER, scoped=True)
    async def read_capture(
        self, message: api.ReadCaptureRequest
    ) -> AsyncIterator[api.CaptureChunk]:
        async for chunk in self._registry.series.capture(
            message.capture_id, set(message.skip_ranks), caller().query("job")
        ):
            yield chunk

    @allow(Access.MEMBER, "name")
    async def delete_job(self, message: api.DeleteJobRequest) -> api.DeleteJobReply:
        await self._registry.delete_job(full_name(message.name))
        return api.DeleteJobReply()
