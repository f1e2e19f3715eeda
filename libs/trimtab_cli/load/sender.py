"""Sends requests on schedule, whether or not the earlier ones have been answered."""

import asyncio
import os
import resource
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import takewhile

import aiohttp
from yarl import URL

from trimtab_cli.load.bodies import Body
from trimtab_cli.load.step import Limit, Step
from trimtab_cli.load.target import Target
from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import mask_text

TIMEOUT = "timeout"
CANNOT_CONNECT = "cannot connect"
REQUEST_ERRORS = (OSError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)
# How long after a step's end its overdue requests may still go out.
_GRACE_SECONDS = 0.5
_CHECK_SECONDS = 0.01
# A client that is behind must still read replies.
_BURST = 16
_SPARE_FILES = 32


class Sender:
    def __init__(self, session: aiohttp.ClientSession, target: Target, connections: int) -> None:
        self._session = session
        self._target = target
        self._url = parse_url(target.url)
        self.connections = connections

    async def send(self, timeout: float) -> str:
        """One request, read to its end. Returns the kind of error, or nothing for a success."""
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    self._target.method, self._url, data=self._target.body, allow_redirects=False
                ) as reply,
            ):
                has_body = reply.method != "HEAD" and reply.status != 204
                body = Body(reply.content_type if has_body else "")
                while chunk := await reply.content.readany():
                    body.read(chunk)
        except REQUEST_ERRORS as error:
            return error_kind(error)
        return body.failure() if 200 <= reply.status < 300 else f"HTTP {reply.status}"

    async def step(
        self, rate: float, seconds: float, timeout: float, give_up_at: Limit | None = None
    ) -> Step:
        """Hold a rate, and wait for the replies. Ends early once `give_up_at` cannot be met."""
        step = Step(rate, planned=max(1, round(rate * seconds)))
        await _Schedule(self, step, timeout, give_up_at).run()
        return step


@asynccontextmanager
async def open_sender(target: Target, connections: int) -> AsyncIterator[Sender]:
    async with open_session(target.headers) as session:
        yield Sender(session, target, connections)


def open_session(
    headers: Sequence[tuple[str, str]], *traces: aiohttp.TraceConfig
) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ttl_dns_cache=None),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=list(traces),
    )


def parse_url(text: str) -> URL:
    try:
        return URL(text)
    except ValueError as error:
        raise InvalidInputError(f"URL: {mask_text(str(error))}") from None


def error_kind(error: Exception) -> str:
    """How the results name one of `REQUEST_ERRORS`."""
    match error:
        case TimeoutError():
            return TIMEOUT
        case aiohttp.ClientSSLError():
            return "TLS failure"
        case aiohttp.ClientConnectorError(errno=number, strerror=text):
            return f"{CANNOT_CONNECT} ({os.strerror(number) if number and number > 0 else text})"
        case aiohttp.ClientConnectionError() | OSError():
            return "connection lost"
    return "malformed reply"


def allowed_connections(wanted: int) -> int:
    """Raise the limit on open files for `wanted` connections, and return how many fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(wanted + _SPARE_FILES, hard)
    if files > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(1, files - _SPARE_FILES)


class _Schedule:
    def __init__(self, sender: Sender, step: Step, timeout: float, limit: Limit | None) -> None:
        self._sender = sender
        self._step = step
        self._timeout = timeout
        self._limit = limit
        # The numbers of the unanswered requests, oldest first.
        self._open: dict[int, None] = {}
        self._answered = asyncio.Event()
        self._slow = 0
        self._next_check = 0.0
        self._start = time.perf_counter()

    async def run(self) -> None:
        step, cpu_before = self._step, time.process_time()
        end = step.planned / step.rate + _GRACE_SECONDS
        async with asyncio.TaskGroup() as requests:
            while step.sent < step.planned:
                now = self._now()
                overdue = min(step.planned, int(now * step.rate) + 1) - step.sent
                if now > end or self._is_hopeless(now):
                    step.unsent = overdue
                    break
                free = self._sender.connections - len(self._open)
                for _ in range(min(overdue, free, _BURST)):
                    self._open[step.sent] = None
                    requests.create_task(self._request(step.sent))
                    step.sent += 1
                if overdue and not free:
                    await self._wait_for_connection()
                elif step.sent < step.planned:
                    wait = step.sent / step.rate - self._now()
                    # The loop's timers count whole milliseconds, and a shorter sleep would spin.
                    await asyncio.sleep(max(wait, 0.001) if wait > 0 else 0)
            step.cpu = (time.process_time() - cpu_before) / max(self._now(), 0.05)

    def _now(self) -> float:
        return time.perf_counter() - self._start

    async def _request(self, number: int) -> None:
        sent = self._now()
        error = await self._sender.send(self._timeout)
        ended = self._now()
        del self._open[number]
        self._answered.set()
        self._step.record(number, sent, ended, error, timed_out=error == TIMEOUT)
        if self._limit and not error:
            self._slow += ended - number / self._step.rate > self._limit.seconds

    async def _wait_for_connection(self) -> None:
        self._step.ran_out_of_connections = True
        self._answered.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._answered.wait()

    def _is_hopeless(self, now: float) -> bool:
        if self._limit is None or now < self._next_check:
            return False
        self._next_check = now + _CHECK_SECONDS
        newest_late = (now - self._limit.seconds) * self._step.rate
        late = sum(1 for _ in takewhile(lambda number: number < newest_late, self._open))
        return self._limit.is_out_of_reach(self._step, self._slow + late)
