"""Keeps each job's history up to date from the other services' events."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from trimtab_brain.advice.history import Best, observe, shortage_in
from trimtab_brain.histories import Histories
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, full_name
from trimtab_protos.trimtab.collector.v1 import Diagnosis, JobDeleted, Run
from trimtab_runtime.events import Event

RUN_EVENTS = ("job.started", "job.usage", "job.ended")
_MAX_BEST_ENTRIES = 200


class Learning:
    def __init__(self, histories: Histories) -> None:
        self._histories = histories

    async def on_run(self, event: Event) -> None:
        run = run_in(event)
        if seen := observe(run):
            await self._histories.change(run.job, lambda known: known.with_runs([seen]))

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


def run_in(event: Event) -> Run:
    run = event.data_as(Run)
    run.job = full_name(run.job, "data.job")
    check_identifier(run.id, "data.id")
    check_identifier(run.job_uid, "data.job_uid")
    return run


def _entries(mapping: object) -> list[tuple[str, Any]]:
    return list(islice(mapping.items(), _MAX_BEST_ENTRIES)) if isinstance(mapping, Mapping) else []
