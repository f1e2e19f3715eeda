"""What to send to a Pushgateway: PUT `exposition(...)` to its URL plus `grouping_path(...)`."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from trimtab_core.errors import InvalidInputError
from trimtab_core.result_rows import metric_key
from trimtab_parsers.result import Labelled, Result, Value

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def grouping_path(job: str, benchmark: str, cluster: str, labels: Mapping[str, str]) -> str:
    """`/metrics/job/JOB/benchmark/.../cluster/...` and the labels, with nothing left to escape."""
    if not job:
        raise InvalidInputError("job: a push needs the job's name")
    group = {"job": job, "benchmark": benchmark, "cluster": cluster}
    for name, value in sorted(labels.items()):
        if group.setdefault(_name(name), value) != value:
            raise InvalidInputError(f"labels: {name!r} clashes with {_name(name)}; rename it")
    return "/metrics" + "".join(_segments(name, value) for name, value in group.items())


def _segments(name: str, value: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]*", value):
        return f"/{name}/{value}"
    encoded = base64.urlsafe_b64encode(value.encode(errors="replace")).decode()
    return f"/{name}@base64/{encoded or '='}"


def exposition(kind: str, result: Result, completed_at: float) -> str:
    """CPE's gauges in Prometheus's text format. `kind` is `Parser.kind`; the time is Unix time."""
    # The gateway refuses a push that repeats a series, so the last of each stands.
    series: dict[str, dict[frozenset[tuple[str, str]], float]] = {}
    for key, value in result.values.items():
        for suffix, labels, number in _samples(value):
            name = _name(f"{kind}_{metric_key(key)}_{suffix}")
            named = {_name(label): text for label, text in labels.items() if text}
            series.setdefault(name, {})[frozenset(named.items())] = number
    series["completion_timestamp_seconds"] = {frozenset(): completed_at}
    gauges = []
    for name, samples in series.items():
        gauges.append(Metric(name, "From a benchmark's last completed run.", "gauge"))
        for pairs, number in samples.items():
            gauges[-1].add_sample(name, dict(pairs), number)
    return generate_latest(_Fixed(gauges)).decode()


@dataclass
class _Fixed:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def _samples(value: Value) -> Iterator[tuple[str, Mapping[str, str], float]]:
    points = value if isinstance(value, Sequence) else [value]
    plain = [point for point in points if not isinstance(point, Labelled)]
    yield from (("val", p.labels, p.value) for p in points if isinstance(p, Labelled))
    if plain and isinstance(value, Sequence):
        yield "min_val", {}, min(plain)
        yield "max_val", {}, max(plain)
        yield "avg_val", {}, sum(plain) / len(plain)
    elif plain:
        yield "val", {}, plain[0]


def _name(text: str) -> str:
    """A name that every version of Prometheus takes, and that is not reserved."""
    name = re.sub(r"__+", "_", re.sub(r"[^A-Za-z0-9_]", "_", text))
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"
