"""Runs a workload's containers as local processes."""

import asyncio
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path

from trimtab_optimizer.engine.runner import (
    Observer,
    Pod,
    TrialFailedError,
    Usage,
    Workload,
)
from trimtab_optimizer.local import ports
from trimtab_optimizer.local.launches import Launcher, expand
from trimtab_optimizer.local.machine import Machine, Placement
from trimtab_optimizer.local.process import Launch, Process, started
from trimtab_optimizer.local.sequence import Part, Run, check_has_containers, pods_of, request_of


class LocalRunner:
    """`given` are the variables with which every trial reaches the service."""

    def __init__(
        self, machine: Machine, launcher: Launcher, folder: Path, given: Mapping[str, str]
    ) -> None:
        self._machine = machine
        self._launcher = launcher
        self._folder = folder
        self._given = given
        self._ports = ports.Ports()

    def check(self, workload: Workload) -> None:
        check_has_containers(workload, "local")
        self._machine.check(request_of(workload))
        for pod in pods_of(workload):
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

        check_has_containers(workload, "local")
        folder = self._folder / workload.experiment_uid / _folder_name(workload.trial)
        async with AsyncExitStack() as cleanup:
            placement = await cleanup.enter_async_context(self._machine.place(request_of(workload)))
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
                **self._given,
            }
            return await _Run(workload, observer, self._launcher, placement, variables).run()

    async def forget(self, experiment_uid: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder / experiment_uid, ignore_errors=True)


class _Run(Run[Process]):
    def __init__(
        self,
        workload: Workload,
        observer: Observer,
        launcher: Launcher,
        placement: Placement,
        variables: dict[str, str],
    ) -> None:
        super().__init__(workload, observer)
        self._launcher = launcher
        self._placement = placement
        self._variables = variables

    def start(self, part: Part, beside: Sequence[Process]) -> AbstractAsyncContextManager[Process]:
        workload, container, given = self.workload, part.container, dict(self._variables)
        if container.resources.gpus is not None:
            given["CUDA_VISIBLE_DEVICES"] = ",".join(self._placement.gpus[part.slot])
        if part.is_main and workload.service:
            given["ServiceName"] = f"{ports.HOST}:{given['TRIMTAB_PORT']}"
            given["DBPort"] = given["TRIMTAB_RESULT_ADDR"].rpartition(":")[2]
        for wish in container.cluster_only:
            self.observer.note(f"not provided or enforced on the local runner: {wish}")
        environment = self._launcher.environment(workload, container, given)
        launch = Launch(
            part.label,
            self._launcher.words(workload, container, environment),
            environment,
            os.fsdecode(workload.caller.directory) or given["TRIMTAB_TRIAL_DIR"],
            self._placement.cores[part.slot],
            container.resources.memory_limit_bytes,
            lambda use: self.observer.using(
                replace(use, name=part.name, requested=container.resources)
            ),
        )
        return started(
            launch, lambda lines: self.observer.output(part.source, lines, from_main=part.is_main)
        )

    async def why_not_ready(self, pod: Pod, servers: Sequence[Process]) -> str | None:
        if not await self._port(servers):
            return "it does not listen on TRIMTAB_PORT"
        return None if await self._probe(pod, servers) else "its readiness probe fails"

    async def _port(self, servers: Sequence[Process]) -> int:
        """The port that the service was given or, failing that, the one its manifest declares."""
        listening = await asyncio.to_thread(ports.listening_ports, [s.keeper_pid for s in servers])
        if (given := int(self._variables["TRIMTAB_PORT"])) in listening:
            return given
        if (declared := self.workload.service_port) not in listening:
            return 0
        self.observer.note(
            f"the service listens on port {declared} and not on TRIMTAB_PORT, "
            "so two trials cannot run at once"
        )
        self._variables["TRIMTAB_PORT"] = str(declared)
        return declared

    async def _probe(self, pod: Pod, servers: Sequence[Process]) -> bool:
        for container, server in zip(pod.containers, servers, strict=True):
            probe = container.probe
            if probe.http_path and not await ports.answers(
                ports.HOST, int(self._variables["TRIMTAB_PORT"]), probe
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


def _folder_name(trial: str) -> str:
    """The end of a trial's name is what tells it from the others of its experiment."""
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in trial[-8:])
