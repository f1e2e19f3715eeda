"""Takes a request past the guard to its page, action or file."""

import hashlib
import json
import re
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from trimtab_console import actions, downloads, feed
from trimtab_console.assets import STATIC_FILES, TEMPLATES
from trimtab_console.forms import FieldError
from trimtab_console.guard import HEADERS, Guard, may_be_a_preview
from trimtab_console.pages import fleet, lists, overview, trial
from trimtab_console.sessions import Sessions
from trimtab_console.settings import ConsoleSettings
from trimtab_core import errors
from trimtab_core.access.roles import Role
from trimtab_present.pages import experiment, job
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import LIVE, Page, Query, render
from trimtab_present.wording import sentence
from trimtab_runtime.access.tokens import Tokens
from trimtab_runtime.servers.http import read_body, status_for
from trimtab_runtime.telemetry import Timer
from trimtab_search.algorithms import NAMES

_Response = TypeVar("_Response", bound=web.StreamResponse)
_timer = Timer("console", "Pages of the console")


async def _new(fetcher: Fetcher, query: Query) -> Page:
    kind = "benchmark" if query.get("from") == "benchmark" else "experiment"
    return Page("new", f"New {kind}", f"{kind}s", content={"algorithms": NAMES})


_PAGES: dict[str, Callable[[Fetcher, Query], Awaitable[Page]]] = {
    "/": overview.overview,
    "/nodes": overview.nodes,
    "/jobs": lists.jobs,
    "/job": job.job,
    "/fleet": fleet.fleet,
    "/experiments": partial(lists.experiments, "experiment"),
    "/benchmarks": partial(lists.experiments, "benchmark"),
    "/experiment": experiment.experiment,
    "/benchmark": experiment.experiment,
    "/trial": trial.trial,
    "/new": _new,
    "/events": feed.events,
}
# What writes each file, and how the file's name ends.
_DOWNLOADS = {
    "/download/trace": (downloads.trace, ".trace.json.gz"),
    "/download/capture": (downloads.capture, ".capture.zip"),
    "/download/log": (downloads.log, ".log"),
    "/download/trials": (downloads.trials, ".csv"),
    "/download/fleet": (fleet.as_csv, ".csv"),
    "/download/report": (downloads.report, ".html"),
}
_ACTIONS: dict[str, Callable[[PageClient, Query], Awaitable[str]]] = {
    "/switch": actions.switch,
    "/tune": actions.tune,
    "/apply": actions.apply,
    "/pause": actions.pause,
    "/resume": actions.resume,
    "/stop": actions.stop,
    "/delete": actions.delete,
}
_ASSET_TYPES = {"console.css": "text/css", "console.js": "text/javascript"}
_PIECE_BYTES = 2**18


class Site:
    def __init__(self, settings: ConsoleSettings, tokens: Tokens) -> None:
        self._client = PageClient(token=tokens.of(Role.ADMIN), tls=settings.tls)
        self._patience_seconds = settings.console_patience_seconds
        self._sessions = Sessions(self._client, self._patience_seconds)
        self._guard = Guard(settings, tokens, self._sessions)
        self._assets = {file.name: file.read_bytes() for file in STATIC_FILES}
        # In the assets' addresses, so that a browser may keep them until an upgrade.
        self._version = hashlib.sha256(b"".join(self._assets.values())).hexdigest()[:12]

    async def answer(self, request: web.Request) -> web.StreamResponse:
        signed_in = False
        try:
            self._guard.check_source(request)
            if (name := request.path.removeprefix("/static/")) in self._assets:
                return self._asset(name)
            if request.path == "/sign-in":
                return await self._sign_in(request)
            # Needs no key, so that a browser that has lost its key can still drop its cookie.
            if (request.method, request.path) == ("POST", "/sign-out"):
                response = _response(web.json_response({"next": "/"}))
                await self._guard.sign_out(request, response)
                return response
            await self._guard.check_user(request)
            signed_in = True
            if request.method == "POST":
                return await self._act(request)
            if request.method not in ("GET", "HEAD"):
                raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD", "POST"))
            return await self._show(request)
        except errors.TrimtabError as error:
            return self._refuse(request, error, signed_in)

    async def close(self) -> None:
        await self._sessions.close()
        await self._client.close()

    async def _show(self, request: web.Request) -> web.StreamResponse:
        path = request.path
        if path in _DOWNLOADS:
            return await self._download(request)
        if path == "/events/stream":
            response = _response(web.StreamResponse())
            await feed.stream(self._client, request, response, self._guard.check_user)
            return response
        if path not in _PAGES:
            raise errors.NotFoundError("the console has no page at this address")
        with _timer.time(path):
            fetcher = Fetcher(self._client, self._patience_seconds)
            page = await _PAGES[path](fetcher, request.query)
            return self._html(request, page, gaps=fetcher.gaps)

    async def _act(self, request: web.Request) -> web.Response:
        if request.path not in _ACTIONS:
            raise errors.NotFoundError("the console has no action at this address")
        following = await _ACTIONS[request.path](self._client, await _form(request))
        return _response(web.json_response({"next": following}))

    async def _sign_in(self, request: web.Request) -> web.Response:
        """The key travels in the fragment, which a browser keeps to itself."""
        if request.method == "POST":
            response, form = _response(web.json_response()), await _form(request)
            code, token = form.get("code", ""), form.get("token", "")
            key = await self._guard.sign_in(request, response, code=code, token=token)
            response.text = json.dumps({"key": key})
            return response
        if code := request.query.get("code", ""):
            self._guard.check_link(code)
        if not code or may_be_a_preview(request):
            return self._sign_in_page(request, "", HTTPStatus.OK, code)
        response = _response(web.Response(status=HTTPStatus.SEE_OTHER))
        key = await self._guard.sign_in(request, response, code=code)
        response.headers["Location"] = f"/#key={key}"
        return response

    async def _download(self, request: web.Request) -> web.StreamResponse:
        write, suffix = _DOWNLOADS[request.path]
        stem = "-".join(re.findall(r"[A-Za-z0-9_]+", request.query.get("name", "")))[:100]
        with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
            file = Path(folder) / f"{stem or 'trimtab'}{suffix}"
            await write(self._client, request.query, file)
            response = _response(web.StreamResponse())
            response.content_type = "application/octet-stream"
            response.content_length = file.stat().st_size
            response.headers["Content-Disposition"] = f'attachment; filename="{file.name}"'
            with file.open("rb") as opened, suppress(ConnectionError):
                await response.prepare(request)
                while request.method == "GET" and (piece := opened.read(_PIECE_BYTES)):
                    await response.write(piece)
            return response

    def _asset(self, name: str) -> web.Response:
        headers = {**HEADERS, "Cache-Control": "max-age=31536000, immutable"}
        return web.Response(
            body=self._assets[name],
            content_type=_ASSET_TYPES[name],
            charset="utf-8",
            headers=headers,
        )

    def _refuse(
        self, request: web.Request, error: errors.TrimtabError, signed_in: bool
    ) -> web.Response:
        status = status_for(error)
        if request.method == "POST":
            where = vars(error) if isinstance(error, FieldError) else {}
            where = {"field": "token"} if request.path == "/sign-in" else where
            return _response(
                web.json_response({"error": sentence(str(error)), **where}, status=status)
            )
        if isinstance(error, errors.UnauthenticatedError) and not signed_in:
            return self._sign_in_page(request, str(error) * (request.path == "/sign-in"), status)
        if not signed_in:
            return _response(web.Response(status=status, text=f"{error}\n"))
        title = "Not found" if isinstance(error, errors.NotFoundError) else "This cannot be shown"
        if is_passing := isinstance(error, errors.UnavailableError):
            title = "A service is not answering"
        page = Page("problem", title, refresh=LIVE * is_passing, content={"problem": str(error)})
        return self._html(request, page, status)

    def _sign_in_page(
        self, request: web.Request, problem: str, status: int, code: str = ""
    ) -> web.Response:
        page = Page("sign_in", "Sign in", content={"problem": problem, "code": code})
        return self._html(request, page, status, signed_in=False)

    def _html(
        self, request: web.Request, page: Page, status: int = HTTPStatus.OK, **context: object
    ) -> web.Response:
        context |= {"path": request.path, "query": dict(request.query), "version": self._version}
        body = render(TEMPLATES, page, **context).encode(errors="replace")
        return _response(
            web.Response(status=status, body=body, content_type="text/html", charset="utf-8")
        )


def _response(response: _Response) -> _Response:
    response.headers.update({**HEADERS, "Cache-Control": "no-store"})
    return response


async def _form(request: web.Request) -> dict[str, str]:
    await read_body(request)
    try:
        posted = await request.post()
    except (ValueError, LookupError) as error:
        raise errors.InvalidInputError(f"the form cannot be read: {error}") from None
    except web.HTTPRequestEntityTooLarge:
        raise errors.InvalidInputError("the form has too many fields") from None
    return {name: value for name, value in posted.items() if isinstance(value, str)}
