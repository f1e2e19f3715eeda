"""The result of a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab_cli.load.step import Limit, Step

_PERCENTILES = (50, 90, 95, 99, 99.9)


@dataclass(frozen=True)
class Report:
    limit: Limit
    # The step that the metrics describe.
    step: Step
    steps: Sequence[Step]
    qps: float
    summary: str
    client_bottleneck: str

    def metrics(self) -> dict[str, float]:
        """`qps` comes first, as Morphling's own store keeps only the first pair."""
        step, latency = self.step, self.step.latency
        percentiles = sorted({*_PERCENTILES, self.limit.percentile})
        return {
            "qps": round(self.qps, 2),
            **{
                percentile_name(each): milliseconds(latency.percentile(each))
                for each in percentiles
            },
            "mean_ms": milliseconds(latency.total / max(latency.count, 1)),
            "max_ms": milliseconds(latency.largest),
            "offered_qps": round(step.rate, 2),
            "requests": step.sent,
            "errors": step.errors.total(),
            "error_rate": round(step.error_rate, 6),
            "unsent": step.unsent,
            "within_limit": int(not self.limit.breach(step)),
            "client_bound": int(bool(self.client_bottleneck)),
        }

    def metric_groups(self) -> list[dict[str, float]]:
        """The metrics, a group for each line of output."""
        first, *rest = self.metrics().items()
        latencies = {name: value for name, value in rest if name.endswith("_ms")}
        return [dict([first]), latencies, dict(rest[len(latencies) :])]

    def remarks(self) -> list[str]:
        return [f"Errors: {describe_errors(self.step.errors)}."] if self.step.errors else []

    def to_plain(self) -> dict[str, Any]:
        return {
            "metrics": self.metrics(),
            "summary": self.summary,
            "client_bottleneck": self.client_bottleneck,
            "errors": dict(self.step.errors),
            "steps": [
                {
                    "offered_qps": round(step.rate, 2),
                    "qps": round(step.qps, 2),
                    "seconds": round(step.seconds, 3),
                    "latency_ms": milliseconds(step.latency.percentile(self.limit.percentile)),
                    "errors": dict(step.errors),
                    "client_cpu": round(step.cpu, 2),
                    "breach": self.limit.breach(step),
                }
                for step in self.steps
            ],
        }


def describe_step(step: Step, limit: Limit) -> str:
    latency = step.latency.percentile(limit.percentile) * 1000
    errors = f" ({describe_errors(step.errors)})" if step.errors else ""
    return (
        f"{step.rate:9,.1f}/s for {step.seconds:4.1f} s: p{limit.percentile:g} {latency:6.1f} ms, "
        f"{limit.breach(step) or 'ok'}{errors}"
    )


def describe_errors(errors: Counter[str]) -> str:
    return ", ".join(f"{count:,} x {kind}" for kind, count in errors.most_common())


def percentile_name(percentile: float) -> str:
    """99.9 is `p99_9_ms`."""
    return f"p{percentile:g}_ms".replace(".", "_")


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)
