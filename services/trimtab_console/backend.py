"""The console's client of the four services, and what a page does when one does not answer."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Hashable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import betterproto2

from trimtab._client import AsyncClient
from trimtab_console.runs import RunRow, RunRows
from trimtab_core.errors import (
    InvalidInputError,
    NotFoundError,
    TrimtabError,
    UnavailableError,
)
from trimtab_core.messages import native
from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER, SERVICES, SWITCH, ServiceInfo
from trimtab_core.tls import Tls
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.operations import v1 as operations
from trimtab_protos.trimtab.optimizer import v1 as optimizer
from trimtab_protos.trimtab.switch import v1 as switch

_T = TypeVar("_T")

_ACKNOWLEDGEMENT_SECONDS = 1.0
_APPLY_SECONDS = 120.0
_INQUIRIES = 20
_RUNNING_ANSWER_SECONDS = 15.0
_ENDED_ANSWER_SECONDS = 120.0


class _RowsStub(collector.JobViewsStub):
    """Has the C runtime read the reply, so that a full page costs little more than one row."""

    async def rows(self, method: str, request: betterproto2.Message) -> RunRows:
        route = f"/trimtab.collector.v1.JobViews/{method}"
        reply = await self._unary_unary(route, request, native(collector.RunRows))
        return RunRows([RunRow.of_message(row) for row in reply.rows], reply.next_page_token)


class Backend(AsyncClient):
    """The public client, and the calls that only pages make."""

    def __init__(self, *, token: str | None = None, tls: Tls | None = None) -> None:
        super().__init__(token=token, tls=tls)
        self._answers: dict[Hashable, tuple[float, collector.Diagnosis]] = {}

    async def inquiries(
        self, run: collector.Run, *, with_splits: bool
    ) -> list[collector.Diagnosis]:
        request = collector.ListDiagnosesRequest(
            run.job, run.id, limit=_INQUIRIES, without_splits=not with_splits
        )
        with self._links[COLLECTOR].call(collector.DiagnosesStub) as stub:
            return (await stub.list_diagnoses(request)).diagnoses

    async def recent_diagnosis(
        self, run: collector.Run, inquiries: Sequence[collector.Diagnosis]
    ) -> collector.Diagnosis:
        """`diagnose` may analyse a trace, which is too much for every refresh of every tab."""
        is_traced = bool(run.progress and run.progress.spans)
        key = run.id, run.attempt, run.state, is_traced, *((d.id, d.revision) for d in inquiries)
        now = time.monotonic()
        self._answers = {k: kept for k, kept in self._answers.items() if kept[0] > now}
        if known := self._answers.get(key):
            return known[1]
        answer = await self.diagnose(run.job)
        seconds = _RUNNING_ANSWER_SECONDS if run.state == "running" else _ENDED_ANSWER_SECONDS
        self._answers[key] = now + seconds, answer
        return answer

    async def check(self, service: ServiceInfo) -> int:
        """Raises unless the service and its store answer. Returns its count of dead letters."""
        with self._links[service].call(operations.OperationsStub) as stub:
            return len((await stub.list_dead_letters()).dead_letters)

    async def search_jobs(
        self,
        text: str = "",
        only: str = "",
        *,
        since: datetime | None = None,
        size: int = 0,
        after: str = "",
    ) -> RunRows:
        request = collector.SearchJobsRequest(text, only, since, size, after)
        with self._links[COLLECTOR].call(_RowsStub) as stub:
            return await stub.rows("SearchJobs", request)

    async def job_with_run(self, name: str, run_id: str) -> collector.Job:
        """With that run, or without an id its latest."""
        if not run_id:
            return await self.job(name)
        await self._find_run(name, run_id)
        with self._links[COLLECTOR].call(collector.JobsStub) as stub:
            return await stub.get_job(collector.GetJobRequest(run_id=run_id))

    async def latest_runs(self, job: str, limit: int) -> list[RunRow]:
        with self._links[COLLECTOR].call(_RowsStub) as stub:
            return (await stub.rows("ListRunRows", collector.ListRunsRequest(job, limit))).rows

    async def charts(self, run_id: str) -> collector.Charts:
        with self._links[COLLECTOR].call(collector.JobViewsStub) as stub:
            return await stub.get_charts(collector.GetChartsRequest(run_id))

    async def capture_chunks(self, capture_id: str) -> AsyncGenerator[collector.CaptureChunk, None]:
        with self._links[COLLECTOR].call(collector.JobsStub, timeout=None) as stub:
            async for chunk in stub.read_capture(collector.ReadCaptureRequest(capture_id)):
                yield chunk

    async def flip(self, job: str, names: list[str], *, on: bool) -> None:
        request = switch.SetSwitchesRequest(
            job, names, on, changed_by="console", wait_seconds=_ACKNOWLEDGEMENT_SECONDS
        )
        with self._links[SWITCH].call(switch.TraceSwitchesStub) as stub:
            await stub.set_switches(request)

    async def was_spent(self, pass_id: str, seconds: float, *, spend: bool = False) -> bool:
        with self._links[SWITCH].call(switch.PassesStub, timeout=seconds) as stub:
            return (await (stub.spend_pass if spend else stub.get_pass)(switch.Pass(pass_id))).spent

    async def search_experiments(
        self,
        text: str,
        *only: str,
        since: datetime | None = None,
        size: int = 0,
        after: str = "",
    ) -> optimizer.ListExperimentsReply:
        request = optimizer.SearchExperimentsRequest(
            text, [*filter(None, only)], since, size, after
        )
        with self._links[OPTIMIZER].call(optimizer.ExperimentViewsStub) as stub:
            return await stub.search_experiments(request)

    async def importance(self, name: str) -> optimizer.Importance:
        with self._links[OPTIMIZER].call(optimizer.ExperimentViewsStub) as stub:
            return await stub.get_importance(optimizer.NameRequest(name))

    async def start(self, request: optimizer.TuneRequest | optimizer.ApplyRequest) -> list[str]:
        """The names of what started. `tune` and `apply` would pass on our own environment."""
        link = self._links[OPTIMIZER]
        with link.call(optimizer.ExperimentsStub, timeout=_APPLY_SECONDS) as stub:
            if isinstance(request, optimizer.TuneRequest):
                return [(await stub.tune(request)).name]
            return [each.name for each in (await stub.apply(request)).experiments]

    async def feed(self, request: operations.FollowEventsRequest) -> AsyncGenerator[str, None]:
        """Through whichever service answers. After a change of service, events may repeat."""
        for service in SERVICES:
            try:
                with self._links[service].call(operations.OperationsStub, timeout=None) as stub:
                    async for event in stub.follow_events(request):
                        yield event.json
                return
            except UnavailableError:
                if service is SERVICES[-1]:
                    raise


class Inquiry:
    """The calls for one page. A service that fails leaves a gap in the page, and no more."""

    def __init__(self, backend: Backend, patience_seconds: float) -> None:
        self.backend = backend
        self._patience_seconds = patience_seconds
        # What went wrong, by the service's name.
        self.gaps: dict[str, str] = {}

    async def ask(
        self,
        service: ServiceInfo,
        call: Callable[[Backend], Coroutine[Any, Any, _T]],
        *,
        optional: bool = True,
    ) -> _T | None:
        """None if the service fails, or has nothing to say about something `optional`."""
        if service.name in self.gaps:
            return None
        try:
            try:
                async with asyncio.timeout(self._patience_seconds):
                    return await call(self.backend)
            except TimeoutError:
                raise UnavailableError(f"{service.name} did not answer in time") from None
        except (NotFoundError, InvalidInputError):
            if not optional:
                raise
        except TrimtabError as error:
            self.gaps.setdefault(service.name, str(error))
        return None

    async def require(
        self, service: ServiceInfo, call: Callable[[Backend], Coroutine[Any, Any, _T]]
    ) -> _T:
        """For what a page cannot do without."""
        answer = await self.ask(service, call, optional=False)
        if answer is None:
            raise UnavailableError(self.gaps[service.name])
        return answer
