"""Reads a run from the collector, for a master that sends no samples of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from trimtab_brain.compat.dlrover.decisions.collected import nodes_of, samples_of
from trimtab_brain.compat.dlrover.decisions.model import Node, Sample
from trimtab_core.errors import NotFoundError, TrimtabError
from trimtab_core.rpc.link import Link
from trimtab_protos.native.collector import MemberBatch
from trimtab_protos.trimtab.collector import v1 as api

log = logging.getLogger(__name__)

# A plan is given without the collector if need be, so the wait for it is short.
_DEADLINE_SECONDS = 3.0
_WINDOW_SECONDS = 600
# A large run is read over a shorter window, so that members times seconds stays near this.
_MEMBER_SECONDS = 10_000
_SHORTEST_WINDOW_SECONDS = 10


@dataclass(frozen=True)
class LiveRun:
    """Empty if the collector does not know the run, or does not answer."""

    run: api.Run | None = None
    nodes: Sequence[Node] = ()
    samples: Sequence[Sample] = ()


async def live_run(collector: Link, run_id: str, *, with_samples: bool) -> LiveRun:
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            with suppress(NotFoundError), collector.call(_JobsStub) as jobs:
                return await _read_run(jobs, run_id, with_samples)
    except (TrimtabError, TimeoutError) as error:
        log.warning("going on without the collector's view of %s: %r", run_id, error)
    return LiveRun()


class _JobsStub(api.JobsStub):
    def read_native_batches(self, request: api.ReadBatchesRequest) -> AsyncIterator[MemberBatch]:
        """A run has thousands of batches, which betterproto would take seconds to parse."""
        route = "/trimtab.collector.v1.Jobs/ReadBatches"
        return self._unary_stream(route, request, MemberBatch)  # type: ignore[type-var]


async def _read_run(jobs: _JobsStub, run_id: str, with_samples: bool) -> LiveRun:
    run = (await jobs.get_job(api.GetJobRequest(run_id=run_id))).run
    if run is None:
        return LiveRun()
    members = (await jobs.list_members(api.ListMembersRequest(run_id))).members
    nodes = nodes_of(members, run.job)
    if not (with_samples and nodes):
        return LiveRun(run, list(nodes.values()))
    window = max(_SHORTEST_WINDOW_SECONDS, min(_WINDOW_SECONDS, _MEMBER_SECONDS / len(members)))
    request = api.ReadBatchesRequest(
        run_id=run_id,
        since=(run.ended_at or datetime.now(UTC)) - timedelta(seconds=window),
        samples_only=not (run.progress and run.progress.steps),
        without_spans=True,
    )
    batches = [each async for each in jobs.read_native_batches(request)]
    return LiveRun(run, list(nodes.values()), samples_of(batches, nodes))
