"""Keeps the records in step with the collector's events, and tells the rest of Trimtab of them."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from trimtab_brain.compat.dlrover.decisions.record import Record
from trimtab_brain.compat.dlrover.records import Records
from trimtab_brain.histories import Histories
from trimtab_brain.learning import run_in
from trimtab_brain.plans import Plans
from trimtab_protos.trimtab.collector.v1 import JobDeleted
from trimtab_runtime.events import Event

_PAGE = 500


@dataclass(eq=False)
class Upkeep:
    histories: Histories
    records: Records
    plans: Plans
    coalesce: timedelta

    async def on_run(self, event: Event) -> None:
        run = run_in(event)
        await self.records.note_run(run)
        # Checked after the write, so that a deletion that is handled meanwhile misses nothing.
        if await self.histories.was_deleted(run.job, run.job_uid):
            await self._delete_runs(run.job_uid)

    async def on_job_deleted(self, event: Event) -> None:
        """Must run after the job's history has noted the deletion, which `on_run` relies on."""
        await self._delete_runs(event.data_as(JobDeleted).job_uid)

    async def add_to_history(self, run_id: str) -> None:
        """Add a DLRover run that has ended to its job's history."""
        record = await self.records.get(run_id)
        if record and (seen := record.as_observation()):
            await self.histories.change(record.name, lambda known: known.with_runs([seen]))

    async def announce_reports(self) -> None:
        """Publish one metrics.persisted for each run whose oldest unannounced report is due."""
        due = datetime.now(UTC) - self.coalesce
        while records := await self.records.unannounced(due, _PAGE):
            await asyncio.gather(*map(self._announce, records))

    async def _announce(self, record: Record) -> None:
        # The exit report did this too, but a crash may have cut it short, or more reports come.
        if "ended_at" in record.stored:
            await self.add_to_history(record.id)
        await self.records.announce(record)

    async def _delete_runs(self, job_uid: str) -> None:
        while run_ids := await self.records.runs_of(job_uid, _PAGE):
            await self.plans.delete(run_ids)
            await self.records.delete(run_ids)
