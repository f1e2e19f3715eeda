"""How the collector shares its one core among many jobs.

With few members it is *quiet*, and nothing here holds anything up. With many it is *busy*: members
that have no news are asked to pause between reports, and reports are served in waves. When it
cannot serve reports in time it is *overloaded*, and then no member's silence counts against it.
"""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from trimtab_collector.jobs.heartbeat import SILENT_AFTER
from trimtab_collector.jobs.members import Members
from trimtab_core.rpc.pacing import LONGEST_BACKOFF_SECONDS, USUAL_REPORT_SECONDS
from trimtab_runtime.telemetry import meter

COUNT_SECONDS = 5
# With the silence that is allowed after it, a longer pause would hide a hang for over a minute.
_LONGEST_PAUSE_SECONDS = 30.0
_WAVE_SECONDS = 0.2
# A report is on time once this share of its pause has passed.
_EARLIEST = 0.9
_MAX_EXPECTED = 200_000
_MAX_REFUSED = 50_000
# Work that can wait does so while the process uses more than this share of a core.
_CORE_SHARE = 0.6
_LONGEST_WAIT_SECONDS = 1.0
# It also waits, and for longer, while reports are slow, since it competes with them for MongoDB.
_SLOW_REPORT_SECONDS = 1.0
_LONGEST_WAIT_FOR_REPORTS_SECONDS = 10.0


def pause_for(members: int, reports_per_second: float, hang_after_seconds: float) -> float:
    """The pause that keeps so many members within the rate; 0 if their usual pace does."""
    pause = min(members / reports_per_second, hang_after_seconds, _LONGEST_PAUSE_SECONDS)
    return pause if pause > USUAL_REPORT_SECONDS else 0.0


class Load:
    """Every replica counts the same stored members, so all of them ask for the same pause."""

    def __init__(self, members: Members, reports_per_second: float, hang_after: float) -> None:
        self.pause_seconds = self.launcher_pause_seconds = 0.0
        self._members = members
        self._limits = reports_per_second, hang_after
        self._expected: dict[str, float] = {}
        self._refused: dict[str, Callable[[str], bool]] = {}
        self._counted_at = self._slow_until = -math.inf
        self._wave: asyncio.Event | None = None
        # CPU seconds that were used beyond the share, as of these readings of the two clocks.
        self._overuse = 0.0
        self._clocks = time.process_time(), time.monotonic()
        self._gauge = meter.create_up_down_counter(
            "trimtab_report_pause_seconds", description="The pause asked of members without news."
        )

    @property
    def is_busy(self) -> bool:
        return self.pause_seconds > 0

    @property
    def all_excused_until(self) -> datetime:
        """No member's silence begins before this."""
        self._notice_a_gap(self.pause_seconds)
        return self._members.all_excused_until

    @property
    def can_hear(self) -> bool:
        """Whether every member that we may have turned away has had the time to come back."""
        return self.all_excused_until + SILENT_AFTER < datetime.now(UTC)

    def note_report(self, took_seconds: float) -> None:
        if self.is_busy and took_seconds > _SLOW_REPORT_SECONDS:
            self._slow_until = time.monotonic() + 2 * _SLOW_REPORT_SECONDS

    def note_overload(self) -> None:
        self._members.excuse_all(LONGEST_BACKOFF_SECONDS)

    def note_refusal(self, member_id: str, may_speak_for: Callable[[str], bool]) -> None:
        """Excuses one member alone, so that a team's flood hides no other team's hang."""
        if len(self._refused) < _MAX_REFUSED and member_id.isascii() and len(member_id) <= 256:
            self._refused[member_id] = may_speak_for

    def _notice_a_gap(self, pause: float) -> None:
        """A late count means a restart, a freeze or an outage, from which members back off."""
        if pause and time.monotonic() - self._counted_at > 3 * COUNT_SECONDS:
            self._members.excuse_all(min(2 * pause, LONGEST_BACKOFF_SECONDS))

    async def count_members(self) -> None:
        if refused := self._refused:
            self._refused = {}
            await self._members.excuse(refused, LONGEST_BACKOFF_SECONDS)
        await self._members.share_excuse()
        count = await self._members.count_running()
        pause = pause_for(count, *self._limits)
        self._notice_a_gap(pause)
        self._counted_at = time.monotonic()
        if pause and len(self._expected) < 0.9 * count:
            # We have just started or turned busy, and any of them may be due.
            self._expected = dict.fromkeys(await self._members.running_ids(), 0.0) | self._expected
        self._gauge.add(pause - self.pause_seconds)
        self.pause_seconds = pause
        # A rank's silence is the sign of a hang, and its launcher's is not, so that may be longer.
        self.launcher_pause_seconds = min(count / self._limits[0], 2 * pause)

    def expect(self, member_id: str, pause_seconds: float) -> None:
        """Notes when a member's next report is due. Without a pause, that is at its quickest."""
        if len(self._expected) >= _MAX_EXPECTED or not self.is_busy:
            self._expected.clear()
        self._expected[member_id] = time.monotonic() + _EARLIEST * max(pause_seconds, 1)

    def is_due(self, member_id: str) -> bool:
        """Whether a member's report comes when it was asked for, and so is no part of a flood."""
        if time.monotonic() < self._expected.get(member_id, math.inf):
            return False
        self.expect(member_id, 0)
        return True

    async def next_wave(self) -> None:
        """Reports that go on together share each query and commit, which are most of their cost."""
        if self._wave is None or self._wave.is_set():
            self._wave = asyncio.Event()
            asyncio.get_running_loop().call_later(_WAVE_SECONDS, self._wave.set)
        await self._wave.wait()

    async def spare_time(self) -> None:
        """Await this before each piece of work that can wait. The wait is bounded."""
        give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_REPORTS_SECONDS
        while (seconds := min(self._slow_until, give_up_at) - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(seconds)
        for _ in range(round(_LONGEST_WAIT_SECONDS / _WAVE_SECONDS)):
            if self._read_overuse() <= 0:
                return
            await asyncio.sleep(_WAVE_SECONDS)

    def _read_overuse(self) -> float:
        before, self._clocks = self._clocks, (time.process_time(), time.monotonic())
        used, passed = (now - then for now, then in zip(self._clocks, before, strict=True))
        overuse = self._overuse + used - _CORE_SHARE * passed
        self._overuse = min(max(-_WAVE_SECONDS, overuse), _LONGEST_WAIT_SECONDS)
        return self._overuse
