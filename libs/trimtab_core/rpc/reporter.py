"""A launcher's or a rank's side of its talk with the collector."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trimtab_core import errors, slurm
from trimtab_core.allocation import add_allocation
from trimtab_core.identity import derived_run_id
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.rpc.discovery import COLLECTOR, find_token
from trimtab_core.rpc.link import Link, jittered
from trimtab_core.rpc.pacing import backoff_after, seconds_between_clock_settings
from trimtab_core.site import find_site
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

_CALL_SECONDS = 10.0
_RETRY_SECONDS = 0.4
_CLOCK_PROBES = 5
_MAX_COMMAND_CHARACTERS = 8000
_REFUSALS = (errors.InvalidInputError, errors.LimitExceededError)


class Reporter:
    """Sends each report until it is acknowledged, and takes no new data until then.

    `fill` puts what has gathered into a ReportRequest, and returns True if more is waiting. So
    during an outage the data waits with its owner, under the owner's bound.
    """

    def __init__(
        self,
        request: api.JoinRequest,
        fill: Callable[[native.ReportRequest], bool],
        started_ns: int,
        link: Link | None = None,
    ) -> None:
        assert request.member is not None
        request.member.site, request.member.host = find_site(), slurm.host_name(os.environ)
        add_allocation(request, os.environ)
        request.command = recordable_command(request.command)
        self.link = link or collector_link()
        self.member_id = request.member.id
        self.joined = False
        self.refused_rows = 0
        # The longest that the collector lets a member be silent, with a margin.
        self.report_seconds = math.inf
        # For how long a busy collector would rather not hear from a member that has no news.
        self.pause_seconds = 0.0
        # The collector's latest answer to a report that wanted one.
        self.alarm: api.Diagnosis | None = None
        # Its word that this member's memory grows, or has levelled off. The reader clears it.
        self.growth: api.Diagnosis | None = None
        # Its owner sets this before it leaves.
        self.post_mortem: api.PostMortem | None = None
        # Set once the job has been deleted. Reporting on would bring it back.
        self.dismissed = False
        # Added to `time.perf_counter_ns()`, this gives Unix time on the collector's clock.
        self.clock_offset_ns = time.time_ns() - time.perf_counter_ns()
        self._request = request
        self._fill = fill
        self._started_ns = started_ns
        self._clock_set_at: float | None = None
        self._sequence = 0
        self._answered_at = self._last_pause = self._backoff = self._retry_at = 0.0
        self._unacknowledged: native.ReportRequest | None = None

    @property
    def job(self) -> str:
        return self._request.job

    @property
    def run_id(self) -> str:
        return self._request.run_id

    @property
    def is_pausing(self) -> bool:
        return time.monotonic() - self._answered_at < self.pause_seconds

    async def join(self) -> None:
        if self.joined:
            return
        request = self._request
        request.age_seconds = max(0.0, (time.perf_counter_ns() - self._started_ns) / 1e9)
        try:
            await self._send_join()
        except errors.AlreadyExistsError:
            # Another job has this id. Every member of ours will derive the same one in its place.
            request.run_id = derived_run_id(request.job, request.run_id)
            await self._send_join()
        self.joined = True

    async def back_off(self) -> None:
        """Await this before each `report`. It waits only if the last one failed."""
        await asyncio.sleep(self._retry_at - time.monotonic())

    async def report(self, *, joined: Callable[[], None] = lambda: None) -> None:
        """A routine `flush`, which is not repeated at once if an overloaded collector sheds it.

        `joined` is called once the member has joined, before anything is sent.
        """
        try:
            await self.join()
            joined()
            await self.flush(repeat_if_shed=False)
        except errors.UnavailableError as error:
            was_refused = isinstance(error, errors.OverloadedError)
            self._backoff = backoff_after(self._backoff, self._last_pause, was_refused=was_refused)
            # An outage excuses no more silence than the last pause and `report_seconds` do.
            longest = math.inf if was_refused else self._last_pause + self.report_seconds
            self._retry_at = time.monotonic() + jittered(min(self._backoff, longest))
            raise
        self._backoff, self._last_pause = 0.0, self.pause_seconds

    async def flush(self, *, repeat_if_shed: bool = True) -> None:
        """Send everything that has gathered."""
        await self.join()
        await self._set_clock()
        more = True
        while more and not self.dismissed:
            if self._unacknowledged is None:
                self._sequence += 1
                report = native.ReportRequest(member_id=self.member_id, sequence=self._sequence)
                report.batch.clock_offset_ns = self.clock_offset_ns
                more = self._fill(report)
                self._unacknowledged = report
            # A report that fails is sent again after its backoff, and not after a pause.
            self.pause_seconds = 0.0
            try:
                with self.link.call(
                    api.ReportsStub, timeout=_CALL_SECONDS, repeat_if_shed=repeat_if_shed
                ) as collector:
                    # The stub is typed for betterproto's class, and its codec takes either.
                    reply = await collector.report(self._unacknowledged)  # type: ignore[arg-type]
                self.pause_seconds, self._answered_at = reply.pause_seconds, time.monotonic()
                self.alarm = reply.alarm or self.alarm
                self.growth = reply.growth or self.growth
            except errors.NotFoundError:
                self.dismissed = True
            except _REFUSALS:
                # It would be refused for ever, and block the rest.
                batch, self._unacknowledged = self._unacknowledged.batch, None
                self.refused_rows += len(batch.steps.number) + len(batch.spans.label)
                raise
            self._unacknowledged = None

    async def leave(
        self,
        exit_code: int,
        *,
        oom_killed: bool = False,
        wants_verdict: bool = False,
        seconds: float,
    ) -> api.Diagnosis | None:
        """Send the rest and the outcome. A collector that was there before is waited for."""

        async def keep_trying() -> api.Diagnosis | None:
            request = api.LeaveRequest(self.member_id, exit_code, oom_killed, wants_verdict)
            request.post_mortem = self.post_mortem
            # grpclib swallows a cancellation that meets a call's own deadline, so that of
            # `wait_for` may not end this loop.
            give_up_at = time.monotonic() + seconds
            while time.monotonic() < give_up_at:
                try:
                    await self.join()
                    # A report that is refused must not cost the run its outcome.
                    with suppress(*_REFUSALS):
                        await self.flush()
                    with self.link.call(api.ReportsStub) as collector:
                        return (await collector.leave(request)).verdict
                except errors.NotFoundError:
                    return None
                except errors.TrimtabError as error:
                    if isinstance(error, _REFUSALS) and request.post_mortem is not None:
                        request.post_mortem = None
                    elif not (self.joined and isinstance(error, errors.UnavailableError)):
                        raise
                await asyncio.sleep(jittered(_RETRY_SECONDS))
            raise asyncio.TimeoutError

        try:
            return await asyncio.wait_for(keep_trying(), seconds)
        except asyncio.TimeoutError:
            raise errors.UnavailableError(
                f"the collector did not answer within {seconds:g} s"
            ) from None

    async def _send_join(self) -> None:
        with self.link.call(api.ReportsStub, timeout=_CALL_SECONDS) as collector:
            joined = await collector.join(self._request)
        self.report_seconds = joined.report_seconds or math.inf
        if joined.run_id:
            self._request.job, self._request.run_id = joined.job, joined.run_id

    async def _set_clock(self) -> None:
        """As NTP does: the probe with the shortest round trip has the smallest error."""
        valid_seconds = seconds_between_clock_settings(self.pause_seconds)
        if self._clock_set_at and time.monotonic() - self._clock_set_at < valid_seconds:
            return
        probes = []
        with self.link.call(api.ReportsStub, timeout=_CALL_SECONDS) as collector:
            for _ in range(_CLOCK_PROBES):
                sent = time.perf_counter_ns()
                reply = await collector.get_time()
                received = time.perf_counter_ns()
                probes.append((received - sent, reply.unix_ns - (sent + received) // 2))
        round_trip, offset = min(probes)
        # A difference within the probe's own error says nothing, and on one machine, or with
        # good clocks, the offset that we have is the exact one.
        if abs(offset - self.clock_offset_ns) > round_trip // 2:
            self.clock_offset_ns = offset
        self._clock_set_at = time.monotonic()


def collector_link() -> Link:
    return Link(COLLECTOR, lambda: find_token("trainer"))


def recordable_command(command: Sequence[str]) -> list[str]:
    """Arguments can be any bytes and of any length, and a message's strings cannot.

    Secrets are masked, since the command reaches every reader of the events.
    """
    words: list[str] = []
    room = _MAX_COMMAND_CHARACTERS
    # The job's own thread may delete a variable meanwhile, which would break a plain copy.
    environment = {name: os.environ.get(name, "") for name in os.environ}
    for word in Masker(secrets_in(command, environment)).command(command):
        if len(word) >= room:
            return [*words, "..."]
        words.append(word.encode(errors="backslashreplace").decode())
        room -= len(word) + 1
    return words
