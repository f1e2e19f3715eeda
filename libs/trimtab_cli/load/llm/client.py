"""Sends a request to an OpenAI-compatible server, and reads what comes back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from types import SimpleNamespace

import aiohttp

from trimtab_cli.load.llm.endpoint import Endpoint
from trimtab_cli.load.llm.reply import EventReader, Reply, error_message, parsed
from trimtab_cli.load.sender import REQUEST_ERRORS, error_kind, open_session, parse_url

_MAX_DOCUMENT_BYTES = 2**20
# How long the body may stay open after `[DONE]`. Reading to its end lets the connection be reused.
_LINGER_SECONDS = 0.1
# A connection that breaks later than this after a request was not stale: the server dropped it.
_STALE_SECONDS = 2.0


class Client:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, timeout: float) -> None:
        self._session = session
        self._url = parse_url(endpoint.target.url)
        self._timeout = timeout
        self.endpoint = endpoint

    async def send(self, body: bytes, reply: Reply) -> None:
        """Fills in `reply` as the tokens arrive. A failure ends up there too."""
        reader = EventReader(reply)
        reply.sent = perf_counter()
        patience = reply.due + self._timeout - reply.sent
        try:
            async with asyncio.timeout(patience) as limit, await self._post(body) as response:
                if not await _is_accepted(response, reply):
                    return
                while not reader.is_done and (piece := await response.content.readany()):
                    reader.read(piece, perf_counter())
                    if reply.error:
                        break
                if reader.is_done and not response.content.is_eof():
                    limit.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)
                    await response.content.wait_eof()
        except REQUEST_ERRORS as error:
            if not reader.is_done:
                reply.error = reply.error or error_kind(error)
        reader.close(perf_counter())

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        while True:
            connection, began = SimpleNamespace(is_reused=False), perf_counter()
            try:
                return await self._session.post(
                    self._url, data=body, allow_redirects=False, trace_request_ctx=connection
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
                # A server may close an idle connection just as it is used again. llama.cpp closes
                # each one after a stream, without saying that it will.
                if not connection.is_reused or perf_counter() - began > _STALE_SECONDS:
                    raise

    async def models(self, reply: Reply) -> list[str]:
        """The names of the models that are served, less the adapters of another."""
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.get(self.endpoint.models_url, allow_redirects=False) as response,
            ):
                if await _is_accepted(response, reply):
                    match parsed(await _document(response)):
                        case {"data": list(models)}:
                            cards = [each for each in models if isinstance(each, dict)]
                            return [
                                str(c["id"]) for c in cards if "id" in c and not c.get("parent")
                            ]
        except REQUEST_ERRORS as error:
            reply.error = error_kind(error)
        return []


@asynccontextmanager
async def open_client(endpoint: Endpoint, timeout: float) -> AsyncIterator[Client]:
    async def note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx.is_reused = True

    trace = aiohttp.TraceConfig()
    trace.on_connection_reuseconn.append(note_reuse)
    # A proxy that compresses a stream holds its tokens back.
    headers = (("Accept-Encoding", "identity"), *endpoint.target.headers)
    async with open_session(headers, trace) as session:
        yield Client(session, endpoint, timeout)


async def _is_accepted(response: aiohttp.ClientResponse, reply: Reply) -> bool:
    reply.status = response.status
    if not 200 <= response.status < 300:
        reply.error = f"HTTP {response.status}"
        reply.detail = error_message(await _document(response))
        reply.ended = perf_counter()
    return not reply.error


async def _document(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_DOCUMENT_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
