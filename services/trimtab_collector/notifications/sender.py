"""Delivers the waiting messages. One replica does so, with a task for each destination."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trimtab_collector.notifications import transport
from trimtab_collector.notifications.decisions.message import Message
from trimtab_collector.notifications.queue import Queue
from trimtab_collector.notifications.urls import UrlCipher
from trimtab_core.errors import UnavailableError
from trimtab_runtime.store import Document
from trimtab_runtime.tasks import Tasks, keep_trying
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_tries = meter.create_counter("trimtab_notifications", description="Tries to deliver a message.")

_POLL_SECONDS = 1.0
_FIRST_DELAY_SECONDS = 1.0
_MAX_DELAY_SECONDS = 60.0
_KEY_IS_LOST = (
    "its URL cannot be decrypted, as after a restore into another home; add it again with --replace"
)


@dataclass(frozen=True)
class Sender:
    queue: Queue
    cipher: UrlCipher

    async def run(self) -> None:
        tasks, busy = Tasks(), dict[str, asyncio.Task[None]]()
        try:
            while True:
                busy = {uid: task for uid, task in busy.items() if not task.done()}
                # An outage of MongoDB must not cut short the sends that are under way.
                with suppress(UnavailableError):
                    async for uid in self.queue.awaited():
                        if uid not in busy:
                            busy[uid] = tasks.supervise("notifying", partial(self._drain, uid))
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await tasks.close()

    async def send(self, destination: Document, message: Message) -> str:
        """Returns why the destination did not take the message, or nothing if it did."""
        url = self.cipher.decrypt(destination["url"])
        error = await transport.send(destination["service"], url, message) if url else _KEY_IS_LOST
        _tries.add(1, {"outcome": "failed" if error else "delivered"})
        return error

    async def _drain(self, uid: str) -> None:
        delay = 0.0
        while queued := await self.queue.next_for(uid):
            if (destination := await self.queue.destinations.find_one({"uid": uid})) is None:
                await self.queue.drop_for(uid)
                return
            error = await self.send(destination, Message(**queued["message"]))
            # This waits for MongoDB, since a delivery that is not noted would be made again.
            await keep_trying("noting a delivery", partial(self.queue.note_try, queued, error))
            if error and not delay:
                log.warning("cannot notify %s, and will try again: %s", destination["_id"], error)
            delay = min(2 * delay or _FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS) if error else 0.0
            await asyncio.sleep(delay)
