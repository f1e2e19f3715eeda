"""Which jobs exist. The collector knows; events keep a copy here for when it is down."""

import dataclasses
from datetime import UTC, datetime

from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_runtime.events import Event
from trimtab_switch.switches.store import Board, Job

_ASK_SECONDS = 2.0


class Directory:
    def __init__(self, board: Board, link: Link) -> None:
        self._board = board
        self._link = link

    async def by_name(self, name: str) -> Job:
        """The collector is asked first, since a name passes from run to run and job to job."""
        try:
            return await self._ask(collector.GetJobRequest(name=name))
        except UnavailableError:
            if job := await self._board.find({"name": name}):
                return job
            raise

    async def by_run(self, run_id: str) -> Job:
        """Our copy is tried first, since a thousand ranks may ask at once."""
        known = await self._board.find({"run_ids": run_id})
        return known or await self._ask(collector.GetJobRequest(run_id=run_id))

    async def on_job_started(self, event: Event) -> None:
        run = event.data_as(collector.Run)
        if not (run.job_uid and run.job and run.id):
            raise InvalidInputError("data: job, job_uid and id are required")
        await self._board.register(run.job_uid, run.job, run.id, run.started_at or event.time)

    async def on_job_deleted(self, event: Event) -> None:
        await self._board.delete(event.data_as(collector.JobDeleted).job_uid)

    async def _ask(self, request: collector.GetJobRequest) -> Job:
        try:
            with self._link.call(collector.JobsStub, timeout=_ASK_SECONDS) as jobs:
                found = await jobs.find_job(request)
        except InvalidInputError as error:
            raise NotFoundError(f"no such job ({error})") from error
        job = await self._board.register(found.uid, found.name, found.id, datetime.now(UTC))
        if job is None:
            raise NotFoundError(f"no such job: {found.name}")
        return dataclasses.replace(job, latest_run_id=found.id)
