"""What a pod's status says has gone wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from trimtab_experiments.states import Reason

Object = Mapping[str, Any]

_MAX_DETAIL_CHARACTERS = 400
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_HOPELESS_IMAGES = ("InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError")
_RESTARTS_OF_A_LOOP = 2


class Outlook(Enum):
    """Whether a trouble may end by itself, which decides how long it is waited out."""

    FINAL = auto()
    # Kubernetes tries again, and a passing fault would soon be over.
    MAY_PASS = auto()
    # The same, where a passing fault can last for minutes.
    MAY_PASS_SLOWLY = auto()
    # It ends when other pods do, or when a node is added.
    NEEDS_ROOM = auto()


@dataclass(frozen=True)
class Trouble:
    reason: str
    message: str
    outlook: Outlook = Outlook.FINAL


def obstacle_of(pod: Object, label: str) -> Trouble | None:
    """What keeps the pod from starting. `label` is what messages call it."""
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        message = f"no node has room for {label}{_detail(scheduled)}"
        return Trouble(Reason.UNSCHEDULABLE, message, Outlook.NEEDS_ROOM)
    for status in container_statuses(pod):
        waiting = status.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) in (*_PULL_FAILURES, *_HOPELESS_IMAGES):
            return Trouble(
                Reason.IMAGE_PULL_BACK_OFF,
                f"the image {status['image']} of {label} cannot be pulled{_detail(waiting)}",
                Outlook.MAY_PASS if reason in _PULL_FAILURES else Outlook.FINAL,
            )
        if reason in _START_FAILURES:
            message = f"{label} cannot start{_detail(waiting)}"
            return Trouble(Reason.START_ERROR, message, Outlook.MAY_PASS)
    return None


def failure_of(pod: Object, label: str) -> Trouble | None:
    """Why a pod that should run to its end has failed, if it has."""
    status = pod.get("status", {})
    if status.get("phase") == "Failed" and status.get("reason"):
        return Trouble(status["reason"], f"{label} was ended by its node{_detail(status)}")
    if (disruption := condition_of(pod, "DisruptionTarget")).get("status") == "True":
        return Trouble(Reason.EVICTED, f"{label} was evicted{_detail(disruption)}")
    failures = []
    for container in container_statuses(pod):
        state, last_state = container.get("state", {}), container.get("lastState", {})
        if (ended := state.get("terminated") or last_state.get("terminated")) and ended["exitCode"]:
            failures.append(_ending(pod, container["name"], ended, label))
    return min(failures, key=lambda each: each.reason != Reason.OOM_KILLED, default=None)


def crash_of(pod: Object, restarts_when_ready: int | None) -> Trouble | None:
    """Why a service's pod counts as crashed. Until it is ready, one crash is forgiven."""
    is_early = restarts_when_ready is None
    failure = failure_of(pod, "the service")
    if failure and failure.reason != Reason.ERROR:
        return failure
    message = failure.message if failure else "the service exited"
    if is_early:
        most = max((each["restartCount"] for each in container_statuses(pod)), default=0)
        if most < _RESTARTS_OF_A_LOOP and not _is_backing_off_again(pod):
            return None
        return Trouble(Reason.CRASH_LOOP_BACK_OFF, f"{message}, each time that it was started")
    statuses = pod["status"].get("containerStatuses", ())
    if restarts_of(pod) != restarts_when_ready or any(
        "running" not in s["state"] for s in statuses
    ):
        return Trouble(Reason.SERVICE_CRASHED, message)
    return None


def restarts_of(pod: Object) -> int:
    return sum(each["restartCount"] for each in container_statuses(pod))


def seconds_of(pod: Object) -> float:
    """How long its longest container ran. Kubernetes gives whole seconds."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    spans = [
        datetime.fromisoformat(ended["finishedAt"]) - datetime.fromisoformat(ended["startedAt"])
        for ended in (each["state"].get("terminated", {}) for each in statuses)
        if ended.get("startedAt") and ended.get("finishedAt")
    ]
    return max((span.total_seconds() for span in spans), default=0)


def condition_of(found: Object, kind: str) -> Object:
    """The object's condition of this type, or an empty one."""
    conditions = found.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each.get("type") == kind), {})


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _is_backing_off_again(pod: Object) -> bool:
    return any(
        each["restartCount"]
        and each["state"].get("waiting", {}).get("reason") == "CrashLoopBackOff"
        for each in container_statuses(pod)
    )


def _ending(pod: Object, name: str, ended: Object, label: str) -> Trouble:
    specs = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    if len(specs) > 1:
        label = f"container {name} of {label}"
    # With a tiny limit, the runtime itself is killed as it sets the container up.
    if ended.get("reason") == "OOMKilled" or "OOM-killed" in ended.get("message", ""):
        spec = next(each for each in specs if each["name"] == name)
        limit = spec.get("resources", {}).get("limits", {}).get("memory")
        cause = f"at its memory limit of {limit}" if limit else "for lack of memory"
        return Trouble(Reason.OOM_KILLED, f"{label} was killed {cause}")
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return Trouble(Reason.START_ERROR, f"{label} cannot start{_detail(ended)}")
    return Trouble(Reason.ERROR, f"{label} exited with status {ended['exitCode']}")


def _detail(part: Object) -> str:
    message = " ".join(str(part.get("message") or "").split())
    return f": {message[:_MAX_DETAIL_CHARACTERS]}" if message else ""
