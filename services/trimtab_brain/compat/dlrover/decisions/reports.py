"""Checks a `persist_metrics` report, and says how it changes the job's record.

This is the hot path. Reports are the C runtime's messages, and no change depends on what the
record holds, so each is one write that concurrent reports cannot undo.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from trimtab_brain.advice.names import recurring_name
from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, ExitReason, parse_pod_name
from trimtab_brain.compat.dlrover.decisions.similarity import ModelShape, model_key, name_from_pods
from trimtab_core.errors import InvalidInputError, LimitExceededError
from trimtab_core.names import MAX_NAME_BYTES, check_identifier
from trimtab_protos.native.dlrover import JobMetrics, MetricsType

DATA_STORE = "base_datastore"
MAX_CORES = 10**6
MAX_BYTES = 2**60
# With these, a record stays under MongoDB's 16 MiB whatever is sent.
MAX_PODS = 8000
_MAX_VALUE_BYTES = 256 * 2**10
_MAX_META_BYTES = 4096


@dataclass
class Change:
    """One report's update of a record. Keys are paths in the record, and never users' text."""

    replace: dict[str, Any] = field(default_factory=dict)
    at_least: dict[str, Any] = field(default_factory=dict)
    at_most: dict[str, Any] = field(default_factory=dict)
    sample: bytes | None = None
    # Whether the sample has a time or a step. If so, an equal one is a repeat, and not steady use.
    is_dated: bool = False
    # An encoded JobOptimization. These have no limit on their number, so they are kept apart.
    optimization: bytes | None = None


def read_report(report: JobMetrics) -> tuple[str, Change]:
    """The job's uuid, and how the report changes its record."""
    meta = report.job_meta
    uuid = check_identifier(meta.uuid, "job_meta.uuid")
    check_data_store(report.data_store, "data_store")
    kind = report.WhichOneof("metrics")
    if kind is None:
        raise InvalidInputError("metrics: the report is empty; set one of its fields")
    types, rule = _RULES[kind]
    if types and report.metrics_type not in types:
        needed = MetricsType.Name(types[0])
        raise InvalidInputError(
            f"metrics_type: is {report.metrics_type}, and a report of {kind} needs {needed}"
        )
    change = Change({"meta": _bounded(meta.SerializeToString(), "job_meta", _MAX_META_BYTES)})
    # DLRover's master fills JobMeta's fields one place off, which leaves it with no user.
    if meta.user:
        _set_kin(change, "meta", recurring_name(meta.namespace, meta.name))
    rule(report, kind, change)
    return uuid, change


def check_data_store(name: str, where: str) -> None:
    if name not in ("", DATA_STORE):
        raise InvalidInputError(f"{where}: {name[:80]!r} must be {DATA_STORE}")


def _text(report: JobMetrics, kind: str, change: Change) -> None:
    change.replace[kind] = _bounded(getattr(report, kind).encode(), kind).decode()


def _exit_reason(report: JobMetrics, kind: str, change: Change) -> None:
    _text(report, kind, change)
    change.at_least["completed"] = report.job_exit_reason == ExitReason.COMPLETED
    change.at_most["ended_at"] = datetime.now(UTC)


def _merged(report: JobMetrics, kind: str, change: Change) -> None:
    feature = getattr(report, kind)
    _bounded(feature.SerializeToString(), kind)
    change.replace[f"{kind}.reported"] = True
    for descriptor, value in feature.ListFields():
        if isinstance(value, str) or value > 0:
            change.replace[f"{kind}.{descriptor.name}"] = value


def _whole(report: JobMetrics, kind: str, change: Change) -> None:
    change.replace[kind] = _bounded(getattr(report, kind).SerializeToString(), kind)


def _workflow(report: JobMetrics, kind: str, change: Change) -> None:
    _whole(report, kind, change)
    workflow, meta = report.workflow_feature, report.job_meta
    # BrainReporter copies the name from its JobMeta, shifted or not.
    if workflow.user_id or meta.user or workflow.job_name != meta.name:
        _set_kin(change, "workflow_name", recurring_name(meta.namespace, workflow.job_name))
    _set_kin(change, "workflow", workflow.workflow_id)


def _model(report: JobMetrics, kind: str, change: Change) -> None:
    _whole(report, kind, change)
    _set_kin(change, "model", model_key(ModelShape.of(report.model_feature)))


def _optimization(report: JobMetrics, kind: str, change: Change) -> None:
    optimization = report.job_optimization
    encoded = _bounded(optimization.SerializeToString(deterministic=True), kind)
    if report.metrics_type == MetricsType.Optimization_Result:
        change.replace["optimization_result"] = encoded
    else:
        change.optimization = encoded
    groups = optimization.plan.resource.task_group_resources
    for role in (WORKER, PS):
        if role in groups and groups[role].resource.memory > 0:
            change.replace[f"planned_memory.{role}"] = groups[role].resource.memory


def _runtime(report: JobMetrics, kind: str, change: Change) -> None:
    runtime, meta = report.runtime_info, report.job_meta
    if not 0 <= runtime.speed < MAX_BYTES:
        raise InvalidInputError(f"runtime_info.speed: {runtime.speed} must be finite, from 0")
    if len(runtime.running_pods) > MAX_PODS:
        raise LimitExceededError(f"runtime_info.running_pods: send at most {MAX_PODS}")
    pods, prefix = [], ""
    used: dict[str, tuple[list[float], list[float]]] = {}
    for pod in runtime.running_pods:
        name, cpu, memory = pod.pod_name, pod.cpu_usage, pod.mem_usage
        if len(name) > MAX_NAME_BYTES:
            raise InvalidInputError(f"pod_name: {name[:40]!r}... must fit {MAX_NAME_BYTES} bytes")
        if not (0 <= cpu < MAX_CORES and 0 <= memory < MAX_BYTES):
            raise InvalidInputError(
                f"running_pods: {name!r} has cpu_usage {cpu} and mem_usage {memory}; "
                "give cores and bytes, finite and from 0"
            )
        if parsed := parse_pod_name(name):
            prefix, role, number = parsed
            pods.append((role, number, cpu, memory))
            cpus, memories = used.get(role) or used.setdefault(role, ([], []))
            cpus.append(cpu)
            memories.append(memory)
            if role == PS:
                change.replace["ps_prefix"] = prefix
    change.sample = model.pack_sample(pods, runtime.speed, runtime.global_step, runtime.time_stamp)
    change.at_least["has_usage"] = bool(used)
    for role, (cpus, memories) in used.items():
        change.at_least[f"peaks.{role}.cpu"] = max(cpus)
        change.at_least[f"peaks.{role}.memory"] = max(memories)
        change.at_least[f"peaks.{role}.total_memory"] = sum(memories)
    change.is_dated = runtime.time_stamp > 0 or runtime.global_step > 0
    if runtime.time_stamp > 0:
        change.at_most["first_time_stamp"] = runtime.time_stamp
    if prefix:
        _set_kin(change, "pods", name_from_pods(prefix, meta.name, meta.namespace, meta.user))


def _set_kin(change: Change, source: str, key: str) -> None:
    """`kin` holds the keys by which similar jobs find the record, one from each source."""
    if key:
        change.replace[f"kin.{source}"] = key


def _bounded(value: bytes, where: str, limit: int = _MAX_VALUE_BYTES) -> bytes:
    if len(value) > limit:
        raise LimitExceededError(f"{where}: has {len(value)} bytes; send at most {limit}")
    return value


# For each field of the oneof: the types that it may come under (none means any), and its rule.
_RULES: dict[str, tuple[tuple[MetricsType, ...], Callable[[JobMetrics, str, Change], None]]] = {
    "training_hyper_params": ((MetricsType.Training_Hyper_Params,), _merged),
    "workflow_feature": ((MetricsType.Workflow_Feature,), _workflow),
    "training_set_feature": ((MetricsType.Training_Set_Feature,), _merged),
    "model_feature": ((MetricsType.Model_Feature,), _model),
    "runtime_info": ((MetricsType.Runtime_Info,), _runtime),
    "job_exit_reason": ((MetricsType.Job_Exit_Reason,), _exit_reason),
    "extra_info": ((), _text),
    "type": ((MetricsType.Type,), _text),
    "resource": ((MetricsType.Resource,), _text),
    "customized_data": ((MetricsType.Customized_Data,), _text),
    "job_optimization": (
        (MetricsType.Optimization, MetricsType.Optimization_Result),
        _optimization,
    ),
}
