"""The API that answers why a job is slow."""

from datetime import UTC, datetime

from trimtab_collector.diagnosis.detector import Detective
from trimtab_collector.diagnosis.store import Cases
from trimtab_collector.jobs.registry import Registry
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_protos.trimtab.collector import v1 as api

_DEFAULT_LIMIT = 100
_MAX_LIMIT = 500


class DiagnosesApi(api.DiagnosesBase):
    def __init__(self, detective: Detective, cases: Cases, registry: Registry) -> None:
        self._detective = detective
        self._cases = cases
        self._registry = registry

    async def diagnose(self, message: api.DiagnoseRequest) -> api.Diagnosis:
        job = await self._registry.find_job(full_name(message.job))
        run = await self._registry.get_run(job.id)
        return await self._detective.diagnose(run)

    async def list_diagnoses(self, message: api.ListDiagnosesRequest) -> api.ListDiagnosesReply:
        if not 0 <= message.limit <= _MAX_LIMIT:
            raise InvalidInputError(f"limit: {message.limit} must be from 1 to {_MAX_LIMIT}")
        job = (await self._registry.find_job(full_name(message.job))).name if message.job else ""
        limit = message.limit or _DEFAULT_LIMIT
        cases = await self._cases.newest(
            job=job, run_id=message.run_id, alarmed=message.open_only, limit=limit
        )
        found = [
            d for case in cases for d in (case.alarms if message.open_only else case.diagnoses())
        ]
        found.sort(key=lambda each: each.noticed_at or datetime.now(UTC), reverse=True)
        if message.run_id and not message.without_splits:
            for diagnosis in found[:limit]:
                diagnosis.splits = await self._cases.splits(diagnosis.id)
        return api.ListDiagnosesReply(found[:limit])
