"""How the collector shares its one core among many jobs.

With few members it is *quiet*, and nothing here holds anything up. With many it is *busy*: members
that have no news are asked to pause between reports, and reports are served in waves.
"""

import asyncio
import math
import time

from trimtab_collector.jobs.members import Members
from trimtab_core.rpc.pacing import USUAL_REPORT_SECONDS
from trimtab_runtime.telemetry import meter

COUNT_SECONDS = 5
# With the silence that is allowed after it, a longer pause would hide a hang for over a minute.
_LONGEST_PAUSE_SECONDS = 30.0
_WAVE_SECONDS = 0.2
# A report is on time once this share of its pause has passed.
_EARLIEST = 0.9
_MAX_EXPECTED = 200_000
# Work that can wait does so while the process uses more than this share of a core.
_CORE_SHARE = 0.75
_LONGEST_WAIT_SECONDS = 1.0


def pause_for(members: int, reports_per_second: float, hang_after_seconds: float) -> float:
    """The pause that keeps so many members within the rate; 0 if their usual pace does."""
    pause = min(members / reports_per_second, hang_after_seconds, _LONGEST_PAUSE_SECONDS)
    return pause if pause > USUAL_REPORT_SECONDS else 0.0


class Load:
    """Every replica counts the same stored members, so all of them ask for the same pause."""

    def __init__(self, members: Members, reports_per_second: float, hang_after: float) -> None:
        self.pause_seconds = 0.0
        self._members = members
        self._limits = reports_per_second, hang_after
        self._expected: dict[str, float] = {}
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

    async def count_members(self) -> None:
        count = await self._members.count_running()
        pause = pause_for(count, *self._limits)
        if pause and len(self._expected) < 0.9 * count:
            # We have just started or turned busy, and any of them may be due.
            self._expected = dict.fromkeys(await self._members.running_ids(), 0.0) | self._expected
        self._gauge.add(pause - self.pause_seconds)
        self.pause_seconds = pause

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
