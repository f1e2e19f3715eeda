"""The result of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab_cli.load.llm.stage import Limits, Stage
from trimtab_cli.load.report import milliseconds, percentile_name

_PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Report:
    limits: Limits
    # The stage that the metrics describe.
    stage: Stage
    stages: Sequence[Stage]
    summary: str
    client_bottleneck: str
    # False for a search in which no load passed, which must not win a search for settings.
    has_throughput: bool = True
    model: str = ""
    # Where the load was not what was asked for.
    caveats: Sequence[str] = ()

    def metric_groups(self) -> list[dict[str, float]]:
        """Throughput comes first, as Morphling's own store keeps only the first pair."""
        stage, done, good = self.stage, self.stage.done, self.stage.good
        amounts = {
            "output_tokens_per_second": done.output_tokens,
            "total_tokens_per_second": done.output_tokens + done.prompt_tokens,
            "qps": done.requests,
            "goodput_tokens_per_second": good.output_tokens,
            "goodput_qps": good.requests,
        }
        rates = {k: round(stage.per_second(v) * self.has_throughput, 3) for k, v in amounts.items()}
        percentiles = sorted({*_PERCENTILES, self.limits.percentile})
        latencies = [
            {f"{name}_{percentile_name(p)}": milliseconds(each.percentile(p)) for p in percentiles}
            | {f"{name}_mean_ms": milliseconds(each.total / max(each.count, 1))}
            for name, each in stage.latencies.items()
        ]
        succeeded = max(stage.succeeded.requests, 1)
        load = {
            **_load(stage),
            "prompt_tokens": round(stage.succeeded.prompt_tokens / succeeded, 1),
            "output_tokens": round(stage.succeeded.output_tokens / succeeded, 1),
            "longest_pause_ms": milliseconds(stage.longest_pause),
        }
        if stage.cached_tokens is not None:
            load["cached_tokens"] = round(stage.cached_tokens / succeeded, 1)
        outcome = {
            "requests": stage.requests,
            "errors": stage.errors.total(),
            "error_rate": round(stage.error_rate, 6),
            "within_limit": int(not self.limits.breach(stage)),
            "stopped_early": int(stage.stopped_early),
            "client_bound": int(bool(self.client_bottleneck)),
        }
        return [rates, *latencies, load, outcome]

    def metrics(self) -> dict[str, float]:
        return {name: value for group in self.metric_groups() for name, value in group.items()}

    def remarks(self) -> list[str]:
        errors = [f"Errors: {self.stage.describe_errors()}."] if self.stage.errors else []
        return [*errors, *self.caveats]

    def to_plain(self) -> dict[str, Any]:
        percentile = self.limits.percentile
        return {
            "metrics": self.metrics(),
            "summary": self.summary,
            "model": self.model,
            "caveats": list(self.caveats),
            "client_bottleneck": self.client_bottleneck,
            "errors": dict(self.stage.errors),
            "error_messages": {kind: text for kind, text in self.stage.details.items() if text},
            "steps": [
                {
                    **_load(stage),
                    "output_tokens_per_second": round(stage.tokens_per_second, 3),
                    "seconds": round(stage.seconds, 3),
                    **{
                        f"{name}_ms": milliseconds(each.percentile(percentile))
                        for name, each in stage.latencies.items()
                    },
                    "errors": dict(stage.errors),
                    "client_cpu": round(stage.cpu, 2),
                    "breach": self.limits.breach(stage),
                }
                for stage in self.stages
            ],
        }


def _load(stage: Stage) -> dict[str, float]:
    if stage.is_open_loop:
        return {"offered_qps": round(stage.load, 3)}
    return {"concurrency": round(stage.load)}
