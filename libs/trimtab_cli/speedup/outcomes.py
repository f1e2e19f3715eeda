"""Turns the result of a trial into what the optimizer is told of it."""

import math
import statistics
from collections.abc import Collection, Mapping

from trimtab.settings import SETTINGS
from trimtab.settings.setting import Machine, Observation
from trimtab_cli.speedup.site import as_text
from trimtab_cli.trial.plan import Ending, Throughput, TrialResult
from trimtab_core.masking import Masker
from trimtab_core.units import format_bytes, format_seconds
from trimtab_core.usage.gpus import gpu_models
from trimtab_experiments.speedups import Metric, fits
from trimtab_experiments.states import Reason
from trimtab_protos.trimtab.collector.v1 import Place
from trimtab_protos.trimtab.optimizer import v1 as api

_REASONS = {
    Ending.FAILED: Reason.ERROR,
    Ending.TIMED_OUT: Reason.DEADLINE_EXCEEDED,
    Ending.OUT_OF_MEMORY: Reason.OOM_KILLED,
}
_OUTPUT_BYTES = 256 * 2**10
_MOST_FINDINGS = 10


class Outcomes:
    """The first result must be the baseline's."""

    def __init__(self, allowed: Collection[str], masker: Masker) -> None:
        self._allowed = allowed
        self._masker = masker
        self._baseline: TrialResult | None = None

    @property
    def counts_work(self) -> bool:
        """Steps of different batch sizes can be compared only by their work."""
        measured = self._baseline and self._baseline.throughput
        return bool("batch_size" in self._allowed and measured and measured.work_per_second)

    @property
    def steps_in_all(self) -> int:
        """The job's whole length, if the baseline came to its end, and otherwise 0."""
        first = self._baseline
        return first.steps if first and first.ending is Ending.FINISHED else 0

    def batches_ahead(self, changes: Mapping[str, str]) -> int:
        """How many batches the job's workers load ahead with these changes."""
        own = self._baseline.settings if self._baseline else {}
        values = {**{name: seen.had for name, seen in own.items()}, **changes}
        return int(values.get("num_workers", 0)) * int(values.get("prefetch_factor", 2))

    def of(self, result: TrialResult, changes: Mapping[str, str]) -> api.RunOutcome:
        self._baseline = self._baseline or result
        output = self._masker.text(result.output).encode(errors="replace")
        outcome = api.RunOutcome(
            output=output[-_OUTPUT_BYTES:],
            seconds=result.wall_seconds,
            memory_peak_bytes=result.peak_memory_bytes,
        )
        if (measured := result.throughput) is None:
            outcome.reason = _REASONS.get(result.ending, Reason.NO_RESULT)
            clause = self._text(result.problem).removesuffix(".")
            outcome.message = clause[:1].lower() + clause[1:]
        elif result.ending is Ending.TIMED_OUT and (changes or _has_hung(result, measured)):
            outcome.reason = Reason.DEADLINE_EXCEEDED
            took = format_seconds(result.wall_seconds)
            outcome.message = (
                f"it had made only {result.steps:,} steps after {took}, and was killed"
            )
        elif result.losses and _loss(self._baseline.losses) and not _loss(result.losses):
            outcome.reason, outcome.message = Reason.METRIC_INVALID, "its loss is not finite"
        elif self._fills_the_gpu(result):
            outcome.reason = Reason.OOM_KILLED
            size = format_bytes(result.peak_gpu_memory_bytes)
            outcome.message = f"it needs {size} of a GPU's memory, which leaves too little"
        else:
            rate = measured.work_per_second if self.counts_work else measured.steps_per_second
            outcome.metrics = {Metric.THROUGHPUT: rate, Metric.STEPS: result.steps}
            outcome.metrics |= {Metric.MARGIN: measured.margin, **_loss(result.losses)}
            outcome.observations = api.Observations(
                [
                    self._seen(name, seen, result.machine, changes.get(name))
                    for name, seen in result.settings.items()
                    if name in self._allowed
                ],
                list(result.findings[:_MOST_FINDINGS]),
                "units of work/s" if self.counts_work else "steps/s",
                list(measured.notes),
            )
        return outcome

    def _seen(
        self, name: str, seen: Observation, machine: Machine, value: str | None
    ) -> api.SettingSeen:
        setting, refusal = SETTINGS[name], seen.reason
        if name == "batch_size" and not (refusal or self.counts_work):
            refusal = "the job's batches could not be counted"
        return api.SettingSeen(
            name=name,
            value=self._text(seen.had),
            place=Place(file=as_text(seen.file), line=seen.line) if seen.file else None,
            candidates=[] if refusal else setting.values(seen, machine),
            causes=list(setting.causes),
            refusal=self._text(refusal),
            risk=setting.risk,
            effect=seen.effect.value if value else "",
            edit=self._text(setting.edit(value, seen)) if value else "",
        )

    def _fills_the_gpu(self, result: TrialResult) -> bool:
        assert self._baseline is not None
        peak, before = result.peak_gpu_memory_bytes, self._baseline.peak_gpu_memory_bytes
        sizes = [each.memory_bytes for each in gpu_models().values()] if peak else []
        # On a machine with GPUs of several sizes, the job's is the smallest that holds it.
        return not fits(peak, before, min((size for size in sizes if size >= peak), default=0))

    def _text(self, text: str) -> str:
        return as_text(self._masker.text(text))


def _has_hung(result: TrialResult, measured: Throughput) -> bool:
    """Whether its steps account for less than half of its time since the first."""
    stepping = result.steps / measured.steps_per_second
    return result.wall_seconds - result.start_up_seconds > 2 * stepping + 1


def _loss(losses: Mapping[int, float]) -> dict[str, float]:
    """The mean over the last quarter of the steps. A loss that is not finite is left out."""
    last = max(losses, default=0)
    latest = [loss for step, loss in losses.items() if step > 0.75 * last]
    return {Metric.LOSS: statistics.mean(latest)} if latest and math.isfinite(sum(latest)) else {}
