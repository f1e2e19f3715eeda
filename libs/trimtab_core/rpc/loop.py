"""An event loop for a thread of ours, in a process that may fork or exit at any time."""

import asyncio
import logging
import selectors
import socket
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

log = logging.getLogger("trimtab")


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # With `poll`, since a forked child would share an `epoll` with us.
        super().__init__(selectors.PollSelector())
        self.set_exception_handler(lambda _, context: log.debug("%s", context))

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
