"""Finds a job by name or run: from the collector, or from the copy that its events keep here."""

import dataclasses
from datetime import UTC, datetime

from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_runtime.access import caller
from trimtab_runtime.events import Event
from trimtab_switch.switches.store import Job, SwitchStore

_ASK_SECONDS = 2.0


class JobLookup:
    def __init__(self, switches: SwitchStore, link: Link) -> None:
        self._switches = switches
        self._link = link

    async def by_name(self, name: str) -> Job:
        """The collector is asked first, since a name passes from run to run and job to job."""
        try:
            return await self._ask(collector.GetJobRequest(name=name))
        except NotFoundError:
            if caller().reaches_all:
                raise
            # The collector's own words may suggest the name of another team's job.
            raise NotFoundError(f"no such job: {name}; `trimtab jobs` lists them") from None
        except UnavailableError:
            if job := await self._switches.find({"name": name}):
                return job
            raise

    async def by_run(self, run_id: str) -> Job:
        """The stored copy is tried first, since a thousand ranks may ask at once."""
        known = await self._switches.find({"run_ids": run_id})
        job = known or await self._ask(collector.GetJobRequest(run_id=run_id))
        if not caller().reaches(job.name):
            raise NotFoundError(f"no such run: {run_id}; `trimtab jobs --json` lists the ids")
        return job

    async def on_job_started(self, event: Event) -> None:
        run = event.data_as(collector.Run)
        if not (run.job_uid and run.job and run.id):
            raise InvalidInputError("data: job, job_uid and id are required")
        await self._switches.register(run.job_uid, run.job, run.id, run.started_at or event.time)

    async def on_job_deleted(self, event: Event) -> None:
        await self._switches.delete(event.data_as(collector.JobDeleted).job_uid)

    async def _ask(self, request: collector.GetJobRequest) -> Job:
        try:
            with self._link.call(collector.JobsStub, timeout=_ASK_SECONDS) as jobs:
                found = await jobs.find_job(request)
        except InvalidInputError as error:
            raise NotFoundError(f"no such job ({error})") from error
        job = await self._switches.register(found.uid, found.name, found.id, datetime.now(UTC))
        if job is None:
            raise NotFoundError(f"no such job: {found.name}")
        return dataclasses.replace(job, latest_run_id=found.id)
