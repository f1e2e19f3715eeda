"""Runs a workload's containers as local processes."""

import asyncio
import os
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trimtab_core.running_trials import RUNNING_TRIALS
from trimtab_core.trials import TRIAL_VARIABLE
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Pod, Workload
from trimtab_optimizer.engine.runner import Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.local.process import Launch, Process, Recovery, started
from trimtab_optimizer.runners.local.recovery import HeldRun, RunFolder, RunFolders
from trimtab_optimizer.runners.local.servers import SERVER_PORTS, Room, Servers
from trimtab_optimizer.runners.machine import ports, sequence
from trimtab_optimizer.runners.machine.allocation import Capacity, Machine, Placement
from trimtab_optimizer.runners.machine.launches import Launcher, expand

_TAKEN_UP = (
    "the optimizer was restarted while a trial ran, so its memory peak may be too low, "
    "and its time limit began anew"
)
_GAP = "the middle of a trial's long output could not be read again after the optimizer's restart"


@dataclass
class LocalRunner:
    """`given` has the variables that tell every trial how to reach the service."""

    capacity: Capacity
    launcher: Launcher
    folder: Path
    given: Mapping[str, str]
    orphan_seconds: float

    def __post_init__(self) -> None:
        self._runs = RunFolders(self.folder / RUNNING_TRIALS)
        self._under_way: set[Path] = set()
        self._machine = Machine(self.capacity, lambda: self._runs.placements(but=self._under_way))
        self._ports = ports.Ports()
        self._servers = Servers(self._room_for_server, self.launcher)

    def check(self, workload: Workload) -> None:
        sequence.check_has_containers(workload, "local")
        self._machine.check(sequence.request_of(workload))
        for pod in sequence.pods_of(workload):
            for container in (*pod.init_containers, *pod.containers):
                self.launcher.check(workload, container)
        if workload.server:
            self.launcher.check(workload, workload.server.container, "serve")

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        def report() -> None:
            for note in placement.notes:
                observer.note(note)

        sequence.check_has_containers(workload, "local")
        if workload.server:
            # A server may go on writing to the folder of the trial that started it.
            is_in_use = partial(self._servers.was_started_by, workload.trial)
            with self._trial_folder(workload, observer, is_in_use) as variables:
                return await self._servers.load(workload, observer, variables)
        kept = self._runs.folder_of(workload.experiment_uid, workload.trial)
        held = await _take_up(kept, workload, observer)
        async with AsyncExitStack() as cleanup:
            placement, port = await cleanup.enter_async_context(self._room(workload, kept, held))
            observer.placed()
            cleanup.callback(report)
            folder = self._trial_folder(workload, observer, lambda: kept.is_taken_over)
            variables = {**cleanup.enter_context(folder), "TRIMTAB_PORT": str(port)}
            if not held:
                with _as_start_error():
                    kept.write(HeldRun(workload.trial, workload.run_number, port, placement))
            report()
            usage = await _Run(workload, observer, self, placement, variables, kept).run()
            gpus = [gpu for each in placement.gpus for gpu in each]
            return replace(usage, cores=sorted(placement.all_cores), gpus=gpus, port=port)

    async def release(self, experiment_uid: str, trial: str) -> None:
        await self._runs.folder_of(experiment_uid, trial).remove()
        await self._servers.until_ended(experiment_uid)

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        await self._servers.end_unused(experiment_uid)
        return await self._runs.keep_only(experiment_uid, trials, epoch)

    async def forget(self, experiment_uid: str) -> None:
        await self._servers.end_unused(experiment_uid)
        await self._runs.forget(experiment_uid)
        await asyncio.to_thread(shutil.rmtree, self.folder / experiment_uid, ignore_errors=True)

    @asynccontextmanager
    async def _room(
        self, workload: Workload, kept: RunFolder, held: HeldRun | None = None
    ) -> AsyncIterator[tuple[Placement, int]]:
        """Waits for the workload's part of the machine, and gives it with a port."""
        request, among = sequence.request_of(workload), SERVER_PORTS if workload.server else (0,)
        self._under_way.add(kept.path)
        try:
            async with self._machine.place(request, held.placement if held else None) as placement:
                with self._ports.reserve(held.port if held else 0, among) as port:
                    yield placement, port
        finally:
            self._under_way.discard(kept.path)

    @asynccontextmanager
    async def _room_for_server(self, workload: Workload) -> AsyncIterator[Room]:
        """Its record names no trial, so a later service ends the server and waits for its end."""
        kept = self._runs.folder_of(workload.experiment_uid, uuid.uuid4().hex)
        async with self._room(workload, kept) as (placement, port):
            try:
                with _as_start_error():
                    kept.write(HeldRun("", 0, port, placement))
                yield Room(self._machine, placement, port, kept.socket_of("server"))
            finally:
                await kept.remove()

    @contextmanager
    def _trial_folder(
        self, workload: Workload, observer: Observer, is_in_use: Callable[[], bool]
    ) -> Iterator[dict[str, str]]:
        """Gives the trial's variables. Its folder stays afterwards only if it has files."""
        folder = self.folder / workload.experiment_uid / _folder_name(workload.trial)
        with _as_start_error():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
        try:
            yield {TRIAL_VARIABLE: workload.trial, "TRIMTAB_TRIAL_DIR": str(folder), **self.given}
        finally:
            with suppress(OSError):
                if any(folder.iterdir()):
                    observer.left_files(str(folder))
                elif not (observer.is_leaving() or is_in_use()):
                    folder.rmdir()


@contextmanager
def _as_start_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrialFailedError(Reason.START_ERROR, f"cannot make its folder: {error}") from error


async def _take_up(kept: RunFolder, workload: Workload, observer: Observer) -> HeldRun | None:
    """The room that an earlier service gave this run. None if it must wait for room anew."""
    held = kept.read()
    if held is None or held.number != workload.run_number:
        await kept.remove()
        return None
    observer.note(_TAKEN_UP)
    # Between two of its commands a run holds nothing, and another may have been given its room.
    last = sequence.parts_of(workload, workload.main, workload.main.retries)[-1]
    return held if kept.is_running() or kept.socket_of(last.key).exists() else None


@dataclass
class _Run(sequence.Run[Process]):
    runner: LocalRunner
    placement: Placement
    variables: dict[str, str]
    kept: RunFolder

    def is_leaving(self) -> bool:
        return self.observer.is_leaving() or self.kept.is_taken_over

    async def has_begun(self, part: sequence.Part) -> bool:
        return self.kept.socket_of(part.key).exists()

    def start(
        self, part: sequence.Part, beside: Sequence[Process]
    ) -> AbstractAsyncContextManager[Process]:
        workload, container, given = self.workload, part.container, dict(self.variables)
        if container.resources.gpus is not None:
            given["CUDA_VISIBLE_DEVICES"] = ",".join(self.placement.gpus[part.slot])
        if part.is_main and workload.service:
            given["ServiceName"] = f"{ports.HOST}:{given['TRIMTAB_PORT']}"
            given["DBPort"] = given["TRIMTAB_RESULT_ADDR"].rpartition(":")[2]
        for wish in container.cluster_only:
            self.observer.note(f"not provided or enforced on the local runner: {wish}")
        environment = self.runner.launcher.environment(workload, container, given)
        servers = workload.service.containers if workload.service else ()
        launch = Launch(
            part.label,
            self.runner.launcher.words(workload, container, environment),
            environment,
            os.fsdecode(workload.caller.directory) or given["TRIMTAB_TRIAL_DIR"],
            self.placement.cores[part.slot],
            container.resources.memory_limit_bytes,
            lambda use: self.observer.using(
                replace(use, name=part.name, requested=container.resources)
            ),
            Recovery(
                self.kept.socket_of(part.key),
                self.runner.orphan_seconds,
                self.is_leaving,
                on_gap=lambda: self.observer.note(_GAP),
                is_server=not part.is_main and container in servers,
                # A client saves its result by a call, and Morphling's tries only once.
                needs_service=part.is_main and workload.service is not None,
            ),
        )
        return started(
            launch, lambda lines: self.observer.output(part.source, lines, from_main=part.is_main)
        )

    async def why_not_ready(self, pod: Pod, servers: Sequence[Process]) -> str | None:
        port = await self._port(servers)
        if await self.has_begun(sequence.parts_of(self.workload, self.workload.main, 0)[0]):
            return None
        if any(server.was_asked_before for server in servers):
            raise TrialFailedError(
                Reason.ERROR, "the service was being ended when the optimizer stopped"
            )
        if not port:
            return "it does not listen on TRIMTAB_PORT"
        return None if await self._probe(pod, servers) else "its readiness probe fails"

    async def _port(self, servers: Sequence[Process]) -> int:
        """The port that the service was given or, failing that, the one its manifest declares."""
        roots = [server.shim_pid for server in servers if server.shim_pid]
        listening = await asyncio.to_thread(ports.listening_ports, roots)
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
                ports.HOST, int(self.variables["TRIMTAB_PORT"]), probe
            ):
                return False
            if probe.command:
                words = [expand(word, server.launch.environment) for word in probe.command]
                probing = replace(
                    server.launch, words=words, on_reading=lambda _: None, recovery=None
                )
                async with started(probing, lambda _: None) as check:
                    await check.ended.wait()
                if check.failure():
                    return False
        return True


def _folder_name(trial: str) -> str:
    """The end of a trial's name is what tells it from the others of its experiment."""
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in trial[-8:])
