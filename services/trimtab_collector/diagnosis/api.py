"""The API and the Prometheus gauge that say why jobs are slow."""

from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily

from trimtab_collector.diagnosis.decisions.answer import what_is_wrong
from trimtab_collector.diagnosis.detector import SlowdownDetector
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller

_DEFAULT_LIMIT = 100
_MAX_LIMIT = 500
_MAX_JOBS_IN_GAUGE = 1000


class DiagnosesApi(api.DiagnosesBase):
    def __init__(self, detector: SlowdownDetector) -> None:
        self._detector = detector
        self._states, self._catalog = detector.states, detector.catalog

    @allow(Access.GUEST, "job")
    async def diagnose(self, message: api.DiagnoseRequest) -> api.Diagnosis:
        job = await self._catalog.find_job(full_name(message.job))
        return await self._detector.diagnose(await self._catalog.latest_run(job))

    @allow(Access.GUEST, "job", scoped=True)
    async def list_diagnoses(self, message: api.ListDiagnosesRequest) -> api.ListDiagnosesReply:
        if not 0 <= message.limit <= _MAX_LIMIT:
            raise InvalidInputError(f"limit: {message.limit} must be from 1 to {_MAX_LIMIT}")
        job = (await self._catalog.find_job(full_name(message.job))).name if message.job else ""
        limit, within = message.limit or _DEFAULT_LIMIT, caller().query("job")
        states = await self._states.newest(
            job=job, run_id=message.run_id, alarmed=message.open_only, limit=limit, within=within
        )
        found = [d for s in states for d in (s.alarms if message.open_only else s.diagnoses())]
        found += await self._detector.growths.newest(
            job=job, run_id=message.run_id, open_only=message.open_only, limit=limit, within=within
        )
        found.sort(key=lambda each: each.noticed_at or datetime.now(UTC), reverse=True)
        if message.run_id and not message.without_splits:
            for diagnosis in found[:limit]:
                diagnosis.splits = await self._states.splits(diagnosis.id)
        return api.ListDiagnosesReply(found[:limit])

    async def slowdown_gauge(self) -> list[GaugeMetricFamily]:
        """The findings of running jobs, as series that end with them."""
        slowdowns: dict[tuple[str, ...], float] = {}
        for state in await self._states.newest(
            alarmed=True, limit=_MAX_JOBS_IN_GAUGE, within=caller().query("job")
        ):
            answer = what_is_wrong(state)
            for finding in answer.findings if answer else ():
                labels = (*state.job.split("/", 1), state.run_id, finding.cause)
                slowdowns.setdefault(labels, finding.slowdown)
        gauge = GaugeMetricFamily(
            "trimtab_job_slowdown",
            "How many times as fast a running job would be without this cause.",
            labels=["namespace", "job_name", "run_id", "cause"],
        )
        for labels, slowdown in slowdowns.items():
            gauge.add_metric(labels, slowdown)
        return [gauge]
