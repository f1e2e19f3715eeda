"""Why jobs are slow."""

from trimtab._client.base import AsyncBase
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api


class AsyncDiagnoses(AsyncBase):
    async def diagnose(self, job: str) -> api.Diagnosis:
        """Why the job's latest run is slow, or was. It has no findings if the run is healthy."""
        with self._links[COLLECTOR].call(api.DiagnosesStub, timeout=60) as collector:
            return await collector.diagnose(api.DiagnoseRequest(job=job))

    async def diagnoses(
        self, job: str = "", *, run_id: str = "", open_only: bool = False, limit: int = 100
    ) -> list[api.Diagnosis]:
        """The diagnoses of one job, or of all, newest first."""
        request = api.ListDiagnosesRequest(job, run_id, open_only, limit)
        with self._links[COLLECTOR].call(api.DiagnosesStub) as collector:
            return (await collector.list_diagnoses(request)).diagnoses
