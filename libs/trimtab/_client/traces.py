"""What was traced: steps, spans, and a timeline of all ranks."""

import gzip
import json
import os
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from trimtab._client.base import AsyncBase
from trimtab._client.records import StepTime, TracedSpan, spans_in, steps_in
from trimtab._client.speedscope import for_speedscope
from trimtab._client.timeline import Timeline
from trimtab_core.errors import NotFoundError, WrongStateError
from trimtab_core.files import SPEEDSCOPE_SUFFIX
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

# A margin before the job's first moment, since Perfetto drops events with a negative time.
_ORIGIN_MARGIN_SECONDS = 1


@dataclass(frozen=True)
class ExportResult:
    file: str
    run_id: str
    ranks: list[int]
    spans: int
    # The sampled stacks, for speedscope. Empty if there are none.
    profile_file: str = ""


class AsyncTraces(AsyncBase):
    async def steps(self, job: str, *, run_id: str | None = None) -> AsyncGenerator[StepTime, None]:
        """Every rank's step times, for the latest run or the one named."""
        found = await self._find_run(job, run_id)
        async for batch in self._batches(api.ReadBatchesRequest(found.id, without_spans=True)):
            for step in steps_in(batch):
                yield step

    async def spans(
        self, job: str, *, run_id: str | None = None
    ) -> AsyncGenerator[TracedSpan, None]:
        """Every rank's spans, for the latest run or the one named."""
        found = await self._find_run(job, run_id)
        async for batch in self._batches(api.ReadBatchesRequest(found.id)):
            for span in spans_in(batch):
                yield span

    async def export_trace(
        self, job: str, file: str | os.PathLike[str], *, run_id: str | None = None
    ) -> ExportResult:
        """Write a run's spans as one timeline for Perfetto; gzipped if the name ends in `.gz`.

        Its sampled stacks go beside that, as NAME.speedscope.json.
        """
        found = await self._find_run(job, run_id)
        assert found.created_at is not None
        origin_ns = (int(found.created_at.timestamp()) - _ORIGIN_MARGIN_SECONDS) * 10**9
        with self._links[COLLECTOR].call(api.JobsStub, timeout=None) as collector:
            stored = collector.read_profiles(api.ReadProfilesRequest(found.id))
            profiles = [native.Profile.FromString(bytes(each)) async for each in stored]
        target = Path(file)
        # A failure must not leave half a file in place of a good one. A device has no place.
        in_place = target.exists() and not target.is_file()
        draft = target if in_place else target.with_name(f".{target.name}.part")
        try:
            with gzip.open(draft, "wt") if target.suffix == ".gz" else draft.open("w") as output:
                timeline = Timeline(output, found.name, found.id, origin_ns)
                async for span in self.spans(found.name, run_id=found.id):
                    timeline.add(span)
                timeline.finish(profiles)
            if not (timeline.spans or profiles):
                raise WrongStateError(
                    f"this run of {found.name} has no spans; `trimtab trace on {found.name}` "
                    "records them"
                )
            if not in_place:
                draft.replace(target)
        finally:
            if not in_place:
                draft.unlink(missing_ok=True)
        beside = ""
        if not in_place and any(each.stack_frame for each in profiles):
            stem = target.name.removesuffix(".gz").removesuffix(".json")
            beside = str(target.with_name(f"{stem}{SPEEDSCOPE_SUFFIX}"))
            Path(beside).write_text(json.dumps(for_speedscope(found.name, profiles)))
        ranks = sorted({*timeline.ranks, *(each.rank for each in profiles)})
        return ExportResult(str(target), found.id, ranks, timeline.spans, beside)

    async def _find_run(self, job: str, run_id: str | None) -> api.Job:
        with self._links[COLLECTOR].call(api.JobsStub) as collector:
            latest = await collector.find_job(api.GetJobRequest(name=job))
            if run_id is None:
                return latest
            found = await collector.find_job(api.GetJobRequest(run_id=run_id))
        if found.name != latest.name:
            raise NotFoundError(f"run_id: {run_id} is a run of {found.name}, not of {latest.name}")
        return found

    async def _batches(
        self, wanted: api.ReadBatchesRequest
    ) -> AsyncGenerator[api.MemberBatch, None]:
        with self._links[COLLECTOR].call(api.JobsStub, timeout=None) as collector:
            async for batch in collector.read_batches(wanted):
                yield batch
