"""A record as `get_job_metrics` shows it: a JSON object whose values are all strings."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, Sample
from trimtab_brain.compat.dlrover.decisions.record import Record
from trimtab_protos.native.dlrover import JobOptimization, ModelFeature, WorkflowFeature


def render(record: Record, samples: Sequence[Sample], optimizations: Iterable[bytes]) -> str:
    stored = record.stored

    def merged(key: str, always: Mapping[str, object]) -> str:
        fields = {**always, **stored.get(key, {})}
        return _json(fields) if fields.pop("reported", False) else ""

    def whole(key: str, message_type: type[Message], always: int = 0) -> str:
        """The first `always` fields are shown even when they are empty."""
        if key not in stored:
            return ""
        message = message_type.FromString(stored[key])
        first = {f.name: getattr(message, f.name) for f in message.DESCRIPTOR.fields[:always]}
        return _json(first | _plain(message))

    shown = {
        "UID": record.id,
        "HyperParamsFeature": merged("training_hyper_params", {"batch_size": 0, "epoch": 0}),
        "JobFeature": whole("workflow_feature", WorkflowFeature, 4),
        "DatasetFeature": merged("training_set_feature", {"dataset_size": 0, "dataset_name": ""}),
        "ModelFeature": whole("model_feature", ModelFeature, 2),
        "JobRuntime": _json([_sample(sample) for sample in samples]),
        "ExitReason": record.exit_reason,
        "Optimization": _json(_fold(optimizations)),
        "Type": stored.get("type", ""),
        "Resource": stored.get("resource", ""),
        "CustomizedData": stored.get("customized_data", ""),
    }
    beyond_dlrover = {
        "ExtraInfo": stored.get("extra_info", ""),
        "OptimizationResult": whole("optimization_result", JobOptimization),
        "Peaks": _json({role: asdict(peaks) for role, peaks in record.peaks().items()}),
    }
    return json.dumps(shown | {key: text for key, text in beyond_dlrover.items() if text})


def _sample(sample: Sample) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "global_step": sample.global_step,
        "time_stamp": sample.time_stamp,
        "speed": sample.speed,
    }
    for role in dict.fromkeys((WORKER, PS, *sample.cpu)):
        shown[f"{role}_memory"] = _numbers(sample.memory_of(role))
        shown[f"{role}_cpu"] = _numbers(sample.cpu_of(role))
    return shown


def _numbers(usage: Mapping[int, float]) -> dict[int, float]:
    """Whole numbers without a point, as Go writes them."""
    return {pod: int(used) if used.is_integer() else used for pod, used in usage.items()}


def _fold(optimizations: Iterable[bytes]) -> list[dict[str, Any]]:
    """A report with no plan only adds its job states to the entry before it."""
    entries: list[JobOptimization] = []
    for report in map(JobOptimization.FromString, optimizations):
        if report.HasField("plan") or not entries:
            entries.append(report)
        else:
            entries[-1].job_states.extend(report.job_states)
    return [_plain(entry) for entry in entries]


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps 64-bit integers as numbers."""
    if isinstance(value, Message):
        return {descriptor.name: _plain(item) for descriptor, item in value.ListFields()}
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value)}
    if isinstance(value, float):
        # Every float here is a 32-bit one, whose digits past the seventh are noise.
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int) else [_plain(item) for item in value]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False) if value else ""
