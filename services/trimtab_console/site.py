"""Takes a request past the guard to its page or action."""

from aiohttp import web

from trimtab_console.guard import HEADERS, Guard
from trimtab_console.settings import ConsoleSettings
from trimtab_runtime.tokens import Tokens


class Site:
    def __init__(self, settings: ConsoleSettings, tokens: Tokens) -> None:
        self._guard = Guard(settings, tokens)

    async def answer(self, request: web.Request) -> web.StreamResponse:
        self._guard.check_source(request)
        if request.path == "/sign-in":
            response = web.Response(status=303, headers=HEADERS)
            key = self._guard.sign_in(response, code=request.query.get("code", ""))
            response.headers["Location"] = f"/#key={key}"
            return response
        self._guard.check_user(request)
        return web.Response(text="Signed in.\n", headers=HEADERS)

    async def close(self) -> None:
        pass
