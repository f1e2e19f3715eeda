"""Writes spans as one timeline in the Trace Event format, which Perfetto opens."""

import base64
import json
from collections.abc import Iterable
from typing import IO, Any

from trimtab._client.records import TracedSpan
from trimtab_core.files import PROFILES_KEY
from trimtab_core.switches import COMMUNICATION, STEP
from trimtab_protos.native import collector as native


class Timeline:
    """Each rank is a process. Spans are written as they come, so a long trace needs no memory."""

    def __init__(self, output: IO[str], job: str, run_id: str, origin_ns: int) -> None:
        self._output = output
        self._origin_ns = origin_ns
        self._tracks: dict[tuple[int, str], int] = {}
        self._threads: dict[int, dict[int, int]] = {}
        self._lane_ends: dict[tuple[int, bool], list[int]] = {}
        self._separator = ""
        self.spans = 0
        about = {"job": job, "run_id": run_id, "origin_unix_ns": str(origin_ns)}
        output.write(f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[')

    @property
    def ranks(self) -> list[int]:
        return sorted(self._threads)

    def add(self, span: TracedSpan) -> None:
        pid = span.rank
        if span.rank not in self._threads:
            self._threads[span.rank] = {}
            self._describe("process_name", pid, 0, name=f"rank {span.rank} ({span.host})")
            self._describe("process_sort_index", pid, 0, sort_index=span.rank)
        arguments: dict[str, Any] = {"rank": span.rank, "step": span.step, "attempt": span.attempt}
        if span.elements:
            arguments |= {"group": span.group, "dtype": span.data_type, "elements": span.elements}
        self._write(
            name=f"step {span.step}" if span.switch == STEP else span.name,
            cat=span.switch,
            ph="X",
            pid=pid,
            tid=self._track(pid, self._track_name(span)),
            ts=(span.start_ns - self._origin_ns) / 1000,
            dur=span.duration_ns / 1000,
            args=arguments,
        )
        self.spans += 1

    def finish(self, profiles: Iterable[native.Profile] = ()) -> None:
        """The profiles go last, where viewers pass over them and `diagnose --file` finds them."""
        encoded = [base64.b64encode(each.SerializeToString()).decode() for each in profiles]
        self._output.write(f'\n],"{PROFILES_KEY}":{json.dumps(encoded)}}}\n')

    def _track_name(self, span: TracedSpan) -> str:
        prefix = "GPU " if span.device else ""
        if span.switch != COMMUNICATION:
            threads = self._threads[span.rank]
            return f"{prefix}thread {threads.setdefault(span.thread, len(threads) + 1)}"
        # Spans on a track must nest, and asynchronous collectives overlap: each gets a free lane.
        ends = self._lane_ends.setdefault((span.rank, span.device), [])
        lane = next((n for n, end in enumerate(ends) if end <= span.start_ns), len(ends))
        ends[lane : lane + 1] = [span.start_ns + span.duration_ns]
        return f"{prefix}communication {lane + 1}"

    def _track(self, pid: int, name: str) -> int:
        if (pid, name) not in self._tracks:
            # Above any pid, since Perfetto takes a thread with its process's id for the main one.
            tid = self._tracks[pid, name] = 2**21 + len(self._tracks)
            self._describe("thread_name", pid, tid, name=name)
        return self._tracks[pid, name]

    def _describe(self, what: str, pid: int, tid: int, **arguments: object) -> None:
        self._write(name=what, ph="M", pid=pid, tid=tid, args=arguments)

    def _write(self, **event: object) -> None:
        self._output.write(f"{self._separator}\n{json.dumps(event, separators=(',', ':'))}")
        self._separator = ","
