"""The SDK's background thread. Nothing that goes wrong here reaches the program."""

import asyncio
import logging
import os
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from trimtab._probe.capture import Captured, Capturer
from trimtab._probe.control import Control
from trimtab._probe.cuda import CudaTimer, cuda_in_use
from trimtab._probe.heartbeat import Vitals
from trimtab._probe.recorder import Recorder
from trimtab._shared import proc
from trimtab._shared.messages import NativeMessage
from trimtab._shared.meter import UsageMeter
from trimtab._shared.reporter import Reporter
from trimtab._shared.tree import ProcessTree
from trimtab._uplink.backlog import Backlog
from trimtab._uplink.follower import Follower
from trimtab._uplink.markers import MarkerFiles
from trimtab._uplink.upload import upload
from trimtab.errors import TrimtabError
from trimtab_protos.trimtab.collector.v1 import JoinRequest

log = logging.getLogger("trimtab")
_T = TypeVar("_T")

_FIRST_JOIN_SECONDS = 2.0
# Each waking of this thread slows the program's own, by more than the data that it handles.
_REPORT_SECONDS = 2.0
_GATHER_SECONDS = 4.0
# Time to notice the request to stop, and to write the last spans to disk.
_STOP_GRACE_SECONDS = 1.0


class Agent:
    def __init__(
        self, recorder: Recorder, request: JoinRequest, world_size: int, auto_trace: bool
    ) -> None:
        member = request.member
        assert member is not None
        assert member.rank is not None
        self._recorder = recorder
        self._backlog = Backlog()
        self._drained_at = 0.0
        self._markers = MarkerFiles.from_environment(member.rank)
        started_ns = time.perf_counter_ns()
        self._meter: UsageMeter | None = None
        if member.owner and (process := proc.read_process(os.getpid())):
            born_ns = started_ns - round(process.age_seconds * 1e9)
            self._meter = UsageMeter(ProcessTree(process.pid), born_ns)
        self.reporter = Reporter(request, self._fill, started_ns)
        self._captures: asyncio.Queue[Captured] = asyncio.Queue()
        self._capturer = Capturer(lambda done: self._soon(self._captures.put_nowait, done))
        self._hurry = asyncio.Event()
        self._vitals = Vitals(recorder, auto_trace, lambda: self._soon(self._hurry.set))
        self._control = Control(
            recorder,
            self._capturer,
            self._vitals,
            member.rank,
            lambda: self._soon(self._follower.news.set),
        )
        self._follower: Follower = Follower(self._control, self.reporter, member.rank, world_size)
        self._complaints: set[str] = set()
        self._has_tried_to_join = asyncio.Event()
        self._stop = asyncio.Event()
        self._exit_code, self._seconds_to_leave = 0, 0.0
        self._loop = _Loop(selectors.PollSelector())
        self._loop.set_exception_handler(lambda _, context: log.debug("%s", context))
        self._thread = threading.Thread(target=self._run, name="trimtab", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._recorder.dropped + self._backlog.dropped + self.reporter.refused_rows

    def stop(self, exit_code: int, seconds: float) -> None:
        self._capturer.close()
        if self._recorder.cuda is not None:
            self._recorder.cuda.close()
        self._exit_code, self._seconds_to_leave = exit_code, seconds
        self._soon(self._stop.set)
        self._thread.join(seconds + _STOP_GRACE_SECONDS)

    def _soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _run(self) -> None:
        # A signal that landed here would not wake a main thread that is asleep in a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._loop.run_until_complete(self._work())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        except Exception:
            log.exception("Trimtab has stopped reporting")
        finally:
            self._control.turn_all_off()
            self._loop.close()

    async def _work(self) -> None:
        follower = self._follower
        jobs = (self._report, self._watch, follower.acknowledge, follower.poll_file, self._gather)
        tasks = [asyncio.create_task(self._keep_going(job)) for job in jobs]
        uploads = asyncio.create_task(self._keep_going(self._upload))
        await self._stop.wait()
        await _cancel(tasks)
        if self._meter is not None:
            self._meter.finish()
        self._drain()
        seconds = self._seconds_to_leave
        # Only after a failure: a short job on a busy machine may end before its first answer.
        if self._has_tried_to_join.is_set() and not self.reporter.joined:
            seconds = min(seconds, _FIRST_JOIN_SECONDS)
        try:
            await asyncio.wait_for(self._leave(seconds), seconds)
        except (TrimtabError, asyncio.TimeoutError) as error:
            if self.reporter.joined or not self._complaints:
                self._complain(f"the last steps were not recorded: {str(error) or 'no answer'}")
        await _cancel([uploads])
        self.reporter.link.close()
        follower.link.close()
        await asyncio.sleep(0)  # Lets the transports close their sockets.

    async def _leave(self, seconds: float) -> None:
        await self.reporter.leave(self._exit_code, seconds=seconds)
        await self._captures.join()

    async def _keep_going(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except Exception as error:
                self._complain(f"{error!r}; carrying on")
            await asyncio.sleep(_REPORT_SECONDS)

    async def _watch(self) -> None:
        # The service knows a run only once it has been joined.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_tried_to_join.wait(), _FIRST_JOIN_SECONDS)
        await self._follower.watch()

    async def _report(self) -> None:
        while not self.reporter.dismissed:
            try:
                await self.reporter.join()
                self._has_tried_to_join.set()
                await self.reporter.flush()
            except TrimtabError as error:
                self._has_tried_to_join.set()
                self._complain(f"{error}. Training goes on, and reports wait in a buffer.")
            timer = self._loop.call_later(_REPORT_SECONDS, self._hurry.set)
            await self._hurry.wait()
            self._hurry.clear()
            timer.cancel()

    async def _gather(self) -> None:
        """Apart from `_report`, which a slow collector may hold up."""
        while True:
            if self._meter is not None:
                self._meter.read()
            if time.monotonic() - self._drained_at > 1.5 * _REPORT_SECONDS:
                self._drain()
            await asyncio.sleep(_GATHER_SECONDS)

    async def _upload(self) -> None:
        while True:
            captured = await self._captures.get()
            try:
                await upload(self.reporter, captured)
            finally:
                self._captures.task_done()

    def _drain(self) -> None:
        self._drained_at = time.monotonic()
        if self._recorder.cuda is None and (cuda := cuda_in_use()):
            self._recorder.cuda = CudaTimer(self._recorder, cuda)
        steps, spans = _take_all(self._recorder.steps), _take_all(self._recorder.spans)
        self._vitals.note_steps(steps)
        if not self.reporter.dismissed:
            self._backlog.add(steps, spans)
        if spans and self._markers is not None:
            try:
                self._markers.write(self.reporter.run_id, spans, self.reporter.clock_offset_ns)
            except OSError as error:
                self._complain(f"cannot write spans to disk ({error}); set TRIMTAB_TRACE_DIR")

    def _fill(self, report: NativeMessage) -> bool:
        # Asked before the drain, so that every step that it names has its spans there.
        traced = self._vitals.traced_steps()
        self._drain()
        more = self._backlog.fill(report, self._recorder.dropped + self.reporter.refused_rows)
        self._vitals.fill(report, None if more else traced)
        more_samples = self._meter is not None and self._meter.fill(report)
        return more or more_samples

    def _complain(self, message: str) -> None:
        """A few times at most: a training log is not ours to fill."""
        if message not in self._complaints and len(self._complaints) < 5:
            self._complaints.add(message)
            log.warning("trimtab: %s", message)


class _Loop(asyncio.SelectorEventLoop):
    """Made with `poll`, since a forked child would share an `epoll` with us."""

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        # Not in the usual thread pool, which holds up the exit and then refuses work.
        found: Future[Any] = Future()

        def look_up() -> None:
            with suppress(InvalidStateError):  # Nobody waits any more.
                try:
                    found.set_result(socket.getaddrinfo(host, port, **options))
                except (OSError, UnicodeError) as error:
                    found.set_exception(error)

        try:
            threading.Thread(target=look_up, name="trimtab-dns", daemon=True).start()
        except RuntimeError:  # From Python 3.12, no thread can start at exit.
            look_up()
        return await asyncio.wrap_future(found)


def _take_all(records: deque[_T]) -> list[_T]:
    return [records.popleft() for _ in range(len(records))]


async def _cancel(tasks: list["asyncio.Task[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=_STOP_GRACE_SECONDS)
