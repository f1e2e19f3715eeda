"""A member's heartbeat: its latest use and speed, which each report leaves in its document."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from statistics import fmean, median
from typing import Any

from trimtab_protos.native import collector as native

# A reading that is older than this says nothing of the present.
STALE_AFTER = timedelta(seconds=60)
# A rank reports every 2 to 8 s, and a launcher every 6, so this is several missed reports.
SILENT_AFTER = timedelta(seconds=15)

_LATEST_SAMPLES = 3
_LATEST_STEPS = 100
# A speed is taken over this many reports that had steps in them.
_MARKS = 6
_BUSY_CORES = 0.05
_BUSY_GPU = 0.02


def is_busy(cpu_cores: float, gpus_busy: Iterable[float | None]) -> bool:
    """Whoever has a GPU open is judged by it: a spinning CPU does not excuse an idle GPU."""
    known = [busy for busy in gpus_busy if busy is not None]
    return max(known) >= _BUSY_GPU if known else cpu_cores >= _BUSY_CORES


def excused_until(member: Mapping[str, Any]) -> datetime:
    """When a member's silence begins: after its last report, and any pause that it was given."""
    seen_at: datetime = member["seen_at"]
    return max(seen_at, member.get("excused_until", seen_at))


def heartbeat_of(
    report: native.ReportRequest, before: Mapping[str, Any], now: datetime
) -> dict[str, dict[str, Any]]:
    """An update of the member's document, given its counters `before` the report."""
    fields: dict[str, Any] = {"seen_at": now, "sequence": report.sequence}
    update = {"$set": fields}
    samples, durations = report.batch.samples, report.batch.steps.duration_ns
    fields["gpus"] = [
        (gpu.uuid, gpu.memory_bytes, gpu.busy if gpu.HasField("busy") else None)
        for gpu in report.gpus
    ]
    cores = 0.0
    if samples.time_ns:
        fields["cpu_cores"] = cores = fmean(samples.cpu_cores[-_LATEST_SAMPLES:])
        fields["memory_bytes"] = samples.memory_bytes[-1]
        fields["sampled_at"] = now
    new_steps = max(0, report.counters.steps - before.get("steps", 0))
    if durations or new_steps:
        took = max(0.0, report.counters.stepping_seconds - before.get("stepping_seconds", 0.0))
        latest = durations[-_LATEST_STEPS:]
        fields["step_seconds"] = median(latest) / 1e9 if latest else took / new_steps
        fields["stepped_at"] = now
        mark = (report.counters.steps, report.counters.stepping_seconds)
        update["$push"] = {"marks": {"$each": [mark], "$slice": -_MARKS}}
    if durations or new_steps or is_busy(cores, (busy for _, _, busy in fields["gpus"])):
        fields["busy_at"] = now
    return update
