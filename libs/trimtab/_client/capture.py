"""Agrees on steps that no rank has reached, asks for them, and brings the traces back."""

import asyncio
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trimtab._client.base import AsyncBase
from trimtab._client.switches import WAIT_SECONDS, caller
from trimtab_core.errors import WrongStateError
from trimtab_core.files import CAPTURE_TOO_LARGE, MAX_CAPTURE_BYTES
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_core.rpc.link import Link
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.switch import v1 as switch

# A rank's last report is up to two seconds old, and the request takes time to reach it.
_FIRST_LEAD_SECONDS = 3.0
_TRIES = 4
_POLL_SECONDS = 0.2
# The collector reads every rank to answer.
_POLLS_PER_LOOK_AT_THE_RUN = 10
_GZIP = 16 + zlib.MAX_WBITS
_PIECE_BYTES = 2**20
_DAMAGED = "sent a trace that is cut short or damaged"


@dataclass
class CaptureResult:
    first_step: int
    steps: int
    # By rank: where its trace is, or why there is none.
    files: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


class AsyncCaptures(AsyncBase):
    async def capture(
        self,
        job: str,
        folder: str | os.PathLike[str],
        *,
        steps: int = 3,
        ranks: Iterable[int] = (),
        timeout: float = 600,
    ) -> CaptureResult:
        """Run torch.profiler over the same steps on these ranks, or all, and save their traces."""
        link, chosen = self._links[COLLECTOR], sorted(set(ranks))
        deadline = time.monotonic() + timeout
        for attempt in range(_TRIES):
            first_step = await _step_ahead(link, job, _FIRST_LEAD_SECONDS * 2**attempt)
            request = switch.StartCaptureRequest(
                job, chosen, first_step, steps, caller(), WAIT_SECONDS
            )
            with self._links[SWITCH].call(switch.TraceSwitchesStub) as service:
                status = await service.start_capture(request)
            if not status.connected_ranks:
                raise WrongStateError(
                    f"no rank of {job} is connected; a capture needs a running job that uses the "
                    "SDK or `trimtab run`"
                )
            assert status.state is not None
            assert status.state.capture is not None
            expected = {*status.applied_ranks, *status.unanswered_ranks}
            absent = expected.difference(status.connected_ranks)
            result = CaptureResult(
                first_step, steps, errors=dict.fromkeys(absent, "is not connected")
            )
            download = _Download(link, status.state.capture, Path(folder), result)
            await download.until_complete(expected, deadline)
            if not download.was_too_late:
                break
            await asyncio.sleep(_FIRST_LEAD_SECONDS)  # For a newer report of the ranks' steps.
        return result


async def _step_ahead(link: Link, job: str, seconds: float) -> int:
    with link.call(collector.JobsStub) as jobs:
        run_id = (await jobs.find_job(collector.GetJobRequest(name=job))).id
        members = (await jobs.list_members(collector.ListMembersRequest(run_id))).members
    ahead = [1]
    for counters in (member.counters for member in members if member.counters):
        if counters.stepping_seconds:
            steps_per_second = counters.steps / counters.stepping_seconds
            ahead.append(counters.last_step + 1 + math.ceil(steps_per_second * seconds))
    return max(ahead)


@dataclass
class _Download:
    link: Link
    capture: switch.Capture
    folder: Path
    result: CaptureResult
    files: dict[int, "_Unpacking"] = field(default_factory=dict)
    was_too_late: bool = False

    async def until_complete(self, expected: set[int], deadline: float) -> None:
        for poll in itertools.count():
            is_late = time.monotonic() > deadline
            # Asked first, so that what a rank sent just before the end is still fetched.
            looks = is_late or poll % _POLLS_PER_LOOK_AT_THE_RUN == 0
            has_ended = looks and await self._run_has_ended()
            await self._fetch()
            waiting = expected - self._settled()
            if not waiting:
                return
            if self.was_too_late or has_ended or is_late:
                reason = "ended first" if has_ended else "has not sent its trace in time"
                self.result.errors |= dict.fromkeys(waiting, reason)
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _settled(self) -> set[int]:
        return {*self.result.files, *self.result.errors}

    async def _run_has_ended(self) -> bool:
        with self.link.call(collector.JobsStub) as jobs:
            job = await jobs.get_job(collector.GetJobRequest(run_id=self.capture.run_id))
        return job.state != RunState.RUNNING

    async def _fetch(self) -> None:
        request = collector.ReadCaptureRequest(self.capture.id, sorted(self._settled()))
        with self.link.call(collector.JobsStub, timeout=None) as jobs:
            async for chunk in jobs.read_capture(request):
                if chunk.error:
                    self.result.errors[chunk.rank] = chunk.error
                    self.was_too_late |= chunk.too_late
                    continue
                if chunk.index == 0:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    file = self.folder / f"rank-{chunk.rank}.pt.trace.json"
                    self.files[chunk.rank] = _Unpacking(file)
                if chunk.rank not in self.result.errors:
                    self._save(chunk)

    def _save(self, chunk: collector.CaptureChunk) -> None:
        if (unpacking := self.files.get(chunk.rank)) is None:
            self.result.errors[chunk.rank] = "sent its trace without the start"
        elif problem := unpacking.add(chunk.data, is_last=chunk.last):
            unpacking.file.unlink()
            self.result.errors[chunk.rank] = problem
        elif chunk.last:
            self.result.files[chunk.rank] = str(unpacking.file)


class _Unpacking:
    """Unzips into a file, a bounded piece at a time."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._unzip = zlib.decompressobj(_GZIP)
        file.write_bytes(b"")

    def add(self, data: bytes, *, is_last: bool) -> str:
        """Returns the problem, if there is one."""
        try:
            with self.file.open("ab") as output:
                while piece := self._unzip.decompress(data, _PIECE_BYTES):
                    output.write(piece)
                    if output.tell() > MAX_CAPTURE_BYTES:
                        return CAPTURE_TOO_LARGE
                    data = self._unzip.unconsumed_tail
        except zlib.error:
            return _DAMAGED
        return _DAMAGED if is_last and not self._unzip.eof else ""
