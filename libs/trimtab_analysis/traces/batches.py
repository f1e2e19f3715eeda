"""Builds a trace from the batches that ranks have reported."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf

import numpy as np

from trimtab.probe.cuda import OVERLAPPED
from trimtab_analysis import arrays
from trimtab_analysis.traces.spans import CHECKPOINT, STEP, Label, Spans, lay_out
from trimtab_analysis.traces.trace import Trace
from trimtab_core import switches
from trimtab_protos.native import collector as native

_SECOND_NS = 1e9
_UNKNOWN_THREAD = -1


def sdk_label(name: str, is_collective: bool, group: str = "") -> Label:
    # A collective on a stream of its own is hidden by design, so it takes none of a step's time.
    is_collective &= not name.endswith(OVERLAPPED)
    return Label(name, is_collective, group, overlaps=name == "ddp_all_reduce")


class _Table:
    """Rows of label, rank, step, start, duration and thread, for the steps from `low` to `high`."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = low, high
        self._parts = [np.empty((6, 0), np.int64)]

    def add(self, rank: int, labels: Sequence[int], *columns: Sequence[int]) -> None:
        """`columns` are the index into `labels`, then the step, start, duration and thread."""
        steps = np.array(columns[1][:], np.int64)
        wanted = np.flatnonzero((self._low <= steps) & (steps <= self._high))
        if len(wanted):
            # Converts only the wanted rows, since each one is copied through a Python number.
            rows = np.array([each[wanted[0] : wanted[-1] + 1] for each in columns], np.int64)
            label = np.array(labels)[rows[0]]
            self._parts.append(np.vstack((label, np.full_like(label, rank), rows[1:])))

    def add_steps(self, steps: native.Steps, label: int, rank: int) -> None:
        if count := len(steps.number):
            times = steps.number, steps.start_ns, steps.duration_ns
            self.add(rank, [label], [0] * count, *times, [_UNKNOWN_THREAD] * count)

    def add_spans(self, spans: native.Spans, labels: Sequence[int], rank: int) -> None:
        threads = spans.thread or [_UNKNOWN_THREAD] * len(spans.label)
        self.add(rank, labels, spans.label, spans.step, spans.start_ns, spans.duration_ns, threads)

    def take(self) -> arrays.Ints:
        parts, self._parts = self._parts, []
        return np.concatenate(parts, axis=1)


def trace_from_batches(
    batches: Iterable[native.MemberBatch], *, first_step: float = -inf, last_step: float = inf
) -> Trace:
    """The traced steps in one attempt's `MemberBatch` messages. Both limits are included."""
    labels = {Label(STEP): 0, Label(CHECKPOINT): 1}
    # With a step to spare at each end, which shows whether tracing began or ended there.
    traced, always = _Table(first_step - 1, last_step + 1), _Table(first_step - 1, last_step + 1)
    samples: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for member in batches:
        if not member.HasField("rank"):
            continue
        batch, rank = member.batch, member.rank
        numbers = [
            labels.setdefault(
                sdk_label(each.name, each.switch == switches.COMMUNICATION, each.group), len(labels)
            )
            for each in batch.spans.labels
        ]
        traced.add_spans(batch.spans, numbers, rank)
        always.add_steps(batch.steps, 0, rank)
        always.add_steps(batch.checkpoints, 1, rank)
        samples[rank] += zip(batch.scheduling.time_ns, batch.scheduling.waiting_ns, strict=False)

    table = _completed(traced.take(), always.take())
    table = table[:, (first_step <= table[2]) & (table[2] <= last_step)]
    label, ranks, step, start, duration, thread = table
    run_queue = {}
    for rank, pairs in samples.items():
        if len(pairs) > 1:
            times, waits = np.array(sorted(pairs)).T / _SECOND_NS
            run_queue[rank] = times, waits
    seconds = start / _SECOND_NS, duration / _SECOND_NS
    return lay_out(Spans(list(labels), label, ranks, step, *seconds, thread, run_queue))


def _completed(traced: arrays.Ints, always: arrays.Ints) -> arrays.Ints:
    """The spans, and those steps and checkpoints of traced steps whose own switch was off."""
    count = traced.shape[1]
    label, rank, step, _, _, thread = both = np.concatenate((traced, always), axis=1)
    lane = arrays.group_ids(rank, step)
    is_traced = np.arange(len(lane)) < count
    is_wanted = np.isin(lane, lane[:count]) & ~np.isin(label, label[:count])
    if (label[:count] == 0).any():
        marks = is_traced & (label == 0)
        threads = np.full(len(lane), _UNKNOWN_THREAD)
        threads[lane[marks]] = thread[marks]
        thread[count:] = threads[lane[count:]]
    else:
        thread[:] = _UNKNOWN_THREAD
        # Tracing began and ended in mid-step, unless those steps have as many spans as the rest.
        spans = np.bincount(lane[:count], minlength=len(lane))[lane]
        if count:
            is_edge = np.isin(step, (step[:count].min(), step[:count].max()))
            is_wanted &= ~is_edge | (spans >= np.median(spans[:count]))
    return both[:, is_traced | is_wanted]
