"""The calls that pages make, and what a page does when a service does not answer."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from trimtab import AsyncClient, Tls
from trimtab_core.errors import (
    AccessDeniedError,
    InvalidInputError,
    NotFoundError,
    TrimtabError,
    UnauthenticatedError,
    UnavailableError,
)
from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER, ServiceInfo
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.optimizer import v1 as optimizer

_T = TypeVar("_T")

_MOST_DIAGNOSES = 20
_RUNNING_ANSWER_SECONDS = 15.0
_ENDED_ANSWER_SECONDS = 120.0


class PageClient(AsyncClient):
    """The public client, with `links` for the calls that only pages and the console make."""

    def __init__(
        self,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        headers: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`headers` is asked for further ones before each call."""
        super().__init__(token=token, tls=tls)
        self._further_headers = headers
        self.links = self._links
        self._answers: dict[Hashable, tuple[float, collector.Diagnosis]] = {}

    def _headers(self) -> Mapping[str, str]:
        return self._further_headers()

    async def diagnoses_of(
        self, run: collector.Run, *, with_splits: bool
    ) -> list[collector.Diagnosis]:
        request = collector.ListDiagnosesRequest(
            run.job, run.id, limit=_MOST_DIAGNOSES, without_splits=not with_splits
        )
        with self.links[COLLECTOR].call(collector.DiagnosesStub) as stub:
            return (await stub.list_diagnoses(request)).diagnoses

    async def recent_diagnosis(
        self, run: collector.Run, diagnoses: Sequence[collector.Diagnosis]
    ) -> collector.Diagnosis:
        """Caches `diagnose`, which may analyse a trace: too much for each refresh of each tab."""
        is_traced = bool(run.progress and run.progress.spans)
        key = run.id, run.attempt, run.state, is_traced, *((d.id, d.revision) for d in diagnoses)
        now = time.monotonic()
        self._answers = {k: kept for k, kept in self._answers.items() if kept[0] > now}
        if known := self._answers.get(key):
            return known[1]
        answer = await self.diagnose(run.job)
        seconds = (
            _RUNNING_ANSWER_SECONDS if run.state == RunState.RUNNING else _ENDED_ANSWER_SECONDS
        )
        self._answers[key] = now + seconds, answer
        return answer

    async def job_with_run(self, name: str, run_id: str) -> collector.Job:
        """The job with the run of that id, or with its latest run if the id is empty."""
        if not run_id:
            return await self.job(name)
        with self.links[COLLECTOR].call(collector.JobsStub) as stub:
            latest = await stub.find_job(collector.GetJobRequest(name=name))
            found = await stub.get_job(collector.GetJobRequest(run_id=run_id))
        if found.name != latest.name:
            raise NotFoundError(f"run_id: {run_id} is a run of {found.name}, not of {latest.name}")
        return found

    async def latest_runs(self, job: str, limit: int) -> list[collector.RunRow]:
        with self.links[COLLECTOR].call(collector.JobViewsStub) as stub:
            return (await stub.list_run_rows(collector.ListRunsRequest(job, limit))).rows

    async def charts(self, run_id: str) -> collector.Charts:
        with self.links[COLLECTOR].call(collector.JobViewsStub) as stub:
            return await stub.get_charts(collector.GetChartsRequest(run_id))

    async def importance(self, name: str) -> optimizer.Importance:
        with self.links[OPTIMIZER].call(optimizer.ExperimentViewsStub) as stub:
            return await stub.get_importance(optimizer.NameRequest(name))


class Fetcher:
    """Makes the calls for one page. A service that fails leaves a gap in the page, and no more."""

    def __init__(self, client: PageClient, patience_seconds: float) -> None:
        self._client = client
        self._patience_seconds = patience_seconds
        # What went wrong, by the service's name.
        self.gaps: dict[str, str] = {}

    async def ask(
        self,
        service: ServiceInfo,
        call: Callable[[PageClient], Coroutine[Any, Any, _T]],
        *,
        optional: bool = True,
    ) -> _T | None:
        """Returns None if the service fails, or lacks or withholds what is `optional`."""
        if service.name in self.gaps:
            return None
        try:
            async with asyncio.timeout(self._patience_seconds):
                return await call(self._client)
        except TimeoutError:
            self.gaps.setdefault(service.name, f"{service.name} did not answer in time")
        except UnauthenticatedError:
            raise
        except (NotFoundError, InvalidInputError, AccessDeniedError):
            if not optional:
                raise
        except TrimtabError as error:
            self.gaps.setdefault(service.name, str(error))
        return None

    async def require(
        self, service: ServiceInfo, call: Callable[[PageClient], Coroutine[Any, Any, _T]]
    ) -> _T:
        """Asks for something that the page cannot do without, and raises if there is no answer."""
        answer = await self.ask(service, call, optional=False)
        if answer is None:
            raise UnavailableError(self.gaps[service.name])
        return answer
