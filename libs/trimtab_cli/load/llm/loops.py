"""Holds one level of load, as a closed or an open loop, and measures its steady state.

A stage begins with a ramp that is not timed. It keeps the load up until the last timed request has
ended, and then drops the rest. So neither an empty server at the start nor one that drains at the
end is in the figures, however long a reply is.
"""

import asyncio
import itertools
import math
import random
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from trimtab_cli.load.histogram import Histogram
from trimtab_cli.load.llm.client import Client
from trimtab_cli.load.llm.prompts import Prompts
from trimtab_cli.load.llm.reply import Reply
from trimtab_cli.load.llm.stage import Limits, Stage, Work
from trimtab_cli.load.sender import CANNOT_CONNECT, TIMEOUT

_TICK_SECONDS = 0.02
_TICKS_IN_A_CHECK = 5
_PAUSE_AFTER_ERROR_SECONDS = 0.1
_REFUSALS_OF_A_DEAD_SERVER = 10
# A server that answers this many times slower than at its best has a queue of its own.
_SWAMPED = 4


@dataclass(frozen=True)
class Setup:
    client: Client
    prompts: Prompts
    limits: Limits
    connections: int


class _Loop(ABC):
    def __init__(self, setup: Setup, stage: Stage, seconds: float, stop_early: bool) -> None:
        self._setup, self._stage, self._seconds = setup, stage, seconds
        self._stop_early = stop_early
        self._numbers = itertools.count()
        self._tasks = asyncio.TaskGroup()
        self._running: set[asyncio.Task[None]] = set()
        # The requests under way, and whether each is timed.
        self._open: dict[Reply, bool] = {}
        self._timed = 0
        self._slow: Counter[str] = Counter()
        self._refusals = 0
        self._start = perf_counter()

    @abstractmethod
    def _begin(self) -> None:
        """Start the tasks that send."""

    @abstractmethod
    def _is_over(self, now: float) -> bool:
        """Called at every tick."""

    @abstractmethod
    def _most_timed(self, now: float) -> float:
        """The most requests that the stage can have timed by its end."""

    async def run(self) -> Stage:
        stage, cpu_before = self._stage, time.process_time()
        async with self._tasks:
            self._begin()
            for tick in itertools.count(1):
                before = perf_counter()
                await asyncio.sleep(_TICK_SECONDS)
                now = perf_counter()
                if self._timed:
                    stage.lag.add(now - before - _TICK_SECONDS)
                if self._is_over(now):
                    break
                if not tick % _TICKS_IN_A_CHECK and self._is_hopeless(now):
                    self._cut_short(now)
                    break
            stage.cpu = (time.process_time() - cpu_before) / max(now - self._start, 0.5)
            for task in self._running:
                task.cancel()
        return stage

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._tasks.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    def _next_body(self) -> tuple[bytes, int]:
        prompt = self._setup.prompts.prompt(next(self._numbers))
        return self._setup.client.endpoint.body(prompt), prompt.output_tokens

    def _track(self, reply: Reply, is_timed: bool) -> None:
        self._open[reply] = is_timed
        self._timed += is_timed

    def _record(self, reply: Reply, asked_tokens: int, share: float) -> None:
        """Take in a request that has ended, `share` of which lay in the measured time."""
        stage, is_timed = self._stage, self._open.pop(reply)
        stage.count(reply, asked_tokens)
        self._refusals = self._refusals + 1 if reply.error.startswith(CANNOT_CONNECT) else 0
        latencies = reply.latencies(perf_counter())
        exceeded = self._setup.limits.exceeded(latencies)
        if not reply.error:
            stage.done.add(reply, share)
            stage.good.add(reply, 0 if exceeded else share)
        # A quick refusal would flatter the percentiles, and so would leaving out a timeout.
        if is_timed and reply.error in ("", TIMEOUT):
            self._slow.update(exceeded)
            stage.longest_pause = max(stage.longest_pause, reply.longest_pause)
            for name, seconds in latencies.items():
                stage.latencies[name].add(seconds)

    def _is_hopeless(self, now: float) -> bool:
        if self._refusals >= _REFUSALS_OF_A_DEAD_SERVER:
            return True
        if not self._stop_early or math.isinf(most := self._most_timed(now)):
            return False
        limits, stage, slow = self._setup.limits, self._stage, self._slow.copy()
        for reply, is_timed in self._open.items():
            if is_timed:
                slow.update(limits.exceeded(reply.latencies(now)))
        timed = math.ceil(most)
        return limits.is_out_of_reach(slow, timed, stage.errors.total(), timed + stage.requests)

    def _cut_short(self, now: float) -> None:
        """Make do with what is known. Rates are then those of the whole stage, with its ramp."""
        stage = self._stage
        good_share = stage.good.requests / stage.done.requests if stage.done.requests else 0
        stage.stopped_early, stage.seconds = True, now - self._start
        stage.done = done = replace(stage.succeeded)
        for reply, is_timed in self._open.items():
            done.output_tokens += reply.tokens
            # A latency that is still growing counts only if it is over its limit already.
            latencies = reply.latencies(now)
            known = set(self._setup.limits.exceeded(latencies))
            if reply.chunks:
                known.add("ttft")
            for name in known if is_timed else ():
                stage.latencies[name].add(latencies[name])
        stage.good = Work(done.requests * good_share, 0, done.output_tokens * good_share)


class ClosedLoop(_Loop):
    """Each stream sends a request as soon as its last has ended. Its first is the ramp.

    Throughput follows from Little's law: the work of whole requests, over the time that a stream
    spent on them. Counting tokens in a window would depend on where it cut the replies.
    """

    def __init__(self, setup: Setup, streams: float, seconds: float, stop_early: bool) -> None:
        super().__init__(setup, Stage(streams), seconds, stop_early)
        self._streams = self._unfinished = round(streams)
        self._quickest = math.inf
        self._turn = asyncio.Lock()

    def _begin(self) -> None:
        for _ in range(self._streams):
            self._spawn(self._stream())

    def _is_over(self, now: float) -> bool:
        return not self._unfinished

    def _most_timed(self, now: float) -> float:
        if math.isinf(self._quickest):
            return math.inf
        left = max(0.0, self._start + self._seconds - now)
        return self._timed + self._unfinished * (1 + left / self._quickest)

    async def _stream(self) -> None:
        await self._request(is_timed=False)
        while True:
            await self._request(is_timed=True)
            if perf_counter() >= self._start + self._seconds:
                break
        self._unfinished -= 1
        while self._unfinished:
            await self._request(is_timed=False)

    async def _request(self, *, is_timed: bool) -> None:
        began = perf_counter()
        # Streams often end together. If they all went on in one pass of the event loop, each
        # request would be timed from before the others were built, and tokens would wait unread.
        async with self._turn:
            await asyncio.sleep(0)
        body, asked_tokens = self._next_body()
        self._track(reply := Reply(perf_counter()), is_timed)
        await self._setup.client.send(body, reply)
        self._record(reply, asked_tokens, share=is_timed)
        if reply.error:
            await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)
        took = perf_counter() - began
        self._quickest = min(self._quickest, took)
        if is_timed:
            self._stage.seconds += took / self._streams


class OpenLoop(_Loop):
    """Requests arrive at random, whether or not the earlier ones have been answered.

    The arrivals are a Poisson process with exactly its mean count in the window. They repeat with
    the window's length as their period, so what the window's start cuts off, its end lets in.
    """

    def __init__(self, setup: Setup, rate: float, seconds: float, stop_early: bool) -> None:
        self._planned = max(1, round(rate * seconds))
        super().__init__(setup, Stage(rate, is_open_loop=True), self._planned / rate, stop_early)
        self._stage.seconds = self._seconds
        self._connections = asyncio.Semaphore(setup.connections)
        self._has_waited = False
        self._server_ttft = Histogram()
        self._first_end, self._slowest = math.inf, 0.0
        self._opened = self._closed = math.inf
        # How far each request under way had come when the window opened, and when it closed.
        self._before: dict[Reply, int] = {}
        self._within: dict[Reply, int] = {}

    def _begin(self) -> None:
        self._spawn(self._arrive())

    def _most_timed(self, now: float) -> float:
        return self._planned

    def _is_over(self, now: float) -> bool:
        if math.isinf(self._opened):
            # The server has filled when the ramp has outlasted its replies. Under overload that
            # time never comes.
            if self._slowest and now - self._start >= min(1.5 * self._slowest, 4 * self._first_end):
                self._opened = now
                self._before = {reply: reply.progress for reply in self._open}
                asyncio.get_running_loop().call_later(self._seconds, self._close)
        elif self._has_waited:
            ttft = self._server_ttft
            self._stage.lacked_connections = ttft.percentile(50) <= _SWAMPED * ttft.percentile(0)
        return now > self._closed and not self._within

    def _close(self) -> None:
        self._closed = perf_counter()
        self._stage.seconds = self._closed - self._opened
        self._within = {reply: reply.progress for reply in self._open}

    async def _arrive(self) -> None:
        for period in itertools.count():
            # Every run has the same arrivals, so that two servers can be compared.
            draws, left = random.Random(0), 1.0
            for remaining in range(self._planned, 0, -1):
                due = self._start + (period + 1 - left) * self._seconds
                # The loop's timers count whole milliseconds, and may fire up to one early.
                wait = due - perf_counter()
                await asyncio.sleep(wait + 0.001 if wait > 0 else 0)
                # Once the window has closed, a request that must queue here would hold no load up.
                is_closed = math.isfinite(self._closed)
                if not (is_closed and self._connections.locked()):
                    self._track(reply := Reply(due), math.isfinite(self._opened) and not is_closed)
                    self._spawn(self._request(reply))
                # The earliest of the remaining arrivals, each of which is uniform in what is left.
                left *= draws.random() ** (1 / max(remaining - 1, 1))

    async def _request(self, reply: Reply) -> None:
        self._has_waited |= self._connections.locked() and math.isinf(self._closed)
        async with self._connections:
            body, asked_tokens = self._next_body()
            await self._setup.client.send(body, reply)
        now = perf_counter()
        if reply.first_token is not None:
            self._server_ttft.add(reply.first_token - reply.sent)
        if not reply.error or reply.due <= self._start:
            self._first_end = min(self._first_end, now - self._start)
            self._slowest = max(self._slowest, now - reply.due)
        before = self._before.pop(reply, 0)
        if now > self._closed:
            share = (self._within.pop(reply, 0) - before) / max(reply.progress, 1)
        else:
            share = (now > self._opened) * (1 - before / max(reply.progress, 1))
        self._record(reply, asked_tokens, share)
