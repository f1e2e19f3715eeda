"""A data-parallel job of any number of ranks, simulated in one process and in real time.

Every switch is on. Each rank reports as the SDK does: what has gathered, two seconds after its
last report was acknowledged.
"""

import asyncio
import time
import uuid
from typing import Any

import numpy as np

from trimtab_core import switches
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

COLLECTIVES = 36
SPANS_PER_STEP = COLLECTIVES + 4
STEP_SECONDS = 0.05
_REPORT_SECONDS = 2.0
# In nanoseconds, from their shares of a step.
_LOADING, _FORWARD, _BACKWARD, _TRANSFER, _FAULT = (
    round(share * STEP_SECONDS * 1e9) for share in (0.03, 0.3, 0.56, 0.0025, 0.3)
)
_JITTER = 0.015
_LABELS = (
    {"switch": switches.DATA_LOADER, "name": "dataloader"},
    {"switch": switches.STEP, "name": "step"},
    {"switch": switches.FORWARD, "name": "forward"},
    {"switch": switches.FORWARD, "name": "backward"},
    {"switch": switches.COMMUNICATION, "name": "all_reduce"},
)


class SimulatedJob:
    """From `fault_seconds` on, the last rank computes for 30% of a step longer."""

    def __init__(self, name: str, ranks: int, *, fault_seconds: float, seconds: float) -> None:
        self.name, self.run_id, self.culprit = name, str(uuid.uuid4()), ranks - 1
        self.acknowledged_spans = 0
        self.report_seconds: list[float] = []
        self._members = [str(uuid.uuid4()) for _ in range(ranks)]
        self._random = np.random.default_rng(0)
        planned = np.arange(round(seconds / STEP_SECONDS)) * STEP_SECONDS
        self._extra = np.where(planned >= fault_seconds, _FAULT, 0)
        # Step N runs from edge N - 1 to edge N.
        self._edges = np.cumsum([0, *(round(STEP_SECONDS * 1e9) + self._extra)])
        self._began_ns = 0

    async def join(self, reports: Any) -> None:
        async def join(rank: int, member_id: str) -> None:
            member = api.Member(member_id, rank, owner=True, host=f"node-{rank // 8}")
            await reports.join(api.JoinRequest(self.name, self.run_id, member))

        for first in range(0, len(self._members), 64):
            await asyncio.gather(*map(join, range(first, first + 64), self._members[first:]))

    async def train(self, reports: Any) -> None:
        self._began_ns = time.time_ns()
        await asyncio.gather(*(self._train(reports, rank) for rank in range(len(self._members))))

    async def _train(self, reports: Any, rank: int) -> None:
        sent = sequence = 0
        await asyncio.sleep(_REPORT_SECONDS * rank / len(self._members))
        while sent < len(self._extra):
            await asyncio.sleep(_REPORT_SECONDS)
            done = int(self._edges.searchsorted(time.time_ns() - self._began_ns)) - 1
            sequence += 1
            report, sent = self._report(rank, sequence, sent, done), done
            started = time.perf_counter()
            await reports.report(report)
            self.report_seconds.append(time.perf_counter() - started)
            self.acknowledged_spans += len(report.batch.spans.label)

    def _report(self, rank: int, sequence: int, after: int, last: int) -> native.ReportRequest:
        numbers = np.arange(after + 1, last + 1)
        starts, ends = self._edges[after:last], self._edges[after + 1 : last + 1]
        stepping = starts + _LOADING
        jitter = self._random.uniform(1 - _JITTER, 1 + _JITTER, (2, len(numbers)))
        forward, backward = (jitter * [[_FORWARD], [_BACKWARD]]).astype(np.int64)
        if rank == self.culprit:
            backward += self._extra[after:last]
        # The first collective holds the wait for the slowest rank.
        call_ends = ends[:, None] - _TRANSFER * np.arange(COLLECTIVES)[::-1]
        computed = stepping + forward + backward
        span_starts = np.column_stack(
            (starts, stepping, stepping, stepping + forward, computed, call_ends[:, :-1])
        )
        span_ends = np.column_stack((stepping, ends, stepping + forward, computed, call_ends))

        report = native.ReportRequest(member_id=self._members[rank], sequence=sequence)
        report.batch.clock_offset_ns = self._began_ns
        steps, spans = report.batch.steps, report.batch.spans
        steps.number.extend(numbers.tolist())
        steps.start_ns.extend(stepping.tolist())
        steps.duration_ns.extend((ends - stepping).tolist())
        for label in _LABELS:
            spans.labels.add(**label)
        spans.label.extend([0, 1, 2, 3, *[4] * COLLECTIVES] * len(numbers))
        spans.step.extend(numbers.repeat(SPANS_PER_STEP).tolist())
        spans.start_ns.extend(span_starts.ravel().tolist())
        spans.duration_ns.extend((span_ends - span_starts).ravel().tolist())
        spans.thread.extend([1] * span_starts.size)
        counters, traced = report.counters, report.status.traced
        counters.steps = counters.last_step = traced.last = last
        counters.spans = last * SPANS_PER_STEP
        counters.stepping_seconds = self._edges[last] / 1e9
        traced.first, traced.end_ns = 1, int(self._edges[last])
        return report

    @property
    def fault_time(self) -> float:
        return float(self._began_ns + self._edges[np.argmax(self._extra)]) / 1e9
