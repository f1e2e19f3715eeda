"""The console's client of the four services."""

from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from typing import Any

from trimtab_core.errors import (
    UnavailableError,
)
from trimtab_core.rpc.discovery import COLLECTOR, OPTIMIZER, SERVICES, SWITCH, ServiceInfo
from trimtab_present.pages.client import PageClient
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.operations import v1 as operations
from trimtab_protos.trimtab.optimizer import v1 as optimizer
from trimtab_protos.trimtab.switch import v1 as switch

_ACKNOWLEDGEMENT_SECONDS = 1.0
_APPLY_SECONDS = 120.0
_TIMES = ("started_at", "ended_at")


class _SearchStub(collector.JobViewsStub):
    """Has the C runtime read the reply, so that a full page costs little more than one row."""

    async def search(self, request: collector.SearchJobsRequest) -> collector.RunRows:
        route = "/trimtab.collector.v1.JobViews/SearchJobs"
        reply_type: Any = native.RunRows
        reply: native.RunRows = await self._unary_unary(route, request, reply_type)
        return collector.RunRows([_row_of(row) for row in reply.rows], reply.next_page_token)


def _row_of(row: native.RunRow) -> collector.RunRow:
    fields = {field.name: value for field, value in row.ListFields()}
    times = {name: fields[name].ToDatetime(UTC) for name in _TIMES if name in fields}
    return collector.RunRow(**fields | times)


class Backend(PageClient):
    """Adds the calls behind the console's lists, forms, downloads and sessions."""

    async def check(self, service: ServiceInfo) -> int:
        """Raises unless the service and its store answer. Returns its count of dead letters."""
        with self.links[service].call(operations.OperationsStub) as stub:
            return len((await stub.list_dead_letters()).dead_letters)

    async def search_jobs(
        self,
        text: str = "",
        only: str = "",
        *,
        since: datetime | None = None,
        size: int = 0,
        after: str = "",
    ) -> collector.RunRows:
        request = collector.SearchJobsRequest(text, only, since, size, after)
        with self.links[COLLECTOR].call(_SearchStub) as stub:
            return await stub.search(request)

    async def capture_chunks(self, capture_id: str) -> AsyncGenerator[collector.CaptureChunk, None]:
        with self.links[COLLECTOR].call(collector.JobsStub, timeout=None) as stub:
            async for chunk in stub.read_capture(collector.ReadCaptureRequest(capture_id)):
                yield chunk

    async def flip(self, job: str, names: list[str], *, on: bool) -> None:
        request = switch.SetSwitchesRequest(
            job, names, on, changed_by="console", wait_seconds=_ACKNOWLEDGEMENT_SECONDS
        )
        with self.links[SWITCH].call(switch.TraceSwitchesStub) as stub:
            await stub.set_switches(request)

    async def was_spent(self, pass_id: str, seconds: float, *, spend: bool = False) -> bool:
        with self.links[SWITCH].call(switch.PassesStub, timeout=seconds) as stub:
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
        with self.links[OPTIMIZER].call(optimizer.ExperimentViewsStub) as stub:
            return await stub.search_experiments(request)

    async def start(self, request: optimizer.TuneRequest | optimizer.ApplyRequest) -> list[str]:
        """Returns the names of what started. The SDK's calls would pass on our own environment."""
        link = self.links[OPTIMIZER]
        with link.call(optimizer.ExperimentsStub, timeout=_APPLY_SECONDS) as stub:
            if isinstance(request, optimizer.TuneRequest):
                return [(await stub.tune(request)).name]
            return [each.name for each in (await stub.apply(request)).experiments]

    async def feed(self, request: operations.FollowEventsRequest) -> AsyncGenerator[str, None]:
        """Follows events through whichever service answers. They may repeat if that changes."""
        for service in SERVICES:
            try:
                with self.links[service].call(operations.OperationsStub, timeout=None) as stub:
                    async for event in stub.follow_events(request):
                        yield event.json
                return
            except UnavailableError:
                if service is SERVICES[-1]:
                    raise
