"""The servers of `tune --serve`. One outlives its run, in case the next asks for the same server.

No server or client outlives this service. Their shims kill them when it goes, and the next service
waits until the server has gone before it runs the trial again.
"""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Container, Workload, on_port
from trimtab_optimizer.engine.runner import ContainerUse, Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.local import readiness
from trimtab_optimizer.runners.local.process import Launch, Process, Recovery, started
from trimtab_optimizer.runners.machine.allocation import Machine, Placement
from trimtab_optimizer.runners.machine.launches import Launcher
from trimtab_optimizer.runners.machine.ports import HOST
from trimtab_optimizer.runners.machine.sequence import until_ready, while_alive
from trimtab_parsers.text import without_colours

# The kernel gives none of these to a connection, which could otherwise take a server's port while
# it loads. They also leave room for a server that derives further ports from its own.
SERVER_PORTS = range(20_000, 30_000)

_LABEL = "the server"
# A server with workers needs time to free their shared memory.
_GRACE_SECONDS = 10.0
# A server's front end may outlive its engine by this long, while its client has already failed.
_NOTICE_SECONDS = 2.0
# How long a server that has served a run may take to be ready for the next.
_RECOVERY_SECONDS = 10.0
# An unused server ends after this long, since its experiment may have gone to another replica.
_UNUSED_SECONDS = 120.0
# How PyTorch, llama.cpp, vLLM, SGLang, C++ and Python say that memory ran out.
_OUT_OF_MEMORY = re.compile(
    rb"MemoryError\b|(?:CUDA|HIP)(?: error:)? out of memory|cudaMalloc failed|std::bad_alloc"
    rb"|failed to allocate (?!.{0,40}pinned)|No available memory for the cache|Not enough memory"
    rb"|larger than the available KV cache memory|is less than desired GPU memory"
)


@dataclass(frozen=True)
class Room:
    """A server's part of the machine."""

    machine: Machine
    placement: Placement
    port: int
    # Where a later service finds its shim.
    socket_path: Path


class _Server:
    room: Room
    process: Process

    def __init__(self, workload: Workload) -> None:
        # The run that it was started for.
        self.workload = workload
        # Who hears of its output and its usage. None while no run is using it.
        self.observer: Observer | None = None
        self.cleanup = AsyncExitStack()
        self.ending: asyncio.Task[None] | None = None
        self.expiry: asyncio.TimerHandle | None = None
        # The first line of this run that says that memory ran out.
        self.lack_of_memory = ""

    def suits(self, workload: Workload) -> bool:
        ours = self.workload
        return (ours.server, ours.parallel, ours.caller) == (
            workload.server,
            workload.parallel,
            workload.caller,
        )

    def on_output(self, lines: bytes) -> None:
        if self.observer is None:
            return
        self.observer.output("server", lines, from_main=False)
        if not self.lack_of_memory and _OUT_OF_MEMORY.search(lines):
            line = next(filter(_OUT_OF_MEMORY.search, lines.splitlines()), b"")
            self.lack_of_memory = without_colours(line).strip()[:300]

    def on_reading(self, use: ContainerUse) -> None:
        if self.observer and self.workload.server:
            requested = self.workload.server.container.resources
            self.observer.using(replace(use, name="service/server", requested=requested))

    async def become_ready(self, seconds: float) -> None:
        assert self.workload.server is not None
        probe = partial(readiness.why_not_ready, self.workload.server, self.room.port)
        await while_alive([self.process], until_ready(probe, _LABEL, seconds), 0)


class Servers:
    """`room_for` waits until the machine has room for a workload's server."""

    def __init__(
        self, room_for: Callable[[Workload], AbstractAsyncContextManager[Room]], launcher: Launcher
    ) -> None:
        self._room_for = room_for
        self._launcher = launcher
        # A server stays here until the last of its processes has gone.
        self._servers: list[_Server] = []

    async def load(
        self, workload: Workload, observer: Observer, variables: Mapping[str, str]
    ) -> Usage:
        """Run the workload's client against its server. The usage is the server's."""
        assert workload.server is not None
        reused = await self._reuse(workload, observer)
        server, is_kept = reused or _Server(workload), False
        try:
            if not reused:
                await self.end_unused(workload.experiment_uid)
                await self._start(server, observer, variables)
            usage = await self._run_client(server, workload, observer, variables)
            is_kept = workload.server.is_reusable and not server.room.machine.is_waited_for
            return replace(usage, server_reused=server is reused)
        except TrialFailedError as error:
            if server.lack_of_memory and error.reason != Reason.OOM_KILLED:
                message = f"{_LABEL} ran out of memory: {server.lack_of_memory}"
                raise TrialFailedError(Reason.OOM_KILLED, message) from error
            raise
        finally:
            server.observer = None
            if is_kept:
                loop = asyncio.get_running_loop()
                server.expiry = loop.call_later(_UNUSED_SECONDS, self._end, server)
            else:
                # After a run that failed or was cut short, it may still be busy or broken.
                self._end(server)

    async def until_ended(self, experiment_uid: str) -> None:
        """A run does not wait for its server's end, which would count against its time limit."""
        endings = [each.ending for each in self._of(experiment_uid) if each.ending]
        await asyncio.shield(asyncio.gather(*endings))

    async def end_unused(self, experiment_uid: str) -> None:
        """Returns when the only servers that the experiment has left are those under load."""
        for server in self._of(experiment_uid):
            if server.observer is None:
                self._end(server)
        await self.until_ended(experiment_uid)

    def was_started_by(self, trial: str) -> bool:
        return any(server.workload.trial == trial for server in self._servers)

    def _of(self, experiment_uid: str) -> list[_Server]:
        return [each for each in self._servers if each.workload.experiment_uid == experiment_uid]

    def _end(self, server: _Server) -> None:
        async def end() -> None:
            try:
                await server.cleanup.aclose()
            finally:
                self._servers = [each for each in self._servers if each is not server]

        if server.expiry:
            server.expiry.cancel()
        server.ending = server.ending or asyncio.create_task(end())

    async def _reuse(self, workload: Workload, observer: Observer) -> _Server | None:
        """An unused server that suits the run, if it is still well."""
        unused = (s for s in self._of(workload.experiment_uid) if not (s.observer or s.ending))
        if (server := next((each for each in unused if each.suits(workload)), None)) is None:
            return None
        if server.expiry:
            server.expiry.cancel()
        server.observer, is_well = observer, False
        try:
            if workload.parallel == 1:
                await self.end_unused(workload.experiment_uid)
            with suppress(TrialFailedError):
                await server.become_ready(_RECOVERY_SECONDS)
                is_well = True
        finally:
            if not is_well:
                self._end(server)
        if not is_well:
            return None
        observer.placed()
        line = f"(still running since trial {server.workload.trial})\n"
        observer.output("server", line.encode(), from_main=False)
        return server

    async def _start(
        self, server: _Server, observer: Observer, variables: Mapping[str, str]
    ) -> None:
        workload, server.observer = server.workload, observer
        assert workload.server is not None
        self._servers.append(server)
        room = server.room = await server.cleanup.enter_async_context(self._room_for(workload))
        observer.placed()
        container, given = workload.server.container, dict(variables)
        if container.resources.gpus is not None:
            given["CUDA_VISIBLE_DEVICES"] = ",".join(room.placement.gpus[0])
        launch = replace(
            self._launch(_LABEL, workload, container, room, given),
            memory_limit_bytes=container.resources.memory_limit_bytes,
            on_reading=server.on_reading,
            recovery=Recovery(room.socket_path, 0, is_leaving=lambda: False, on_gap=lambda: None),
            grace_seconds=_GRACE_SECONDS,
        )
        server.process = await server.cleanup.enter_async_context(started(launch, server.on_output))
        await server.become_ready(workload.ready_seconds)

    async def _run_client(
        self, server: _Server, workload: Workload, observer: Observer, variables: Mapping[str, str]
    ) -> Usage:
        room, process = server.room, server.process
        given = {**variables, "ServiceName": f"{HOST}:{room.port}"}
        launch = self._launch("the client", workload, workload.main.containers[0], room, given)
        if workload.parallel == 1 and (spare := room.machine.spare_cores()):
            launch = replace(launch, cores=spare)

        async def run() -> float:
            on_lines = partial(observer.output, "client", from_main=True)
            async with started(launch, on_lines) as client:
                await client.ended.wait()
            if failure := client.failure():
                raise failure
            # A client may well report on a run that ended with the server's death.
            if not await readiness.listening_host(room.port):
                raise TrialFailedError(Reason.SERVICE_CRASHED, f"{_LABEL} stopped listening")
            return client.usage.seconds

        # It has got over any lack of memory so far.
        server.lack_of_memory = ""
        await observer.running()
        before = await process.usage_so_far()
        try:
            seconds = await while_alive([process], run(), _NOTICE_SECONDS)
        finally:
            for note in room.placement.notes:
                observer.note(note)
        after = await process.usage_so_far()
        return Usage(
            seconds,
            max(0, after.cpu_seconds - before.cpu_seconds),
            after.memory_peak_bytes,
            cores=sorted(room.placement.cores[0]),
            gpus=room.placement.gpus[0],
            port=room.port,
        )

    def _launch(
        self,
        label: str,
        workload: Workload,
        container: Container,
        room: Room,
        variables: Mapping[str, str],
    ) -> Launch:
        given = {**variables, "TRIMTAB_PORT": str(room.port)}
        return Launch(
            label,
            on_port(container, room.port).command,
            self._launcher.environment(workload, container, given),
            os.fsdecode(workload.caller.directory) or given["TRIMTAB_TRIAL_DIR"],
            room.placement.cores[0],
        )
