"""One command under its shim: its output, its memory limit and its end."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab_core import proc
from trimtab_core.units import format_bytes
from trimtab_core.usage.snapshot import Activity
from trimtab_core.usage.tree import ProcessTree
from trimtab_experiments.states import Reason
from trimtab_optimizer.engine.runner import ContainerUse, LeaseLostError, TrialFailedError, Usage
from trimtab_optimizer.runners.local import shim_client
from trimtab_optimizer.runners.local.shim import protocol
from trimtab_optimizer.runners.machine.lines import Streams

_READ_SECONDS = 0.25
_READ_SECONDS_UNDER_LIMIT = 0.05
# Reading the tree may take this share of one core; a large tree is read less often.
_READING_BUDGET = 0.02


@dataclass(frozen=True)
class Recovery:
    """What lets a later service take a command up. Without it, the command ends with this one."""

    socket_path: Path
    # How long the command goes on while no service is attached.
    orphan_seconds: float
    # Whether this service is leaving the command to a later one, or has lost it to one.
    is_leaving: Callable[[], bool]
    # Called if the shim could not keep some of the earlier output.
    on_gap: Callable[[], None]
    # A server runs until it is asked to end, so its exit is not a result.
    is_server: bool = False
    # The command may fail because the service is down, so a later service runs it again.
    needs_service: bool = False


@dataclass(frozen=True)
class Launch:
    # What a message calls it, such as "the service".
    label: str
    words: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    directory: str
    cores: Sequence[int]
    memory_limit_bytes: int = 0
    # Called with each reading of the command's processes.
    on_reading: Callable[[ContainerUse], None] = lambda _: None
    recovery: Recovery | None = None
    # The time between SIGTERM and SIGKILL.
    grace_seconds: float = protocol.GRACE_SECONDS


class Process:
    """A command that has been started. `started` makes one."""

    def __init__(
        self, launch: Launch, shim: shim_client.Connection, on_lines: Callable[[bytes], None]
    ) -> None:
        self.launch = launch
        self.label = launch.label
        # 0 if the command had ended before this service came.
        self.shim_pid = shim.pid
        self.ended = asyncio.Event()
        self.usage = Usage()
        self._shim = shim
        self._streams = streams = Streams(on_lines)
        self._stream_for = {protocol.OUTPUT: streams.output, protocol.ERRORS: streams.errors}
        self._tree = ProcessTree(shim.pid, include_root=False)
        # A reading goes on in its thread after the task that asked for it is cancelled.
        self._reading = threading.Lock()
        # What the shim reports at the end: the peak of the largest process, and the totals.
        self._ending = (0, Activity())
        self._peak = self._certain_peak = 0
        self._use = ContainerUse(launch.label, socket.gethostname())
        self._pid = 0
        self._status: int | None = None
        self._start_problem = ""
        self._asked_to_end = asyncio.Event()
        # Whether an earlier service asked it to end, for a reason that we do not know.
        self.was_asked_before = False
        # Whether a later service has taken it over.
        self._is_lost = False

    def failure(self) -> TrialFailedError | None:
        """Why the command failed, once it has ended."""
        if self._is_lost or (self.launch.recovery and self.launch.recovery.is_leaving()):
            raise LeaseLostError
        label, limit = self.launch.label, self.launch.memory_limit_bytes
        if self._start_problem:
            return TrialFailedError(
                Reason.START_ERROR, f"cannot run {self.launch.words[0]}: {self._start_problem}"
            )
        if limit and self._certain_peak > limit:
            return TrialFailedError(
                Reason.OOM_KILLED,
                f"{label} used {format_bytes(self._certain_peak)}, "
                f"over its memory limit of {format_bytes(limit)}",
            )
        if self._asked_to_end.is_set():
            return None
        if self.was_asked_before and self.ended.is_set():
            return TrialFailedError(
                Reason.ERROR, f"{label} was being ended when the optimizer stopped"
            )
        if not self._status:
            return None
        if self._tree.ran_out_of_memory(self._status if self._status > 0 else 128 - self._status):
            return TrialFailedError(
                Reason.OOM_KILLED, f"the kernel killed {label} for lack of memory"
            )
        how = f"exited with status {self._status}"
        if self._status < 0:
            how = f"was ended by signal {-self._status} ({signal.strsignal(-self._status)})"
        return TrialFailedError(Reason.ERROR, f"{label} {how}{self._streams.last_words}")

    async def usage_so_far(self) -> Usage:
        """The CPU time and the memory peak of a command that is still running."""
        await asyncio.to_thread(self._read_tree)
        return Usage(0, self._use.cpu_seconds or 0, self._peak)

    async def end(self) -> None:
        """Send SIGTERM, and a little later SIGKILL."""
        if self.ended.is_set():
            return
        self._asked_to_end.set()
        self._shim.send(protocol.TERMINATE)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.launch.grace_seconds):
                await self.ended.wait()
        self._shim.send(protocol.KILL)
        await self.ended.wait()

    async def follow(self) -> None:
        """Returns when the command has ended."""
        recovery = self.launch.recovery
        watching = asyncio.create_task(self._watch_memory())
        try:
            while self._status is None and (frame := await self._shim.next_frame()):
                self._take(*frame)
                await asyncio.sleep(0)  # Megabytes may be waiting.
        finally:
            watching.cancel()
        if self._status is None and recovery and not recovery.socket_path.parent.exists():
            self._is_lost = True
        elif self._status is None:
            # The shim itself was killed.
            self._status = -signal.SIGKILL
            if self._pid and self.shim_pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._pid, signal.SIGKILL)
        await asyncio.to_thread(self._finish_tree)
        for stream in self._stream_for.values():
            stream.end()
        self.launch.on_reading(replace(self._use, memory_bytes=0, pids=()))
        if self.was_asked_before and recovery and recovery.is_server:
            # The server did not crash, so it counts as running until this service ends it too.
            await self._asked_to_end.wait()

    def _take(self, kind: bytes, data: bytes) -> None:
        if kind in self._stream_for:
            self._stream_for[kind].add(data)
        elif kind == protocol.STARTED:
            pid, was_asked, self._start_problem = data.decode().split(" ", 2)
            self._pid, self.was_asked_before = int(pid), was_asked == "1"
            if self.was_asked_before:
                self._shim.send(protocol.KILL)
        elif kind == protocol.GAP and self.launch.recovery:
            self.launch.recovery.on_gap()
            for stream in self._stream_for.values():
                stream.skip()
        elif kind == protocol.ENDED:
            # A shim that an earlier release started may give no totals.
            status, seconds, cpu_seconds, kibibytes, faults, blocks, *_ = *data.split(), 0, 0
            self._status, self.usage = int(status), Usage(float(seconds), float(cpu_seconds))
            totals = Activity(int(faults) * proc.PAGE_BYTES, dirtied=int(blocks) * proc.BLOCK_BYTES)
            self._ending = int(kibibytes) * 1024, totals

    async def _watch_memory(self) -> None:
        if not self.shim_pid:
            return
        limit = self.launch.memory_limit_bytes
        shortest = pause = _READ_SECONDS_UNDER_LIMIT if limit else _READ_SECONDS
        while not limit or self._certain_peak <= limit:
            await asyncio.sleep(pause)
            cost = await asyncio.to_thread(self._read_tree)
            self.launch.on_reading(self._use)
            pause = max(shortest, min(cost / _READING_BUDGET, 1.0))
        self._shim.send(protocol.KILL)

    def _read_tree(self) -> float:
        started = time.thread_time()
        with self._reading:
            reading = self._tree.read()
        self._use = replace(
            self._use,
            cpu_seconds=reading.cpu_seconds,
            memory_bytes=reading.certain_memory_bytes,
            pids=self._tree.pids,
        )
        self._peak = max(self._peak, reading.memory_bytes)
        self._certain_peak = max(self._certain_peak, reading.certain_memory_bytes)
        return time.thread_time() - started

    def _finish_tree(self) -> None:
        with self._reading:
            reading = self._tree.finish(*self._ending)
        self.usage = replace(self.usage, memory_peak_bytes=max(self._peak, reading.memory_bytes))
        # Of a command that was never read, too little is known to fail it.
        if self.shim_pid:
            self._certain_peak = max(self._certain_peak, reading.certain_memory_bytes)


@asynccontextmanager
async def started(launch: Launch, on_lines: Callable[[bytes], None]) -> AsyncIterator[Process]:
    """Run a command, or take up the one that an earlier service started in its place.

    When the block is left none of its processes remains, unless they are left to a later service.
    """
    recovery = launch.recovery
    shim = (recovery and await shim_client.find(recovery.socket_path)) or await _start(launch)
    process = Process(launch, shim, on_lines)
    following = asyncio.create_task(process.follow())
    following.add_done_callback(lambda _: process.ended.set())
    try:
        yield process
    finally:
        try:
            if not (recovery and recovery.is_leaving()):
                await process.end()
                following.result()
        finally:
            following.cancel()
            shim.close()


async def _start(launch: Launch) -> shim_client.Connection:
    recovery = launch.recovery
    request: dict[str, object] = {
        "command": ([*launch.words], {**launch.environment}, launch.directory, [*launch.cores]),
        "socket_path": str(recovery.socket_path.absolute()) if recovery else "",
        "orphan_seconds": recovery.orphan_seconds if recovery else 0,
        "needs_service": bool(recovery and recovery.needs_service),
    }
    try:
        return await shim_client.start(request)
    except OSError as error:
        raise TrialFailedError(Reason.START_ERROR, f"cannot start a process: {error}") from error
