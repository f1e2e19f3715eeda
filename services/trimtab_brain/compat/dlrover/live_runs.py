"""What brain-service asks of the collector. It answers without it, so deadlines are short."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from trimtab_brain.compat.dlrover.decisions.collected import nodes_of, samples_of
from trimtab_brain.compat.dlrover.decisions.model import Node, Sample
from trimtab_core.errors import NotFoundError, TrimtabError, UnavailableError
from trimtab_core.messages import NativeMessage, native
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as api

log = logging.getLogger(__name__)

_DEADLINE_SECONDS = 3.0
_LATEST_RUNS = 10
_WINDOW_SECONDS = 600
# A large run is read over a shorter time, to keep to about this many seconds of its members'.
_MEMBER_SECONDS = 10_000
_SHORTEST_WINDOW_SECONDS = 10


@dataclass(frozen=True)
class LiveRun:
    run: api.Run
    nodes: Sequence[Node]
    samples: Sequence[Sample]


class Collector:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def latest_runs(self, job: str) -> list[api.Run]:
        """Newest first. Raises only `NotFoundError` and `UnavailableError`."""
        try:
            with self._link.call(api.JobsStub, timeout=_DEADLINE_SECONDS) as jobs:
                return (await jobs.list_runs(api.ListRunsRequest(job, _LATEST_RUNS))).runs
        except (NotFoundError, UnavailableError):
            raise
        except TrimtabError as error:
            raise UnavailableError(f"the collector refused: {error}") from error

    async def live_run(self, run_id: str, *, with_samples: bool) -> LiveRun | None:
        """None if the collector does not know the run, or does not answer."""
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                with self._link.call(_JobsStub) as jobs:
                    return await _read_run(jobs, run_id, with_samples)
        except NotFoundError:
            return None
        except (TrimtabError, TimeoutError) as error:
            log.warning("going on without the collector's view of %s: %r", run_id, error)
            return None


class _JobsStub(api.JobsStub):
    def read_native_batches(self, request: api.ReadBatchesRequest) -> AsyncIterator[NativeMessage]:
        """There are thousands, and the generated classes would take seconds to parse them."""
        route = "/trimtab.collector.v1.Jobs/ReadBatches"
        return self._unary_stream(route, request, native(api.MemberBatch))


async def _read_run(jobs: _JobsStub, run_id: str, with_samples: bool) -> LiveRun | None:
    run = (await jobs.get_job(api.GetJobRequest(run_id=run_id))).run
    if run is None:
        return None
    members = (await jobs.list_members(api.ListMembersRequest(run_id))).members
    nodes = nodes_of(members, run.job)
    if not (with_samples and nodes):
        return LiveRun(run, list(nodes.values()), [])
    window = max(_SHORTEST_WINDOW_SECONDS, min(_WINDOW_SECONDS, _MEMBER_SECONDS / len(members)))
    request = api.ReadBatchesRequest(
        run_id=run_id,
        since=(run.ended_at or datetime.now(UTC)) - timedelta(seconds=window),
        samples_only=not (run.progress and run.progress.steps),
        without_spans=True,
    )
    batches = [each async for each in jobs.read_native_batches(request)]
    return LiveRun(run, list(nodes.values()), samples_of(batches, nodes))
