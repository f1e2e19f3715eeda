"""Steps and spans as rows. Times are Unix nanoseconds on the collector's clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from trimtab_protos.trimtab.collector.v1 import MemberBatch


@dataclass(frozen=True, slots=True)
class StepTime:
    rank: int
    attempt: int
    number: int
    start_ns: int
    duration_ns: int


@dataclass(frozen=True, slots=True)
class TracedSpan:
    rank: int
    attempt: int
    host: str
    thread: int
    # The switch that turned it on.
    switch: str
    name: str
    step: int
    start_ns: int
    duration_ns: int
    # Timed by CUDA events rather than by the host.
    device: bool
    # Of a collective, where known.
    group: str
    data_type: str
    elements: int


def steps_in(found: MemberBatch) -> Iterator[StepTime]:
    batch = found.batch
    if batch is None or batch.steps is None:
        return
    steps = batch.steps
    for number, start, duration in zip(
        steps.number, steps.start_ns, steps.duration_ns, strict=True
    ):
        start += batch.clock_offset_ns
        yield StepTime(found.rank or 0, found.attempt, number, start, duration)


def spans_in(found: MemberBatch) -> Iterator[TracedSpan]:
    batch = found.batch
    if batch is None or batch.spans is None:
        return
    spans = batch.spans
    for index, step, start, duration, thread in zip(
        spans.label, spans.step, spans.start_ns, spans.duration_ns, spans.thread, strict=True
    ):
        label = spans.labels[index]
        yield TracedSpan(
            rank=found.rank or 0,
            attempt=found.attempt,
            host=found.host,
            thread=thread,
            switch=label.switch,
            name=label.name,
            step=step,
            start_ns=start + batch.clock_offset_ns,
            duration_ns=duration,
            device=label.device,
            group=label.group,
            data_type=label.data_type,
            elements=label.elements,
        )
