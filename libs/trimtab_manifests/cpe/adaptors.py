"""How each kind of job says that it is done, and which pods are its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Object = Mapping[str, Any]

DEFAULT, RIPSAW, MPI, KUBEFLOW = ADAPTORS = ("default", "ripsaw", "mpi", "kubeflow")
# Older Kubeflow operators set the first label, and newer ones the second.
_JOB_LABELS = ("job-name", "training.kubeflow.org/job-name")


class Outcome(NamedTuple):
    succeeded: bool
    reason: str = ""
    message: str = ""


def outcome_of(adaptor: str, job: Object) -> Outcome | None:
    """None while the job is under way."""
    status = job.get("status") or {}
    if adaptor == RIPSAW:
        if status.get("state") not in ("Complete", "Failed"):
            return None
        return Outcome(status["state"] == "Complete", "Failed", str(status.get("message", "")))
    holding = [each for each in status.get("conditions") or () if each.get("status") == "True"]
    for condition in holding:
        kind, reason = condition.get("type"), str(condition.get("reason", ""))
        if kind == "Failed":
            return Outcome(False, reason, str(condition.get("message", "")))
        if kind == "Complete" if adaptor == DEFAULT else "JobSucceeded" in reason:
            return Outcome(True)
    return None


def is_pod_of(adaptor: str, job: Object, pod: Object) -> bool:
    job_name, name = job["metadata"]["name"], pod["metadata"]["name"]
    if adaptor == MPI:
        return bool(name.startswith(f"{job_name}-launcher"))
    if adaptor == RIPSAW:
        run = (job.get("status") or {}).get("suuid")
        workload = (job.get("spec", {}).get("workload") or {}).get("name")
        return all(part and str(part) in name for part in (run, workload))
    labels = pod["metadata"].get("labels", {})
    return any(labels.get(label) == job_name for label in _JOB_LABELS)
