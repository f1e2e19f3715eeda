"""The API that answers why a job is slow."""

from datetime import UTC, datetime

from trimtab._shared.names import full_name
from trimtab.errors import InvalidInputError
from trimtab_collector.diagnosis.answer import what_is_wrong
from trimtab_collector.diagnosis.case import ENDED, HEALTHY, SLOW, Case
from trimtab_collector.diagnosis.cases import Cases, key_of
from trimtab_collector.diagnosis.detective import Detective
from trimtab_collector.registry import Registry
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
        case = await self._detective.review(key_of(run.id, run.attempt))
        if case is None:
            return api.Diagnosis("", job.name, job.uid, run.id, run.attempt, "request", "unknown")
        answer = what_is_wrong(case)
        if answer is None:
            return await self._from_latest_trace(case)
        answer.splits = await self._cases.splits(answer.id) or await self._cases.splits(
            case.opening_id
        )
        return answer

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

    async def _from_latest_trace(self, case: Case) -> api.Diagnosis:
        """No inquiry has found anything, though a trace that the user took since may."""
        answer = case.new_diagnosis("request", datetime.now(UTC))
        standing = case.inquiries.get("standing")
        if standing is not None:
            return standing.diagnosis
        judged_at = max(filter(None, (each.ended_at for each in case.diagnoses())), default=None)
        found = await self._detective.analyse_latest(case, judged_at or case.started_at)
        if found and found.steps:
            answer.findings = [each for each in found.findings if each.cause != "checkpoint"]
            answer.splits, answer.step_seconds = found.splits, found.step_seconds
        else:
            answer.splits = await self._cases.splits(case.opening_id)
        if answer.findings:
            answer.state = ENDED if case.is_closed else SLOW
        else:
            answer.state = HEALTHY if answer.splits or case.pace.usual else "unknown"
        return answer
