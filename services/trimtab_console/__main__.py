import asyncio
import logging
from contextlib import AsyncExitStack
from functools import cache
from typing import TYPE_CHECKING

from aiohttp import web

from trimtab_console.settings import ConsoleSettings
from trimtab_core.access.roles import Role
from trimtab_core.access.sign_in import CONSOLE
from trimtab_runtime.access.rules import HARMLESS
from trimtab_runtime.access.tokens import Tokens
from trimtab_runtime.process import run_process
from trimtab_runtime.servers.http import HttpServer

if TYPE_CHECKING:
    from trimtab_console.site import Site

log = logging.getLogger("trimtab_console")


async def serve(settings: ConsoleSettings, stop: asyncio.Event) -> None:
    # The site has a guard of its own, which knows browsers.
    tokens = Tokens(settings.secrets_dir, allow_open=True)
    async with AsyncExitStack() as cleanup:

        @cache
        def site() -> "Site":
            """Loaded by the first visitor, so that a console that nobody opens costs little."""
            from trimtab_console.site import Site

            loaded = Site(settings, tokens.of(Role.ADMIN))
            cleanup.push_async_callback(loaded.close)
            return loaded

        async def answer(request: web.Request) -> web.StreamResponse:
            return await site().answer(request)

        http = HttpServer(settings, tokens, lambda: {"serving": not stop.is_set()})
        http.add("*", "/{path:.*}", answer, HARMLESS)
        cleanup.push_async_callback(http.close)
        await http.start()
        log.info("serving on %s:%d", settings.listen_host, settings.http_port)
        await stop.wait()


def main() -> None:
    run_process(CONSOLE, ConsoleSettings, serve)


if __name__ == "__main__":
    main()
