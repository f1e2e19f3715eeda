"""Keeps a rank's switches current: from switch-service, or else from the mounted file."""

import asyncio
import logging
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trimtab.probe.capture import Capture
from trimtab.probe.channel import Message
from trimtab.probe.control import Order
from trimtab.probe.placement import Placement
from trimtab_core.errors import InvalidInputError, NotFoundError, TrimtabError
from trimtab_core.files import read_bytes
from trimtab_core.rpc.link import Link
from trimtab_core.rpc.reporter import Reporter
from trimtab_core.switches import SWITCHES, switch_values
from trimtab_protos.trimtab.switch import v1 as api

log = logging.getLogger("trimtab")

# MindCluster mounts this file into a job's pods.
MOUNTED_FILE = "/user/cluster-info/datatrace-config/profilingSwitch"
_MAX_FILE_BYTES = 2**20
_FILE_POLL_SECONDS = 1.0
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0
# A request for a capture that a rank first sees later than this was meant for an earlier attempt.
_CAPTURE_VALID_SECONDS = 60.0
_ALL_OFF = {"all_off": True}
# Our own generator: drawing from the global one would change the program's random numbers.
_jitter = random.Random()


@dataclass
class SwitchFollower:
    link: Link
    reporter: Reporter
    placement: Placement
    file: Path
    tell_rank: Callable[[Message], None]

    def __post_init__(self) -> None:
        self._progress: tuple[int, list[str]] = (0, [])
        # Set when there is something new to tell the service.
        self._news = asyncio.Event()
        self._bad_readings = 0
        self._connected = False
        self._lost = asyncio.Event()

    def note_progress(self, revision: int, used_up: list[str]) -> None:
        """The revision that the rank follows, and the switches whose steps it has made."""
        self._progress = revision, used_up
        self._news.set()

    async def watch(self) -> None:
        delay = _FIRST_DELAY_SECONDS
        while not self.reporter.dismissed:
            try:
                await self._watch_once()
            except TrimtabError as error:
                log.debug("no connection to the switches: %s", error)
                if isinstance(error, NotFoundError) and self.reporter.joined:
                    self.tell_rank(_ALL_OFF)
            delay = _FIRST_DELAY_SECONDS if self._connected else min(2 * delay, _MAX_DELAY_SECONDS)
            self._connected = False
            self._lost.set()
            await asyncio.sleep(delay * _jitter.uniform(0.5, 1))
        self.tell_rank(_ALL_OFF)

    async def acknowledge(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if not self._connected:
                continue
            request = api.AcknowledgeRequest(self.reporter.member_id, *self._progress)
            try:
                with self.link.call(api.TraceSwitchesStub) as service:
                    await service.acknowledge(request)
            except TrimtabError:
                await asyncio.sleep(_MAX_DELAY_SECONDS / 2)
                self._news.set()

    async def poll_file(self) -> None:
        last: dict[str, bool] = {}
        while True:
            if self._connected:
                last = {}
                await self._lost.wait()
                self._lost.clear()
            elif values := self._read_file():
                changed = [name for name in last if last[name] != values[name]]
                last = values
                self.tell_rank({"file": values, "changed": changed})
            await asyncio.sleep(_FILE_POLL_SECONDS)

    def _read_file(self) -> dict[str, bool] | None:
        """The switches, if there is a good file. A later MindCluster's new ones are skipped."""
        values = None
        try:
            if os.path.exists(self.file):  # noqa: PTH110  Path.exists() raises in a closed folder.
                cure = "it must hold only the switches"
                content = read_bytes(self.file, "profilingSwitch", _MAX_FILE_BYTES, cure)
                values = dict.fromkeys(SWITCHES, False) | switch_values(content, skip_unknown=True)
        except InvalidInputError as error:
            # It may be bad for a moment while it is rewritten.
            self._bad_readings += 1
            if self._bad_readings == 2:
                log.warning("trimtab: %s is ignored: %s", self.file, error)
            return None
        self._bad_readings = 0
        return values

    async def _watch_once(self) -> None:
        run_id, rank = self.reporter.run_id, self.placement.rank
        request = api.WatchRequest(run_id, self.reporter.member_id, rank, self.placement.world_size)
        with self.link.call(api.TraceSwitchesStub, timeout=None) as service:
            async for reply in service.watch(request):
                self._connected = True
                if orders := orders_for(reply, run_id, rank):
                    self.tell_rank({"switches": orders})
        # The service ends a stream only when the job has been deleted.
        self.tell_rank(_ALL_OFF)


def orders_for(
    reply: api.WatchReply, run_id: str, rank: int
) -> tuple[int, list[Order], Capture | None] | None:
    """The arguments of `Control.follow_service`. An expiry becomes the seconds left."""
    state, now = reply.state, reply.now
    if state is None or now is None:
        return None
    orders = [
        Order(
            each.name,
            origin=f"{state.job_uid} {each.revision}",
            on=each.on and rank in (each.ranks or [rank]),
            has_limits=bool(each.ranks or each.steps or each.expires_at),
            seconds_left=(each.expires_at - now).total_seconds() if each.expires_at else None,
            steps=each.steps,
        )
        for each in state.switches
    ]
    wanted, capture = state.capture, None
    if (
        wanted is not None
        and wanted.run_id == run_id
        and rank in (wanted.ranks or [rank])
        and (now - (state.changed_at or now)).total_seconds() < _CAPTURE_VALID_SECONDS
    ):
        capture = Capture(wanted.id, wanted.first_step, wanted.steps)
    return state.revision, orders, capture
