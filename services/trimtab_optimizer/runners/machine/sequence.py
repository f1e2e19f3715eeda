"""The order in which one machine runs a workload's containers, as processes or in an engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Protocol, TypeVar

from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_seconds
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Container, Pod, Workload
from trimtab_optimizer.engine.runner import Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.machine.allocation import Request

_FIRST_PROBE_SECONDS = 0.02
_LONGEST_PROBE_SECONDS = 0.25
_RETRY_SECONDS = 0.2


class Running(Protocol):
    """A container that has been started."""

    label: str
    ended: asyncio.Event
    usage: Usage

    def failure(self) -> TrialFailedError | None:
        """Why it failed. None while it runs, if it succeeded, and if it was asked to end."""


_T = TypeVar("_T")
_Running = TypeVar("_Running", bound=Running)


@dataclass(frozen=True)
class Part:
    """A container, and its place in the workload."""

    container: Container
    is_main: bool
    # Its index in `request_of`. An init container takes the slot of its pod's first container.
    slot: int
    # Tells it from every other start in this run, and is the same if the run is made again.
    key: str
    # What its use of the machine is reported under.
    name: str
    # What a message calls it, such as "the service".
    label: str
    # What its lines in the log start with.
    source: str


@dataclass
class Run(ABC, Generic[_Running]):
    """Starts the service, waits until it is ready, and runs `main` to its end."""

    # How long after a container's end we may hear of it.
    notice_seconds = 0.2

    workload: Workload
    observer: Observer

    @abstractmethod
    def start(
        self, part: Part, beside: Sequence[_Running]
    ) -> AbstractAsyncContextManager[_Running]:
        """Start a container, or take it up. `beside` has those of its pod that have started."""

    @abstractmethod
    async def why_not_ready(self, pod: Pod, servers: Sequence[_Running]) -> str | None:
        """Probe the service once. None means that it is ready."""

    @abstractmethod
    async def has_begun(self, part: Part) -> bool:
        """Whether this container has been started before, by an earlier service."""

    async def run(self) -> Usage:
        service = self.workload.service
        if service is None:
            return await self._run_main()
        async with AsyncExitStack() as cleanup:
            servers = await self._start_pod(service, 0, cleanup)
            probe = partial(self.why_not_ready, service, servers)
            ready = until_ready(probe, "the service", self.workload.ready_seconds)
            await while_alive(servers, ready, self.notice_seconds)
            usage = await while_alive(servers, self._run_main(), self.notice_seconds)
        for server in servers:
            if failure := server.failure():
                raise failure
        return replace(_total(servers), seconds=usage.seconds)

    async def _run_main(self) -> Usage:
        retries = self.workload.main.retries
        for attempt in range(retries):
            with suppress(TrialFailedError):
                return await self._try_main(attempt)
            await asyncio.sleep(_RETRY_SECONDS)
        return await self._try_main(retries)

    async def _try_main(self, attempt: int) -> Usage:
        if await self.has_begun(parts_of(self.workload, self.workload.main, attempt)[0]):
            self.observer.read_from("")
        else:
            await self.observer.running()
        async with AsyncExitStack() as cleanup:
            remaining = started = await self._start_pod(self.workload.main, attempt, cleanup)
            while remaining:
                await _first_to_end(remaining)
                for each in remaining:
                    if each.ended.is_set() and (failure := each.failure()):
                        raise failure
                remaining = [each for each in remaining if not each.ended.is_set()]
        return _total(started)

    async def _start_pod(self, pod: Pod, attempt: int, cleanup: AsyncExitStack) -> list[_Running]:
        parts, count = parts_of(self.workload, pod, attempt), len(pod.init_containers)
        for part in parts[:count]:
            async with self.start(part, ()) as running:
                await running.ended.wait()
            if failure := running.failure():
                raise failure
        started: list[_Running] = []
        for part in parts[count:]:
            started.append(await cleanup.enter_async_context(self.start(part, started)))
        return started


async def until_ready(
    why_not: Callable[[], Awaitable[str | None]], label: str, seconds: float
) -> None:
    pause = _FIRST_PROBE_SECONDS
    problem: str | None = "its first probe got no answer"
    try:
        async with asyncio.timeout(seconds):
            while problem := await why_not():
                await asyncio.sleep(pause)
                pause = min(1.3 * pause, _LONGEST_PROBE_SECONDS)
    except TimeoutError:
        raise TrialFailedError(
            Reason.PROGRESS_DEADLINE_EXCEEDED,
            f"{label} was not ready after {format_seconds(seconds)}: {problem}",
        ) from None


async def while_alive(servers: Sequence[Running], work: Awaitable[_T], notice_seconds: float) -> _T:
    """Do `work`, unless a container of the service ends first."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(_first_to_end(servers))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done() and working.exception():
            # A client may see the service die before we do, and the service's end is the cause.
            await asyncio.wait([watching], timeout=notice_seconds)
        if not watching.done():
            return working.result()
        ended = next(server for server in servers if server.ended.is_set())
        failure = ended.failure() or TrialFailedError(Reason.ERROR, f"{ended.label} exited")
        if failure.reason == Reason.ERROR:
            failure.reason = Reason.SERVICE_CRASHED
        raise failure
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


def pods_of(workload: Workload) -> list[Pod]:
    return [workload.service, workload.main] if workload.service else [workload.main]


def request_of(workload: Workload) -> Request:
    """A server's client is given no room of its own."""
    pods = [Pod([workload.server.container])] if workload.server else pods_of(workload)
    resources = [container.resources for pod in pods for container in pod.containers]
    return Request(resources, workload.parallel, workload.oversubscribe)


def check_has_containers(workload: Workload, runner: str) -> None:
    if not workload.main.containers:
        kind = " ".join(str(workload.objects[0][key]) for key in ("apiVersion", "kind"))
        raise InvalidInputError(
            f"spec.benchmarkOperator: its jobs are {kind} objects, which only a cluster can run; "
            f"the {runner} runner takes batch/v1 Jobs, whose operator is `none`"
        )


def parts_of(workload: Workload, pod: Pod, attempt: int) -> list[Part]:
    """The pod's containers in the order of their starts, with init containers first."""
    is_main, containers = pod is workload.main, [*pod.init_containers, *pod.containers]
    role = "service" if not is_main else "client" if workload.service else "command"
    first_slot = len(workload.service.containers) if is_main and workload.service else 0
    is_alone = len(containers) == 1
    return [
        Part(
            container,
            is_main,
            slot=first_slot + max(0, index - len(pod.init_containers)),
            key=f"{role}-{index}-{attempt}",
            name=f"{role}/{container.name}",
            label=f"the {role}" if is_alone else f"container {container.name}",
            source=container.name if not is_alone else role if workload.service else "",
        )
        for index, container in enumerate(containers)
    ]


async def _first_to_end(containers: Sequence[Running]) -> None:
    waits = [asyncio.create_task(container.ended.wait()) for container in containers]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


def _total(containers: Sequence[Running]) -> Usage:
    used = [container.usage for container in containers]
    return Usage(
        max(each.seconds for each in used),
        sum(each.cpu_seconds for each in used),
        sum(each.memory_peak_bytes for each in used),
    )
