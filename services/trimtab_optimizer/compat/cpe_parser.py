"""The HTTP routes of CPE's parser service. Past the token check, every reply has status 200."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from trimtab_core import errors
from trimtab_manifests.reading.fields import Field
from trimtab_optimizer.benchmarks.pushgateway import Pushgateway
from trimtab_optimizer.benchmarks.raw_logs import RawLogs, log_key
from trimtab_parsers import Parser, Result, UnknownParserError, find_parser
from trimtab_runtime.access import Access, Rule
from trimtab_runtime.access.rules import HARMLESS
from trimtab_runtime.access.tokens import Tokens
from trimtab_runtime.servers.http import HttpServer, credentials_of, read_body

# Counted by commas and brackets, of which a log in base64 has none.
_MAX_VALUES = 10_000

Reply = dict[str, object]
_Route = Callable[[web.Request, Field], Awaitable[Reply]]


class ParserRoutes:
    def __init__(self, logs: RawLogs, gateway: Pushgateway, tokens: Tokens) -> None:
        self._logs = logs
        self._gateway = gateway
        self._tokens = tokens
        # Anyone on the machine may call /raw-parse, and must not take all the service's threads.
        self._parsing = asyncio.Semaphore(2)

    def add_to(self, server: HttpServer) -> None:
        server.add("POST", "/raw-parse", partial(_answer, self._raw_parse), HARMLESS)
        # A stored log's key has no namespace, so these take a token that reaches all.
        server.add("POST", "/push", partial(_answer, self._push), Rule(Access.PUSHER))
        for path, route in (("/parse", self._parse), ("/log", self._log)):
            server.add("POST", path, partial(_answer, route), Rule(Access.READER))

    async def _raw_parse(self, request: web.Request, body: Field) -> Reply:
        parser = find_parser(body["parser"].text())
        if parser.kind == "regex":
            # A pattern runs in a process of its own, and no open route may start one.
            self._tokens.check(credentials_of(request), Rule(Access.READER, scoped=True))
        try:
            log = base64.b64decode("".join(body["log"].text().split()), validate=True)
        except ValueError:
            body["log"].refuse("must be the log in base64")
        return _parsed(await self._run(parser, log))

    async def _parse(self, request: web.Request, body: Field) -> Reply:
        parser = find_parser(body["parser"].text())
        return _parsed(await self._run(parser, await self._stored(body)))

    async def _log(self, request: web.Request, body: Field) -> Reply:
        log = (await self._stored(body)).decode(errors="replace")
        return {"status": "OK", "msg": log, "pkey": "", "pval": -1}

    async def _push(self, request: web.Request, body: Field) -> Reply:
        parser = find_parser(body["parser"].text())
        result = await self._run(parser, await self._stored(body))
        if result.invalid:
            return _parsed(result)
        await self._gateway.push(
            parser.kind,
            result,
            job=body["job"].text(),
            benchmark=body["benchmark"].text(),
            cluster=self._cluster(body),
            labels={name: value.text() for name, value in body["labels"].entries()},
        )
        return _parsed(result)

    async def _stored(self, body: Field) -> bytes:
        benchmark, job, pod = (body[key].required().text() for key in ("benchmark", "job", "pod"))
        return await self._logs.get(log_key(benchmark, self._cluster(body), job, pod))

    def _cluster(self, body: Field) -> str:
        return body["cluster"].text() or self._logs.cluster

    async def _run(self, parser: Parser, log: bytes) -> Result:
        async with self._parsing:
            return await asyncio.to_thread(parser, log)


async def _answer(route: _Route, request: web.Request) -> web.Response:
    try:
        return web.json_response(await route(request, await _body(request)))
    except (errors.UnauthenticatedError, errors.AccessDeniedError):
        raise
    except errors.TrimtabError as error:
        message = "ParserKeyNotFound" if isinstance(error, UnknownParserError) else str(error)
        return web.json_response({"status": "ERROR", "msg": message, "pkey": "", "pval": -1})


async def _body(request: web.Request) -> Field:
    content = await read_body(request)
    if sum(map(content.count, b",[{")) > _MAX_VALUES:
        raise errors.InvalidInputError(f"the request has over {_MAX_VALUES:,} values; send fewer")
    try:
        body = json.loads(content)
        # JSON can spell half of a character, which nothing after this could take.
        json.dumps(body, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise errors.InvalidInputError("the request must be a JSON object")
    # Go's decoder takes a field's name in any case.
    return Field({key.lower(): value for key, value in body.items()})


def _parsed(result: Result) -> Reply:
    reply = {"status": "OK", "msg": result.text(None), "pkey": result.key, "pval": result.value}
    return reply | ({"invalid": result.invalid} if result.invalid else {})
