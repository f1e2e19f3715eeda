"""One command under its keeper: its output, its memory limit and its end."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab._shared.oom import OomWatch
from trimtab._shared.tree import ProcessTree
from trimtab._shared.units import format_bytes
from trimtab_optimizer.engine.runner import ContainerUse, TrialFailedError, Usage
from trimtab_optimizer.local.lines import Lines, last_words

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))
_GRACE_SECONDS = 2.0
_READ_SECONDS = 0.25
_READ_SECONDS_UNDER_LIMIT = 0.05
# Reading the tree may take this share of one core; a large tree is read less often.
_READING_BUDGET = 0.02
_CHUNK_BYTES = 2**16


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


class Process:
    """Made by `started`."""

    def __init__(self, launch: Launch, keeper_pid: int, control: asyncio.StreamWriter) -> None:
        self.launch = launch
        self.label = launch.label
        self.keeper_pid = keeper_pid
        self.ended = asyncio.Event()
        self.usage = Usage()
        self.last_words = ""
        self._control = control
        self._tree = ProcessTree(keeper_pid, include_root=False)
        self._oom_watch = OomWatch()
        self._peak = self._certain_peak = 0
        self._use = ContainerUse(launch.label, socket.gethostname())
        self._status = 0
        self._start_problem = ""
        self._asked_to_end = False

    def failure(self) -> TrialFailedError | None:
        """Why the command failed, once it has ended."""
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
        if not self._status or self._asked_to_end:
            return None
        if self._oom_watch.explains(self._status if self._status > 0 else 128 - self._status):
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
        self._asked_to_end = True
        with suppress(TimeoutError, ConnectionError, RuntimeError):
            self._control.write(b"t")
            await asyncio.wait_for(self.ended.wait(), _GRACE_SECONDS)
        self._kill()
        await self.ended.wait()

    async def follow(self, replies: asyncio.StreamReader, drain: Callable[[], None]) -> None:
        watching = asyncio.create_task(self._watch_memory())
        pid, report = "", []
        try:
            with suppress(ConnectionError):
                pid, _, self._start_problem = (
                    (await replies.readline()).decode().strip().partition(" ")
                )
                report = (await replies.read()).split()
        finally:
            watching.cancel()
        if report:
            self._status, single_peak = int(report[0]), int(report[3])
            self._certain_peak = max(self._certain_peak, single_peak)
            self.usage = Usage(float(report[1]), float(report[2]), max(self._peak, single_peak))
        else:
            # The keeper itself was killed.
            self._status = -signal.SIGKILL
            with suppress(ProcessLookupError, PermissionError, ValueError):
                os.killpg(int(pid), signal.SIGKILL)
        drain()
        self.launch.on_reading(replace(self._use, memory_bytes=0, pids=()))
        self.ended.set()

    def _kill(self) -> None:
        with suppress(OSError, RuntimeError):
            self._control.write_eof()

    async def _watch_memory(self) -> None:
        limit = self.launch.memory_limit_bytes
        shortest = pause = _READ_SECONDS_UNDER_LIMIT if limit else _READ_SECONDS
        while not limit or self._certain_peak <= limit:
            await asyncio.sleep(pause)
            cost = await asyncio.to_thread(self._read_tree)
            self.launch.on_reading(self._use)
            pause = max(shortest, min(cost / _READING_BUDGET, 1.0))
        self._kill()

    def _read_tree(self) -> float:
        started = time.thread_time()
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


class _Pipe:
    """Hands on what a command writes, in whole lines."""

    def __init__(self, on_lines: Callable[[bytes], None]) -> None:
        self._reading, self.writing = os.pipe()
        self._lines = Lines(on_lines)
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reading, False)
        self._loop.add_reader(self._reading, self._read)

    def drain(self) -> None:
        while self._read():
            pass
        self._lines.end()

    def close(self) -> None:
        self._loop.remove_reader(self._reading)
        os.close(self._reading)

    def _read(self) -> bool:
        try:
            data = os.read(self._reading, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._reading)
            return False
        self._lines.add(data)
        return True


@asynccontextmanager
async def started(launch: Launch, on_lines: Callable[[bytes], None]) -> AsyncIterator[Process]:
    """Run a command. When the block is left, none of its processes remains."""

    def on_errors(lines: bytes) -> None:
        process.last_words = last_words(lines) or process.last_words
        on_lines(lines)

    def drain() -> None:
        output.drain()
        errors.drain()

    async with AsyncExitStack() as cleanup:
        ours, theirs = socket.socketpair()
        cleanup.enter_context(theirs)
        replies, control = await asyncio.open_unix_connection(sock=ours)
        cleanup.callback(control.close)
        output, errors = _Pipe(on_lines), _Pipe(on_errors)
        cleanup.callback(output.close)
        cleanup.callback(errors.close)
        try:
            keeper = _start_keeper(theirs, output.writing, errors.writing)
        except OSError as error:
            raise TrialFailedError("StartError", f"cannot start a process: {error}") from error
        command = (list(launch.words), dict(launch.environment), launch.directory, [*launch.cores])
        order = marshal.dumps((command, sys.path))
        control.write(len(order).to_bytes(4, "big") + order)
        process = Process(launch, keeper.pid, control)
        following = asyncio.create_task(process.follow(replies, drain))
        cleanup.callback(following.cancel)
        try:
            yield process
        finally:
            await process.end()
            await asyncio.to_thread(keeper.wait)


def _start_keeper(control: socket.socket, output: int, errors: int) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            _KEEPER,
            stdin=control.fileno(),
            stdout=output,
            stderr=errors,
            env={"LC_CTYPE": "C.UTF-8"},
            start_new_session=True,
        )
    finally:
        control.close()
        os.close(output)
        os.close(errors)
