"""Keeps a rank's switches current: from switch-service, or else from the mounted file."""

import asyncio
import logging
import random

from trimtab._probe.control import Control
from trimtab._shared.discovery import SWITCH, find_token
from trimtab._shared.link import Link
from trimtab._shared.reporter import Reporter
from trimtab._uplink.switch_file import read_switches, switch_file
from trimtab.errors import InvalidInputError, NotFoundError, TrimtabError
from trimtab_protos.trimtab.switch import v1 as api

log = logging.getLogger("trimtab")

_FILE_POLL_SECONDS = 1.0
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0
# Our own generator: drawing from the global one would change the program's random numbers.
_jitter = random.Random()


class Follower:
    def __init__(self, control: Control, reporter: Reporter, rank: int, world_size: int) -> None:
        self.link = Link(SWITCH, lambda: find_token("trainer"))
        # Set when there is something new to tell the service.
        self.news = asyncio.Event()
        self._control = control
        self._reporter = reporter
        self._rank = rank
        self._world_size = world_size
        self._file = switch_file()
        self._bad_readings = 0
        self._connected = False
        self._lost = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None

    async def watch(self) -> None:
        delay = _FIRST_DELAY_SECONDS
        while not self._reporter.dismissed:
            try:
                await self._watch_once()
            except TrimtabError as error:
                log.debug("no connection to the switches: %s", error)
                if isinstance(error, NotFoundError) and self._reporter.joined:
                    self._control.turn_all_off()
            delay = _FIRST_DELAY_SECONDS if self._connected else min(2 * delay, _MAX_DELAY_SECONDS)
            self._connected = False
            self._lost.set()
            await asyncio.sleep(delay * _jitter.uniform(0.5, 1))
        self._control.turn_all_off()

    async def acknowledge(self) -> None:
        while True:
            await self.news.wait()
            self.news.clear()
            try:
                await self.tell_progress()
            except TrimtabError:
                await asyncio.sleep(_MAX_DELAY_SECONDS / 2)
                self.news.set()

    async def tell_progress(self) -> None:
        if self._connected:
            request = api.AcknowledgeRequest(self._reporter.member_id, *self._control.progress())
            with self.link.call(api.TraceSwitchesStub) as service:
                await service.acknowledge(request)

    async def poll_file(self) -> None:
        last: dict[str, bool] = {}
        while True:
            if self._connected:
                last = {}
                await self._lost.wait()
                self._lost.clear()
            elif values := self._read_file():
                changed = frozenset(name for name in last if last[name] != values[name])
                last = values
                self._control.follow_file(values, changed=changed)
            await asyncio.sleep(_FILE_POLL_SECONDS)

    def _read_file(self) -> dict[str, bool] | None:
        try:
            values = read_switches(self._file)
        except InvalidInputError as error:
            # It may be bad for a moment while it is rewritten.
            self._bad_readings += 1
            if self._bad_readings == 2:
                log.warning("trimtab: %s is ignored: %s", self._file, error)
            return None
        self._bad_readings = 0
        return values

    async def _watch_once(self) -> None:
        run_id = self._reporter.run_id
        request = api.WatchRequest(run_id, self._reporter.member_id, self._rank, self._world_size)
        with self.link.call(api.TraceSwitchesStub, timeout=None) as service:
            async for reply in service.watch(request):
                self._connected = True
                self._control.follow_service(reply, run_id)
                self._await_next_expiry()
                self.news.set()
        # The service ends a stream only when the job has been deleted.
        self._control.turn_all_off()

    def _await_next_expiry(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        # Asked first: a deadline that passes between the two calls is then met by the second.
        seconds = self._control.seconds_to_next_expiry()
        self._control.refresh()
        if seconds is not None:
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._await_next_expiry)
