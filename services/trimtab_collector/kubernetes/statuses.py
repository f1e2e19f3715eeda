"""How each operator says that its job runs, is suspended, has restarted or has ended."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import Stop

Object = Mapping[str, Any]

# As a condition's type or as a phase.
_ENDINGS = {
    **dict.fromkeys(("Complete", "Completed", "Succeeded"), RunState.SUCCEEDED),
    **dict.fromkeys(("Failed", "Terminated"), RunState.FAILED),
}
# KubeRay's words, and Volcano's for a job that was aborted and can resume.
_SUSPENSIONS = ("Suspending", "Suspended", "Aborting", "Aborted")
_DEADLINE_REASON = "DeadlineExceeded"
# Kubeflow's training operator gives every failure the same reason, and tells this one in words.
_DEADLINE_WORDS = "active longer than specified deadline"


class Status(NamedTuple):
    state: RunState = RunState.RUNNING
    ended_at: datetime | None = None
    # Set if it was ended from outside.
    stop: Stop | None = None
    # How often a RayJob has been started again. A JobSet writes that on its pods.
    restarts: int = 0


def read_status(found: Object) -> Status:
    spec, status = found.get("spec") or {}, found.get("status") or {}
    read = _of_ray_job(status) if found["kind"] == "RayJob" else _of_conditions(status)
    # The spec changes before any pod is deleted, and the status only after.
    is_suspended = spec.get("suspend") or (spec.get("runPolicy") or {}).get("suspend")
    if is_suspended and read.state == RunState.RUNNING:
        return read._replace(state=RunState.SUSPENDED)
    return read


def stop_at(at: datetime | None, told: Object, **kind: Any) -> Stop:
    """`told` is a condition or a status. `kind` sets one of the flags of `Stop`."""
    notice = ": ".join(filter(None, (told.get("reason"), told.get("message"))))[:500]
    time_ns = round(at.timestamp() * 1e9) if at else 0
    return Stop(0, time_ns, "Kubernetes", notice=notice or "No reason was given", **kind)


def parse_time(text: str | None) -> datetime | None:
    time = datetime.fromisoformat(text) if text else None
    return time if time and time.tzinfo else None


def _of_conditions(status: Object) -> Status:
    holding = [each for each in status.get("conditions") or () if each.get("status") == "True"]
    # A Job says why in FailureTarget when it begins to end its pods, and in Failed once it has.
    stop = next(
        (
            stop_at(parse_time(each.get("lastTransitionTime")), each, timed_out=True)
            for each in holding
            if each.get("type") in ("FailureTarget", "Failed") and _is_deadline(each)
        ),
        None,
    )
    for condition in reversed(holding):
        if state := _ENDINGS.get(condition.get("type")):
            return Status(state, parse_time(condition.get("lastTransitionTime")), stop)
    volcano = status.get("state") or {}
    phase = status.get("phase") or volcano.get("phase", "")
    if state := _ENDINGS.get(phase):
        at = status.get("completionTime") or volcano.get("lastTransitionTime")
        return Status(state, parse_time(at))
    return Status(RunState.SUSPENDED if phase in _SUSPENSIONS else RunState.RUNNING, stop=stop)


def _of_ray_job(status: Object) -> Status:
    """`jobStatus` is one try's. Only `jobDeploymentStatus` says whether another follows."""
    phase, at = status.get("jobDeploymentStatus"), parse_time(status.get("endTime"))
    failures = int(status.get("failed") or 0)
    if phase in ("Failed", "ValidationFailed"):
        stop = stop_at(at, status, timed_out=True) if _is_deadline(status) else None
        return Status(RunState.FAILED, at, stop, max(0, failures - 1))
    if phase != "Complete":
        state = RunState.SUSPENDED if phase in _SUSPENSIONS else RunState.RUNNING
        return Status(state, restarts=failures)
    if status.get("jobStatus") == "STOPPED":
        stop = stop_at(at, {"message": "The Ray job was stopped"}, cancelled=True)
        return Status(RunState.FAILED, at, stop, failures)
    # Before version 1.1, KubeRay called a job that had failed complete as well.
    state = RunState.FAILED if status.get("jobStatus") == "FAILED" else RunState.SUCCEEDED
    return Status(state, at, restarts=failures)


def _is_deadline(told: Object) -> bool:
    return told.get("reason") == _DEADLINE_REASON or _DEADLINE_WORDS in (told.get("message") or "")
