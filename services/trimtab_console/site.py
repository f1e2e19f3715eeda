"""Takes a request past the guard to its page, action or file."""

import hashlib
import json
import re
import tempfile
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from trimtab_console import feed, routes
from trimtab_console.assets import STATIC_FILES, TEMPLATES
from trimtab_console.forms import FieldError
from trimtab_console.guard import HEADERS, Guard, NotSignedInError, may_be_a_preview
from trimtab_console.identities import Identities
from trimtab_console.sessions import Sessions
from trimtab_console.settings import ConsoleSettings
from trimtab_console.visitors import Visitor, acting_as, acting_headers
from trimtab_core import errors
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import LIVE, Page, render
from trimtab_present.wording import sentence
from trimtab_runtime.fairness import Fairness, team_of
from trimtab_runtime.servers.http import read_body, status_for
from trimtab_runtime.telemetry import Timer

_Response = TypeVar("_Response", bound=web.StreamResponse)
_timer = Timer("console", "Pages of the console")


_ASSET_TYPES = {"console.css": "text/css", "console.js": "text/javascript"}
_PIECE_BYTES = 2**18


class Site:
    def __init__(self, settings: ConsoleSettings, admin_token: str) -> None:
        self._connect = partial(
            PageClient, token=admin_token, tls=settings.tls, headers=acting_headers
        )
        self._client = self._connect()
        # Only the guard calls with the console's own rights.
        self._own_client = PageClient(token=admin_token, tls=settings.tls)
        self._patience_seconds = settings.console_patience_seconds
        self._sessions = Sessions(self._own_client, self._patience_seconds)
        self._identities = Identities(self._own_client, admin_token, self._patience_seconds)
        self._guard = Guard(settings, admin_token, self._sessions, self._identities)
        self._fairness = Fairness()
        self._assets = {file.name: file.read_bytes() for file in STATIC_FILES}
        # In the assets' addresses, so that a browser may keep them until an upgrade.
        self._version = hashlib.sha256(b"".join(self._assets.values())).hexdigest()[:12]

    async def answer(self, request: web.Request) -> web.StreamResponse:
        visitor = None
        route = "GET" if request.method == "HEAD" else request.method, request.path
        try:
            self._guard.check_source(request)
            if (name := request.path.removeprefix("/static/")) in self._assets:
                return self._asset(name)
            if request.path == "/sign-in":
                return await self._sign_in(request)
            # Needs no key, so that a browser that has lost its key can still drop its cookie.
            if route == ("POST", "/sign-out"):
                response = _response(web.json_response({"next": "/"}))
                await self._guard.sign_out(request, response)
                return response
            if route == ("GET", routes.SHARED):
                visitor = await self._identities.of_link(request.query.get("link", ""))
            else:
                visitor = await self._guard.identify(request)
            if route[0] not in ("GET", "POST"):
                raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD", "POST"))
            if route not in routes.ACCESS:
                what = "page" if route[0] == "GET" else "action"
                raise errors.NotFoundError(f"the console has no {what} at this address")
            identity = visitor.for_route(routes.ACCESS[route])
            is_stream = request.path == routes.FEED
            async with self._fairness.turn(team_of(identity), is_stream=is_stream):
                with acting_as(identity):
                    return await self._serve(request, visitor)
        except errors.TrimtabError as error:
            return self._refuse(request, error, visitor)

    async def close(self) -> None:
        await self._sessions.close()
        await self._client.close()
        await self._own_client.close()

    async def _serve(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        path = request.path
        if request.method == "POST":
            following = await routes.ACTIONS[path](self._client, await _form(request))
            return _response(web.json_response({"next": following}))
        if path in routes.DOWNLOADS:
            return await self._download(request)
        if path == routes.FEED:
            response = _response(web.StreamResponse())
            check_user = partial(self._guard.identify, request)
            # A connection carries 100 calls at once, and feeds must not take those of pages.
            async with self._connect() as client:
                await feed.stream(client, request, response, check_user, renews=visitor.by_proxy)
            return response
        query = {**request.query, "name": visitor.reads.job} if visitor.is_guest else request.query
        with _timer.time(path):
            fetcher = Fetcher(self._client, self._patience_seconds)
            page = await routes.PAGES[path](fetcher, query)
            return self._html(request, page, visitor=visitor, gaps=fetcher.gaps)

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
        write, suffix = routes.DOWNLOADS[request.path]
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
        self, request: web.Request, error: errors.TrimtabError, visitor: Visitor | None
    ) -> web.Response:
        status, is_shared = status_for(error), request.path == routes.SHARED
        if request.method == "POST":
            where = vars(error) if isinstance(error, FieldError) else {}
            where = {"field": "token"} if request.path == "/sign-in" else where
            return _response(
                web.json_response({"error": sentence(str(error)), **where}, status=status)
            )
        if isinstance(error, errors.UnauthenticatedError) and not is_shared:
            problem = "" if isinstance(error, NotSignedInError) else sentence(str(error))
            return self._sign_in_page(request, problem, status)
        is_passing = isinstance(error, errors.UnavailableError)
        if not (visitor or is_shared or is_passing):
            return _response(web.Response(status=status, text=f"{error}\n"))
        title = "Not found" if isinstance(error, errors.NotFoundError) else "This cannot be shown"
        if is_passing:
            title = "A service is not answering"
        page = Page("problem", title, refresh=LIVE * is_passing, content={"problem": str(error)})
        return self._html(request, page, status, visitor=visitor)

    def _sign_in_page(
        self, request: web.Request, problem: str, status: int, code: str = ""
    ) -> web.Response:
        page = Page("sign_in", "Sign in", content={"problem": problem, "code": code})
        return self._html(request, page, status)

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
