"""Live use as Prometheus series. Made anew at each scrape, so that they end."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from prometheus_client.core import GaugeMetricFamily

from trimtab_protos.trimtab.collector.v1 import Capacity, JobUse, NodeUse, Resources, Use

_Row = TypeVar("_Row")
# By name: the help text, and how to read the figure. None leaves the series out.
_Figures = Mapping[str, tuple[str, Callable[[_Row], float | None]]]

_JOB_LABELS = ("namespace", "job_name", "run_id", "experiment")


def _asked(row: JobUse | NodeUse) -> Resources:
    return row.requested or Resources()


def _has(node: NodeUse) -> Capacity:
    return node.capacity or Capacity()


_SHARED: _Figures[JobUse | NodeUse] = {
    "cpu_cores": ("CPU cores in use.", lambda row: row.cpu_cores),
    "memory_bytes": ("Memory in use.", lambda row: row.memory_bytes),
    "gpus": ("GPUs open. A shared one is divided among its holders.", lambda row: row.gpus),
    "gpus_busy": ("GPUs' worth of time kept busy.", lambda row: row.gpus_busy),
    "gpu_memory_bytes": ("GPU memory in use.", lambda row: row.gpu_memory_bytes),
    "requested_cpu_cores": ("CPU cores asked for.", lambda row: _asked(row).cpu_cores or None),
    "requested_memory_bytes": ("Memory asked for.", lambda row: _asked(row).memory_bytes or None),
    "requested_gpus": ("GPUs asked for.", lambda row: _asked(row).gpus or None),
}
_OF_JOBS: _Figures[JobUse] = {
    **_SHARED,
    "ranks": ("Ranks that are running.", lambda job: job.ranks or None),
    "steps": ("Steps made so far.", lambda job: job.steps or None),
    "step_seconds": ("The slowest rank's median step time.", lambda job: job.step_seconds),
    "steps_per_second": ("The slowest rank's recent speed.", lambda job: job.steps_per_second),
    "idle": ("1 while the job leaves what it holds unused.", lambda job: job.idle),
    "silent": ("1 while a launcher or rank does not report.", lambda job: job.silent),
}
_OF_NODES: _Figures[NodeUse] = {
    **_SHARED,
    "capacity_cpu_cores": ("CPU cores on the node.", lambda node: _has(node).cpu_cores or None),
    "capacity_memory_bytes": ("Memory on the node.", lambda node: _has(node).memory_bytes or None),
    "capacity_gpus": ("GPUs on the node.", lambda node: _has(node).gpus or None),
}


def use_gauges(use: Use) -> list[GaugeMetricFamily]:
    jobs = [([*job.name.partition("/")[::2], job.run_id, job.experiment], job) for job in use.jobs]
    return [
        *_gauges("trimtab_job", _JOB_LABELS, _OF_JOBS, jobs),
        *_gauges("trimtab_node", ("node",), _OF_NODES, [([n.name], n) for n in use.nodes]),
    ]


def _gauges(
    prefix: str,
    labels: Sequence[str],
    figures: _Figures[_Row],
    rows: Sequence[tuple[list[str], _Row]],
) -> Iterable[GaugeMetricFamily]:
    for name, (description, read) in figures.items():
        gauge = GaugeMetricFamily(f"{prefix}_{name}", description, labels=labels)
        for values, row in rows:
            if (figure := read(row)) is not None:
                gauge.add_metric(values, figure)
        yield gauge
