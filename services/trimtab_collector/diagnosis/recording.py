"""The batches that hold a window's steps, on their way from the store to the analysis."""

from collections import deque
from collections.abc import Iterator

from trimtab_analysis import Trace, trace_from_batches
from trimtab_collector.diagnosis.decisions.window import Window
from trimtab_protos.native import collector as native


class WindowBatches:
    def __init__(self, window: Window) -> None:
        self._window = window
        # Encoded, a large job's batches take a fraction of the memory.
        self._encoded: deque[bytes] = deque()
        self._spans_per_step: dict[str, float] = {}

    def add(self, found: native.MemberBatch) -> None:
        self._encoded.append(found.SerializeToString())
        if steps := found.batch.spans.step:
            self._spans_per_step[found.member_id] = len(steps) / (abs(steps[-1] - steps[0]) + 1)

    def trace(self) -> Trace:
        """Builds the trace, which is slow and uses the batches up."""
        first = self._window.first_affordable(sum(self._spans_per_step.values()))
        return trace_from_batches(self._take(), first_step=first, last_step=self._window.last)

    def _take(self) -> Iterator[native.MemberBatch]:
        while self._encoded:
            found = native.MemberBatch.FromString(self._encoded.popleft())
            if shift := self._window.shifts.get(found.member_id):
                batch = found.batch
                for column in (batch.steps.number, batch.spans.step, batch.checkpoints.number):
                    column[:] = [step + shift for step in column]
            yield found
