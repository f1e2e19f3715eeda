"""The trace in what ranks have reported."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from trimtab._shared import switches
from trimtab._shared.messages import NativeMessage
from trimtab_collector.analysis import arrays
from trimtab_collector.analysis.spans import CHECKPOINT, STEP, Label, Spans, lay_out
from trimtab_collector.analysis.trace import Trace

_SECOND_NS = 1e9
_UNKNOWN_THREAD = -1


def sdk_label(name: str, is_collective: bool, group: str = "") -> Label:
    return Label(name, is_collective, group, overlaps=name == "ddp_all_reduce")


class _Columns:
    def __init__(self) -> None:
        self.label: list[int] = []
        self.rank: list[int] = []
        self.step: list[int] = []
        self.start: list[int] = []
        self.duration: list[int] = []
        self.thread: list[int] = []

    def add_steps(self, steps: NativeMessage, label: int, rank: int) -> None:
        count = len(steps.number)
        self.label += [label] * count
        self.rank += [rank] * count
        self.step += steps.number
        self.start += steps.start_ns
        self.duration += steps.duration_ns
        self.thread += [_UNKNOWN_THREAD] * count

    def add_spans(self, spans: NativeMessage, labels: list[int], rank: int) -> None:
        self.label += map(labels.__getitem__, spans.label)
        self.rank += [rank] * len(spans.label)
        self.step += spans.step
        self.start += spans.start_ns
        self.duration += spans.duration_ns
        self.thread += spans.thread or [_UNKNOWN_THREAD] * len(spans.label)

    def table(self) -> arrays.Ints:
        columns = self.label, self.rank, self.step, self.start, self.duration, self.thread
        return np.array(columns, np.int64)


def trace_from_batches(
    batches: Iterable[NativeMessage], *, first_step: int | None = None, last_step: int | None = None
) -> Trace:
    """The traced steps in one attempt's `MemberBatch` messages. Both limits are included."""
    labels = {Label(STEP): 0, Label(CHECKPOINT): 1}
    traced, always = _Columns(), _Columns()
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

    table = _completed(traced.table(), always.table())
    if first_step is not None:
        table = table[:, table[2] >= first_step]
    if last_step is not None:
        table = table[:, table[2] <= last_step]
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
