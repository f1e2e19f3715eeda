"""How brain-service comes to know things: other services' events, and DLRover's reports."""

import asyncio
import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from trimtab_brain.advice.history import Best, observe, shortage_in
from trimtab_brain.compat.dlrover.decisions.record import Record
from trimtab_brain.compat.dlrover.records import Records
from trimtab_brain.histories import Histories
from trimtab_brain.plans import Plans
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, full_name
from trimtab_protos.trimtab.collector.v1 import Diagnosis, JobDeleted, Run
from trimtab_runtime.events import Event

_PAGE = 500
_MAX_BEST_ENTRIES = 200


class Learning:
    def __init__(
        self, histories: Histories, records: Records, plans: Plans, coalesce: timedelta
    ) -> None:
        self._histories = histories
        self._records = records
        self._plans = plans
        self._coalesce = coalesce

    async def on_run(self, event: Event) -> None:
        run = event.data_as(Run)
        run.job = full_name(run.job, "data.job")
        check_identifier(run.id, "data.id")
        check_identifier(run.job_uid, "data.job_uid")
        seen = observe(run)
        await self._records.note_run(run)
        history = await self._histories.change(
            run.job, lambda known: known.with_runs([seen] if seen else [])
        )
        # Checked after the write, so that a deletion that is handled meanwhile misses nothing.
        if run.job_uid in history.deleted_uids:
            await self._delete_runs(run.job_uid)

    async def on_diagnosis(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)
        if shortage := shortage_in(diagnosis):
            await self._histories.change(
                full_name(diagnosis.job, "data.job"), lambda known: known.with_shortage(shortage)
            )

    async def on_job_deleted(self, event: Event) -> None:
        deleted = event.data_as(JobDeleted)
        uid = check_identifier(deleted.job_uid, "data.job_uid")
        await self._histories.change(
            full_name(deleted.job, "data.job"),
            lambda known: known.without(uid, event.time.timestamp()),
        )
        await self._delete_runs(uid)

    async def on_experiment_finished(self, event: Event) -> None:
        job, winner = event.data.get("job"), event.data.get("best")
        if not (job and winner):
            return
        if not (isinstance(job, str) and isinstance(winner, dict)):
            raise InvalidInputError("data: job must be a name, and best an object")
        best = Best(
            experiment=str(event.data.get("name") or event.subject),
            trial=str(winner.get("name") or ""),
            values=tuple(
                (name, value if isinstance(value, str) else json.dumps(value))
                for name, value in _entries(winner.get("values"))
            ),
            metrics=tuple(
                (name, float(value))
                for name, value in _entries(winner.get("metrics"))
                if isinstance(value, int | float) and math.isfinite(value)
            ),
            found=event.time.timestamp(),
            assessment=str(event.data.get("assessment") or ""),
        )
        await self._histories.change(
            full_name(job, "data.job"), lambda known: known.with_best(best)
        )

    async def from_reports(self, run_id: str) -> None:
        """Add a DLRover run that has ended to its job's history."""
        record = await self._records.get(run_id)
        if record and (seen := record.as_observation()):
            await self._histories.change(record.name, lambda known: known.with_runs([seen]))

    async def announce_reports(self) -> None:
        """Publish one metrics.persisted for each run whose oldest unannounced report is due."""
        due = datetime.now(UTC) - self._coalesce
        while records := await self._records.unannounced(due, _PAGE):
            await asyncio.gather(*map(self._announce, records))

    async def _announce(self, record: Record) -> None:
        # Again, for a crash just after the exit report, and for reports that came later than it.
        if "ended_at" in record.stored:
            await self.from_reports(record.id)
        await self._records.announce(record)

    async def _delete_runs(self, job_uid: str) -> None:
        while run_ids := await self._records.runs_of(job_uid, _PAGE):
            await self._plans.delete(run_ids)
            await self._records.delete(run_ids)


def _entries(mapping: object) -> list[tuple[str, Any]]:
    return list(islice(mapping.items(), _MAX_BEST_ENTRIES)) if isinstance(mapping, Mapping) else []
