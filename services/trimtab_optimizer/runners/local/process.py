"""One command under its keeper: its output, its memory limit and its end."""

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
from trimtab_optimizer.engine.runner import ContainerUse, LeaseLostError, TrialFailedError, Usage
from trimtab_optimizer.runners.local import shim, shim_client
from trimtab_optimizer.runners.machine.lines import Lines, last_words

_READ_SECONDS = 0.25
_READ_SECONDS_UNDER_LIMIT = 0.05
# Reading the tree may take this share of one core; a large tree is read less often.
_READING_BUDGET = 0.02


@dataclass(frozen=True)
class Keeping:
    """What lets a later service take a command up. Without it, the command ends with this one."""

    place: Path
    # How long the command goes on while no service is attached.
    orphan_seconds: float
    # Whether this service is leaving the command to a later one, or has lost it to one.
    is_leaving: Callable[[], bool]
    # Hears that some of the output from before was not kept.
    on_gap: Callable[[], None]
    # It runs until it is asked to end, and its end is no result.
    is_server: bool = False
    # It may fail for want of the service, so its failure is not kept for a later one.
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
    # Hears of each reading of the command's processes.
    on_reading: Callable[[ContainerUse], None] = lambda _: None
    keeping: Keeping | None = None


class Process:
    """Made by `started`."""

    def __init__(
        self, launch: Launch, line: shim_client.Line, on_lines: Callable[[bytes], None]
    ) -> None:
        self.launch = launch
        self.label = launch.label
        # 0 if the command had ended before this service came.
        self.keeper_pid = line.pid
        self.ended = asyncio.Event()
        self.usage = Usage()
        self.last_words = ""
        self._line = line
        self._on_lines = on_lines
        output, errors = Lines.pair(on_lines, self._on_errors)
        self._streams = {shim.OUTPUT: output, shim.ERRORS: errors}
        self._tree = ProcessTree(line.pid, include_root=False)
        # A reading goes on in its thread after the task that asked for it is cancelled.
        self._reading = threading.Lock()
        # What the keeper says at the end: the peak of the largest process, and the totals.
        self._ending = (0, Activity())
        self._peak = self._certain_peak = 0
        self._use = ContainerUse(launch.label, socket.gethostname())
        self._pid = 0
        self._status: int | None = None
        self._start_problem = ""
        self._asked_to_end = asyncio.Event()
        # By an earlier service, whose reason we do not know.
        self.was_asked_before = False
        # To a later service.
        self._is_lost = False

    def failure(self) -> TrialFailedError | None:
        """Why the command failed, once it has ended."""
        if self._is_lost or (self.launch.keeping and self.launch.keeping.is_leaving()):
            raise LeaseLostError
        label, limit = self.launch.label, self.launch.memory_limit_bytes
        if self._start_problem:
            return TrialFailedError(
                "StartError", f"cannot run {self.launch.words[0]}: {self._start_problem}"
            )
        if limit and self._certain_peak > limit:
            return TrialFailedError(
                "OOMKilled",
                f"{label} used {format_bytes(self._certain_peak)}, "
                f"over its memory limit of {format_bytes(limit)}",
            )
        if self._asked_to_end.is_set():
            return None
        if self.was_asked_before and self.ended.is_set():
            return TrialFailedError("Error", f"{label} was being ended when the optimizer stopped")
        if not self._status:
            return None
        if self._tree.ran_out_of_memory(self._status if self._status > 0 else 128 - self._status):
            return TrialFailedError("OOMKilled", f"the kernel killed {label} for lack of memory")
        how = f"exited with status {self._status}"
        if self._status < 0:
            how = f"was ended by signal {-self._status} ({signal.strsignal(-self._status)})"
        said = f": {self.last_words}" if self.last_words else ""
        return TrialFailedError("Error", f"{label} {how}{said}")

    async def end(self) -> None:
        """SIGTERM, and a little later SIGKILL."""
        if self.ended.is_set():
            return
        self._asked_to_end.set()
        self._line.say(shim.TERMINATE)
        with suppress(TimeoutError):
            async with asyncio.timeout(shim.GRACE_SECONDS):
                await self.ended.wait()
        self._line.say(shim.KILL)
        await self.ended.wait()

    async def follow(self) -> None:
        """Returns when the command has ended."""
        keeping = self.launch.keeping
        watching = asyncio.create_task(self._watch_memory())
        try:
            while self._status is None and (frame := await self._line.next_frame()):
                self._take(*frame)
                await asyncio.sleep(0)  # Megabytes may be waiting.
        finally:
            watching.cancel()
        if self._status is None and keeping and not keeping.place.parent.exists():
            self._is_lost = True
        elif self._status is None:
            # The keeper itself was killed.
            self._status = -signal.SIGKILL
            if self._pid and self.keeper_pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._pid, signal.SIGKILL)
        await asyncio.to_thread(self._finish_tree)
        for stream in self._streams.values():
            stream.end()
        self.launch.on_reading(replace(self._use, memory_bytes=0, pids=()))
        if self.was_asked_before and keeping and keeping.is_server:
            # It did not crash. The run comes again to the point at which it was ended.
            await self._asked_to_end.wait()

    def _on_errors(self, lines: bytes) -> None:
        self.last_words = last_words(lines) or self.last_words
        self._on_lines(lines)

    def _take(self, kind: bytes, data: bytes) -> None:
        if kind in self._streams:
            self._streams[kind].add(data)
        elif kind == shim.STARTED:
            pid, was_asked, self._start_problem = data.decode().split(" ", 2)
            self._pid, self.was_asked_before = int(pid), was_asked == "1"
            if self.was_asked_before:
                self._line.say(shim.KILL)
        elif kind == shim.GAP and self.launch.keeping:
            self.launch.keeping.on_gap()
            for stream in self._streams.values():
                stream.skip()
        elif kind == shim.ENDED:
            # A keeper that an earlier release started gives no totals.
            status, seconds, cpu_seconds, kibibytes, faults, blocks, *_ = *data.split(), 0, 0
            self._status, self.usage = int(status), Usage(float(seconds), float(cpu_seconds))
            totals = Activity(int(faults) * proc.PAGE_BYTES, dirtied=int(blocks) * proc.BLOCK_BYTES)
            self._ending = int(kibibytes) * 1024, totals

    async def _watch_memory(self) -> None:
        if not self.keeper_pid:
            return
        limit = self.launch.memory_limit_bytes
        shortest = pause = _READ_SECONDS_UNDER_LIMIT if limit else _READ_SECONDS
        while not limit or self._certain_peak <= limit:
            await asyncio.sleep(pause)
            cost = await asyncio.to_thread(self._read_tree)
            self.launch.on_reading(self._use)
            pause = max(shortest, min(cost / _READING_BUDGET, 1.0))
        self._line.say(shim.KILL)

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
        if self.keeper_pid:
            self._certain_peak = max(self._certain_peak, reading.certain_memory_bytes)


@asynccontextmanager
async def started(launch: Launch, on_lines: Callable[[bytes], None]) -> AsyncIterator[Process]:
    """Run a command, or take up the one that an earlier service started in its place.

    When the block is left none of its processes remains, unless they are left to a later service.
    """
    keeping = launch.keeping
    line = (keeping and await shim_client.find(keeping.place)) or await _start(launch)
    process = Process(launch, line, on_lines)
    following = asyncio.create_task(process.follow())
    following.add_done_callback(lambda _: process.ended.set())
    try:
        yield process
    finally:
        try:
            if not (keeping and keeping.is_leaving()):
                await process.end()
                following.result()
        finally:
            following.cancel()
            line.close()


async def _start(launch: Launch) -> shim_client.Line:
    keeping = launch.keeping
    order = {
        "command": ([*launch.words], {**launch.environment}, launch.directory, [*launch.cores]),
        "place": str(keeping.place.absolute()) if keeping else "",
        "orphan_seconds": keeping.orphan_seconds if keeping else 0,
        "needs_service": bool(keeping and keeping.needs_service),
    }
    try:
        return await shim_client.start(order)
    except OSError as error:
        raise TrialFailedError("StartError", f"cannot start a process: {error}") from error
