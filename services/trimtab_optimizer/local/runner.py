"""Runs a workload's containers as local processes."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trimtab._shared.units import format_seconds
from trimtab.errors import InvalidInputError
from trimtab_optimizer.engine.runner import (
    Container,
    Observer,
    Pod,
    TrialFailedError,
    Usage,
    Workload,
)
from trimtab_optimizer.local import ports
from trimtab_optimizer.local.launches import Launcher, expand
from trimtab_optimizer.local.machine import Machine, Placement, Request
from trimtab_optimizer.local.process import Launch, Process, started

_T = TypeVar("_T")
_FIRST_PROBE_SECONDS = 0.02
_LONGEST_PROBE_SECONDS = 0.25
_RETRY_SECONDS = 0.2


class LocalRunner:
    def __init__(
        self, machine: Machine, launcher: Launcher, folder: Path, result_address: str
    ) -> None:
        self._machine = machine
        self._launcher = launcher
        self._folder = folder
        self._result_address = result_address
        self._ports = ports.Ports()

    def check(self, workload: Workload) -> None:
        _check_has_containers(workload)
        self._machine.check(_request(workload))
        for pod in _pods(workload):
            for container in (*pod.init_containers, *pod.containers):
                self._launcher.check(workload, container)

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        def report() -> None:
            for note in placement.notes:
                observer.note(note)
            try:
                folder.rmdir()
            except OSError:
                if folder.exists():
                    observer.left_files(str(folder))

        _check_has_containers(workload)
        folder = self._folder / workload.experiment_uid / _folder_name(workload.trial)
        async with AsyncExitStack() as cleanup:
            placement = await cleanup.enter_async_context(self._machine.place(_request(workload)))
            observer.placed()
            cleanup.callback(report)
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise TrialFailedError("StartError", f"cannot make its folder: {error}") from error
            for note in placement.notes:
                observer.note(note)
            variables = {
                "TRIMTAB_TRIAL": workload.trial,
                "TRIMTAB_TRIAL_DIR": str(folder),
                "TRIMTAB_PORT": str(cleanup.enter_context(self._ports.lend())),
                "TRIMTAB_RESULT_ADDR": self._result_address,
            }
            return await _Run(workload, observer, self._launcher, placement, variables).run()

    async def forget(self, experiment_uid: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder / experiment_uid, ignore_errors=True)


@dataclass(frozen=True)
class _Run:
    workload: Workload
    observer: Observer
    launcher: Launcher
    placement: Placement
    variables: dict[str, str]

    async def run(self) -> Usage:
        service = self.workload.service
        if service is None:
            return await self._run_main()
        async with AsyncExitStack() as cleanup:
            servers = await self._start_pod(service, cleanup)
            await _while_alive(servers, self._until_ready(service, servers))
            usage = await _while_alive(servers, self._run_main())
        for server in servers:
            if failure := server.failure():
                raise failure
        return replace(_total(servers), seconds=usage.seconds)

    async def _run_main(self) -> Usage:
        for _ in range(self.workload.main.retries):
            with suppress(TrialFailedError):
                return await self._try_main()
            await asyncio.sleep(_RETRY_SECONDS)
        return await self._try_main()

    async def _try_main(self) -> Usage:
        await self.observer.running()
        async with AsyncExitStack() as cleanup:
            processes = await self._start_pod(self.workload.main, cleanup)
            remaining = processes
            while remaining:
                await _first_to_end(remaining)
                for process in remaining:
                    if process.ended.is_set() and (failure := process.failure()):
                        raise failure
                remaining = [process for process in remaining if not process.ended.is_set()]
        return _total(processes)

    async def _start_pod(self, pod: Pod, cleanup: AsyncExitStack) -> list[Process]:
        for container in pod.init_containers:
            async with self._start(pod, container) as process:
                await process.ended.wait()
            if failure := process.failure():
                raise failure
        return [await cleanup.enter_async_context(self._start(pod, c)) for c in pod.containers]

    def _start(self, pod: Pod, container: Container) -> AbstractAsyncContextManager[Process]:
        workload, is_main = self.workload, pod is self.workload.main
        role = "service" if not is_main else "client" if workload.service else "command"
        is_alone = len(pod.containers) + len(pod.init_containers) == 1
        source = container.name if not is_alone else role if workload.service else ""
        # An init container runs on what the pod's first container will have.
        index = next((i for i, other in enumerate(pod.containers) if other is container), 0)
        index += len(workload.service.containers) if is_main and workload.service else 0
        given = dict(self.variables)
        if container.resources.gpus is not None:
            given["CUDA_VISIBLE_DEVICES"] = ",".join(self.placement.gpus[index])
        if is_main and workload.service:
            given["ServiceName"] = f"{ports.HOST}:{given['TRIMTAB_PORT']}"
            given["DBPort"] = given["TRIMTAB_RESULT_ADDR"].rpartition(":")[2]
        for wish in container.cluster_only:
            self.observer.note(f"not provided or enforced on the local runner: {wish}")
        environment = self.launcher.environment(workload, container, given)
        launch = Launch(
            f"the {role}" if is_alone else f"container {container.name}",
            self.launcher.words(workload, container, environment),
            environment,
            os.fsdecode(workload.caller.directory) or given["TRIMTAB_TRIAL_DIR"],
            self.placement.cores[index],
            container.resources.memory_limit_bytes,
            lambda use: self.observer.using(replace(use, name=f"{role}/{container.name}")),
        )
        return started(launch, lambda lines: self.observer.output(source, lines, from_main=is_main))

    async def _until_ready(self, pod: Pod, servers: Sequence[Process]) -> None:
        pause, port = _FIRST_PROBE_SECONDS, 0
        try:
            async with asyncio.timeout(self.workload.ready_seconds):
                while not ((port := await self._port(servers)) and await self._probe(pod, servers)):
                    await asyncio.sleep(pause)
                    pause = min(1.3 * pause, _LONGEST_PROBE_SECONDS)
        except TimeoutError:
            problem = "its readiness probe fails" if port else "it does not listen on TRIMTAB_PORT"
            raise TrialFailedError(
                "ProgressDeadlineExceeded",
                f"the service was not ready after {format_seconds(self.workload.ready_seconds)}: "
                f"{problem}",
            ) from None

    async def _port(self, servers: Sequence[Process]) -> int:
        """The port that the service was given or, failing that, the one its manifest declares."""
        listening = await asyncio.to_thread(ports.listening_ports, [s.keeper_pid for s in servers])
        if (given := int(self.variables["TRIMTAB_PORT"])) in listening:
            return given
        if (declared := self.workload.service_port) not in listening:
            return 0
        self.observer.note(
            f"the service listens on port {declared} and not on TRIMTAB_PORT, "
            "so two trials cannot run at once"
        )
        self.variables["TRIMTAB_PORT"] = str(declared)
        return declared

    async def _probe(self, pod: Pod, servers: Sequence[Process]) -> bool:
        for container, server in zip(pod.containers, servers, strict=True):
            probe = container.probe
            if probe.http_path and not await ports.answers(
                int(self.variables["TRIMTAB_PORT"]), probe
            ):
                return False
            if probe.command:
                words = [expand(word, server.launch.environment) for word in probe.command]
                probing = replace(server.launch, words=words, on_reading=lambda _: None)
                async with started(probing, lambda _: None) as check:
                    await check.ended.wait()
                if check.failure():
                    return False
        return True


async def _while_alive(servers: Sequence[Process], work: Awaitable[_T]) -> _T:
    """Do `work`, unless a container of the service ends first."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(_first_to_end(servers))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done() and working.exception():
            # A client may see the service die before we do, and the service's end is the cause.
            await asyncio.wait([watching], timeout=_RETRY_SECONDS)
        if not watching.done():
            return working.result()
        ended = next(server for server in servers if server.ended.is_set())
        failure = ended.failure() or TrialFailedError("Error", f"{ended.launch.label} exited")
        if failure.reason == "Error":
            failure.reason = "ServiceCrashed"
        raise failure
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


async def _first_to_end(processes: Sequence[Process]) -> None:
    waits = [asyncio.create_task(process.ended.wait()) for process in processes]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


def _check_has_containers(workload: Workload) -> None:
    if not workload.main.containers:
        kind = " ".join(str(workload.objects[0][key]) for key in ("apiVersion", "kind"))
        raise InvalidInputError(
            f"spec.benchmarkOperator: its jobs are {kind} objects, which only a cluster can run; "
            "the local runner takes batch/v1 Jobs, whose operator is `none`"
        )


def _pods(workload: Workload) -> list[Pod]:
    return [workload.service, workload.main] if workload.service else [workload.main]


def _request(workload: Workload) -> Request:
    resources = [container.resources for pod in _pods(workload) for container in pod.containers]
    return Request(resources, workload.parallel, workload.oversubscribe)


def _total(processes: Sequence[Process]) -> Usage:
    used = [process.usage for process in processes]
    return Usage(
        max(each.seconds for each in used),
        sum(each.cpu_seconds for each in used),
        sum(each.memory_peak_bytes for each in used),
    )


def _folder_name(trial: str) -> str:
    """The end of a trial's name is what tells it from the others of its experiment."""
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in trial[-8:])
