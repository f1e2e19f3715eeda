"""Steps and spans that the collector does not have yet, packed in columns and bounded."""

import math
from array import array
from collections.abc import Iterable, Sequence

from trimtab.probe.recorder import StepRecord
from trimtab.probe.spans import Label, SpanRecord
from trimtab_protos.native import collector as native

# 32 MB and 20 MB. Each has its own bound, so that spans never push out steps.
MAX_STEPS = 1_000_000
MAX_SPANS = 500_000
_ROWS_PER_REPORT = 10_000
_MAX_LABELS = 10_000


class _Table:
    def __init__(self, width: int, max_rows: int) -> None:
        self._columns = [array("q") for _ in range(width)]
        self._max_rows = max_rows

    def __len__(self) -> int:
        return len(self._columns[0])

    def extend(self, columns: Iterable[Iterable[int]]) -> int:
        """Add rows. Returns how many of the oldest had to go."""
        for column, values in zip(self._columns, columns, strict=True):
            column.extend(values)
        return len(self.take(max(0, len(self) - self._max_rows))[0])

    def take(self, rows: int) -> list["array[int]"]:
        taken = [column[:rows] for column in self._columns]
        for column in self._columns:
            del column[:rows]
        return taken


class Backlog:
    def __init__(self, max_steps: int = MAX_STEPS, max_spans: int = MAX_SPANS) -> None:
        self._steps = _Table(4, max_steps)
        self._spans = _Table(5, max_spans)
        self._label_numbers: dict[Label, int] = {}
        self._step_count = self._span_count = self._last_step = 0
        self._first_start_ns: int | None = None
        self._stepping_ns = self._first_duration_ns = 0
        self.dropped = 0

    def add(self, steps: Sequence[StepRecord], spans: Sequence[SpanRecord]) -> None:
        if steps:
            *times, work = zip(*steps, strict=True)
            self.dropped += self._steps.extend([*times, (min(math.ceil(w), 2**62) for w in work)])
            self._step_count += len(steps)
            if self._first_start_ns is None:
                _, self._first_start_ns, self._first_duration_ns, _ = steps[0]
            self._last_step, start, duration, _ = steps[-1]
            self._stepping_ns = max(self._stepping_ns, start + duration - self._first_start_ns)
        if spans:
            if not self._spans:
                self._label_numbers.clear()
            labels, *numbers = zip(*spans, strict=True)
            self.dropped += self._spans.extend([map(self._number_of, labels), *numbers])

    def fill(self, report: native.ReportRequest, dropped_elsewhere: int) -> bool:
        """Move rows into a ReportRequest. True if more are waiting."""
        steps, spans = report.batch.steps, report.batch.spans
        fields = (steps.number, steps.start_ns, steps.duration_ns, steps.work)
        for field, column in zip(fields, self._steps.take(_ROWS_PER_REPORT), strict=True):
            field.extend(column)
        numbers, *columns = self._spans.take(_ROWS_PER_REPORT)
        span_fields = (spans.step, spans.start_ns, spans.duration_ns, spans.thread)
        for field, column in zip(span_fields, columns, strict=True):
            field.extend(column)
        used = {number: index for index, number in enumerate(dict.fromkeys(numbers))}
        spans.label.extend([used[number] for number in numbers])
        labels = list(self._label_numbers)
        for number in used:
            spans.labels.add(**labels[number]._asdict())
        self._span_count += len(numbers)
        counters = report.counters
        counters.steps, counters.spans = self._step_count, self._span_count
        counters.dropped = self.dropped + dropped_elsewhere
        counters.last_step = self._last_step
        counters.stepping_seconds = self._stepping_ns / 1e9
        counters.later_steps_seconds = max(0, self._stepping_ns - self._first_duration_ns) / 1e9
        return bool(self._steps or self._spans)

    def _number_of(self, label: Label) -> int:
        known = self._label_numbers
        if label not in known and len(known) >= _MAX_LABELS:
            # Collectives of ever new sizes or names must not fill the memory in an outage.
            label = Label(label.switch, "other", label.device)
        return known.setdefault(label, len(known))
