"""Watches one run's objects until it has an outcome."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trimtab_core.units import format_seconds
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Workload
from trimtab_manifests.cpe import adaptors
from trimtab_manifests.reading.owners import controller_of
from trimtab_optimizer.engine.context import patiently
from trimtab_optimizer.engine.runner import Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.kubernetes import pod_status
from trimtab_optimizer.runners.kubernetes.inventory import pod_selector
from trimtab_optimizer.runners.kubernetes.pod_logs import PodLogs
from trimtab_optimizer.runners.kubernetes.pod_status import Outlook, Trouble
from trimtab_runtime.kubernetes import DEPLOYMENT, JOB, POD, Kind, Kubernetes, Mirror, Object
from trimtab_runtime.tasks import Tasks, wait_for_signal

_ENDPOINT_SLICE = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
_EVENT = Kind("v1", "Event", "events")
# After these, the last line that the container printed is likely to say why.
_OWN_FAULTS = (Reason.ERROR, Reason.CRASH_LOOP_BACK_OFF, Reason.SERVICE_CRASHED)
_TICK_SECONDS = 1.0
_PASSING_FAULT_SECONDS = 30.0
# A kubelet reports late, and a job's watch may be ahead of its pods'.
_LAG_SECONDS = 5.0


class _Seen:
    """The latest state of some objects, those that have been deleted included."""

    def __init__(self, wake: asyncio.Event) -> None:
        self._wake = wake
        self._by_uid: dict[str, Object] = {}
        self.deleted: set[str] = set()
        self.synced = asyncio.Event()

    async def on_change(self, old: Object | None, new: Object | None) -> None:
        if new:
            self._by_uid[new["metadata"]["uid"]] = new
        elif old:
            self.deleted.add(old["metadata"]["uid"])
        self._wake.set()

    def all(self) -> list[Object]:
        return sorted(self._by_uid.values(), key=lambda each: each["metadata"]["name"])

    def latest(self, found: Object) -> Object:
        return self._by_uid.get(found["metadata"]["uid"], found)

    def is_going(self, found: Object) -> bool:
        uid = found["metadata"]["uid"]
        if uid not in self._by_uid:
            return self.synced.is_set()
        return uid in self.deleted or "deletionTimestamp" in self._by_uid[uid]["metadata"]


@dataclass(eq=False)
class Watch:
    """`has_company` says if another trial of the experiment holds room that it will give back."""

    kubernetes: Kubernetes
    workload: Workload = field(repr=False)
    observer: Observer
    pending_seconds: float
    has_company: Callable[[], bool]

    def __post_init__(self) -> None:
        self.holds_room = False
        self._namespace = self.workload.trial.partition("/")[0]
        self._patience = {
            Outlook.FINAL: 0,
            Outlook.MAY_PASS: min(_PASSING_FAULT_SECONDS, self.pending_seconds),
            Outlook.MAY_PASS_SLOWLY: self.pending_seconds,
            Outlook.NEEDS_ROOM: self.pending_seconds,
        }
        self._tasks = Tasks()
        self._wake = asyncio.Event()
        self._logs = PodLogs(self.kubernetes, self.observer)
        self._is_placed = False
        self._troubled_since: dict[str, float] = {}
        self._service_pods = _Seen(self._wake)
        # The service's pod as it was when it became ready.
        self._server: Object | None = None
        self._reported: tuple[float, Trouble | None] = time.monotonic(), None

    async def aclose(self) -> None:
        await self._tasks.close()
        await self._logs.close()

    async def until_ready(self, service: Object, deployment: Object, *, adopted: bool) -> None:
        """With `adopted`, the client has been started already, so the service was ready once."""
        deployments = self._see(DEPLOYMENT, fields=_named(deployment))
        slices = self._see(
            _ENDPOINT_SLICE, labels=f"kubernetes.io/service-name={service['metadata']['name']}"
        )
        pods = self._service_pods = self._see(POD, labels=pod_selector(DEPLOYMENT, deployment))
        await pods.synced.wait()
        started = time.monotonic()
        while True:
            live = [pod for pod in pods.all() if not pods.is_going(pod)]
            self._follow_service()
            if live and (adopted or _has_endpoint(slices, live[0])):
                self._server = live[0]
                self._note_progress(live, None)
                return
            if deployments.is_going(deployment):
                raise TrialFailedError(Reason.DELETED, "its Deployment was deleted")
            for pod in live:
                if crash := pod_status.crash_of(pod, None):
                    raise await self._failure(crash, pod)
            obstacle = _obstacle(live, "the service") or _refusal(deployments.latest(deployment))
            if self._note_progress(live, obstacle):
                started = time.monotonic()
            if time.monotonic() - started > self.workload.ready_seconds:
                raise await self._failure(obstacle or self._lateness(live))
            await wait_for_signal(self._wake, _TICK_SECONDS)

    async def until_done(self, kind: Kind, job: Object) -> Usage:
        adaptor = self.workload.adaptor or adaptors.DEFAULT
        label = "the client" if self.workload.service else "the job"
        jobs = self._see(kind, fields=_named(job))
        seen = self._see(POD, labels=pod_selector(kind, job))

        def its_pods() -> list[Object]:
            if kind == JOB:
                uid = job["metadata"]["uid"]
                return [pod for pod in seen.all() if controller_of(pod).get("uid") == uid]
            return [p for p in seen.all() if adaptors.is_pod_of(adaptor, jobs.latest(job), p)]

        if kind != JOB:
            # Only its operator knows which pods there will be.
            self._place()
        await seen.synced.wait()
        while (outcome := adaptors.outcome_of(adaptor, jobs.latest(job))) is None:
            self._follow_main(pods := its_pods(), in_turn=kind == JOB)
            await self._check_service()
            if jobs.is_going(job):
                raise await self._failure(Trouble(Reason.DELETED, f"its {kind.name} was deleted"))
            live = [pod for pod in pods if not seen.is_going(pod)]
            obstacle = _obstacle(live, label)
            if obstacle is None and (stuck := _stuck(live, job if kind == JOB else None)):
                obstacle = await self._reported_about(stuck, label)
            self._note_progress(live, obstacle)
            await wait_for_signal(self._wake, _TICK_SECONDS)
        if outcome.succeeded:
            await self._a_moment(lambda: any(map(_has_succeeded, its_pods())))
            self._follow_main(its_pods(), in_turn=kind == JOB)
            return await self._result(its_pods())
        await self._a_moment(lambda: any(pod_status.failure_of(p, label) for p in its_pods()))
        self._follow_main(its_pods(), in_turn=kind == JOB)
        raise await self._cause(outcome, its_pods(), label)

    async def _result(self, pods: list[Object]) -> Usage:
        await self._logs.finish()
        if (first := next(filter(_has_succeeded, pods), None)) is None:
            self.observer.note("a job left no pod that had succeeded, so its output was not read")
            self.observer.read_from("")
            return Usage(is_metered=False)
        await self._logs.read_result_from(first)
        return Usage(pod_status.seconds_of(first), is_metered=False)

    async def _cause(
        self, outcome: adaptors.Outcome, pods: list[Object], label: str
    ) -> TrialFailedError:
        if self._server:
            # A client sees the service die before we do, and the service's end is the cause.
            await self._a_moment(lambda: self._service_crash() is not None)
            await self._check_service()
        if outcome.reason == "DeadlineExceeded":
            return await self._failure(Trouble(outcome.reason, "it passed activeDeadlineSeconds"))
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True):
            if failure := pod_status.failure_of(pod, label):
                return await self._failure(failure, pod)
        said = outcome.message[:400] or outcome.reason[:100]
        return await self._failure(
            Trouble(Reason.ERROR, f"{label} failed: {said}".removesuffix(": "))
        )

    async def _check_service(self) -> None:
        self._follow_service()
        if crash := self._service_crash():
            raise await self._failure(crash, self._server)

    def _service_crash(self) -> Trouble | None:
        if self._server is None:
            return None
        pod = self._service_pods.latest(self._server)
        is_evicted = pod_status.condition_of(pod, "DisruptionTarget")
        if self._service_pods.is_going(pod) and not is_evicted:
            return Trouble(Reason.SERVICE_CRASHED, "the service's pod was deleted")
        return pod_status.crash_of(pod, pod_status.restarts_of(self._server))

    def _note_progress(self, pods: list[Object], obstacle: Trouble | None) -> bool:
        """Raises if the obstacle has lasted too long. True if the run only waits for its turn."""
        needs_room = obstacle is not None and obstacle.outlook is Outlook.NEEDS_ROOM
        has_node = any(pod["spec"].get("nodeName") for pod in pods)
        self.holds_room = not needs_room and (has_node or self.holds_room)
        if has_node:
            self._place()
        now, is_queued = time.monotonic(), needs_room and self.has_company()
        if obstacle is None or is_queued:
            self._troubled_since.clear()
            return is_queued
        since = self._troubled_since.setdefault(obstacle.reason, now)
        if now - since >= self._patience[obstacle.outlook]:
            raise TrialFailedError(obstacle.reason, obstacle.message)
        return False

    def _place(self) -> None:
        if not self._is_placed:
            self._is_placed = True
            self.observer.placed()

    def _lateness(self, pods: list[Object]) -> Trouble:
        is_running = any(pod["status"].get("phase") == "Running" for pod in pods)
        problem = "its readiness probe fails" if is_running else "its pod has not started"
        seconds = format_seconds(self.workload.ready_seconds)
        return Trouble(
            Reason.PROGRESS_DEADLINE_EXCEEDED,
            f"the service was not ready after {seconds}: {problem}",
        )

    async def _reported_about(self, stuck: Object, label: str) -> Trouble | None:
        """Why a Job gets no pod, or a pod no container. Only its latest event says so."""
        if time.monotonic() - self._reported[0] > _LAG_SECONDS:
            fields = f"involvedObject.uid={stuck['metadata']['uid']}"
            events = await patiently(self.kubernetes.find, _EVENT, self._namespace, fields=fields)
            events.sort(key=lambda event: event.get("lastTimestamp") or "")
            self._reported = time.monotonic(), _trouble_in(events[-1], label) if events else None
        return self._reported[1]

    def _follow_service(self) -> None:
        for pod in self._service_pods.all():
            self._logs.follow(pod, "service")

    def _follow_main(self, pods: list[Object], *, in_turn: bool) -> None:
        """With `in_turn`, a pod that comes after all others have failed takes the lead."""
        alive = {pod["metadata"]["name"] for pod in pods if pod["status"].get("phase") != "Failed"}
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            name, lead = pod["metadata"]["name"], self._logs.lead
            if in_turn and lead not in alive and name != lead and not self._logs.has_seen(name):
                self._logs.lead_with(name)
            own = "client" if self.workload.service else ""
            self._logs.follow(pod, own if name == self._logs.lead else name)

    async def _failure(self, trouble: Trouble, pod: Object | None = None) -> TrialFailedError:
        await self._logs.finish()
        said = self._logs.last_words(pod["metadata"]["name"]) if pod else ""
        is_own_fault = trouble.reason in _OWN_FAULTS
        message = f"{trouble.message}: {said}" if said and is_own_fault else trouble.message
        return TrialFailedError(trouble.reason, message)

    async def _a_moment(self, is_known: Callable[[], bool]) -> None:
        give_up = time.monotonic() + _LAG_SECONDS
        while not is_known() and (left := give_up - time.monotonic()) > 0:
            await wait_for_signal(self._wake, left)

    def _see(self, kind: Kind, *, labels: str = "", fields: str = "") -> _Seen:
        seen = _Seen(self._wake)
        mirror = Mirror(
            self.kubernetes,
            kind,
            seen.on_change,
            namespace=self._namespace,
            labels=labels,
            fields=fields,
        )
        seen.synced = mirror.synced
        self._tasks.supervise(f"watch of trial {self.workload.trial}", mirror.run)
        return seen


def _named(found: Object) -> str:
    return f"metadata.name={found['metadata']['name']}"


def _has_succeeded(pod: Object) -> bool:
    return bool(pod["status"].get("phase") == "Succeeded")


def _has_endpoint(slices: _Seen, pod: Object) -> bool:
    """Whether the pod is ready, and its Service leads to it."""
    return pod_status.condition_of(pod, "Ready").get("status") == "True" and any(
        endpoint["conditions"].get("ready")
        and endpoint.get("targetRef", {}).get("uid") == pod["metadata"]["uid"]
        for each in slices.all()
        for endpoint in each.get("endpoints") or ()
    )


def _obstacle(pods: list[Object], label: str) -> Trouble | None:
    """The worst obstacle. Waiting for room is none while other pods of the job are running."""
    found = [trouble for pod in pods if (trouble := pod_status.obstacle_of(pod, label))]
    if any(pod["status"].get("phase") == "Running" for pod in pods):
        found = [trouble for trouble in found if trouble.outlook is not Outlook.NEEDS_ROOM]
    return min(found, key=lambda trouble: trouble.outlook.value, default=None)


def _stuck(pods: list[Object], job: Object | None) -> Object | None:
    """The Job or pod that should have got further, though its status tells of no fault."""
    if all(pod["status"].get("phase") == "Failed" for pod in pods):
        return job
    return next((pod for pod in pods if pod["status"].get("phase") == "Pending"), None)


def _trouble_in(event: Object, label: str) -> Trouble | None:
    reason, message = event.get("reason"), event.get("message", "")
    if reason in ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
        message = f"{label} cannot start: {message[:400]}"
        return Trouble(Reason.START_ERROR, message, Outlook.MAY_PASS_SLOWLY)
    return _refused(message) if reason == "FailedCreate" else None


def _refusal(deployment: Object) -> Trouble | None:
    condition = pod_status.condition_of(deployment, "ReplicaFailure")
    return _refused(condition["message"]) if condition.get("status") == "True" else None


def _refused(message: str) -> Trouble:
    outlook = Outlook.NEEDS_ROOM if "exceeded quota" in message else Outlook.MAY_PASS
    return Trouble(Reason.FAILED_CREATE, f"Kubernetes refuses its pod: {message[:400]}", outlook)
