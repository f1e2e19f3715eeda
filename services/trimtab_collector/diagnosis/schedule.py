"""Decides which run is reviewed when.

A quiet collector reviews each run as soon as it is due or asked for. A busy one does so only for a
run that may hang, and takes the others in its spare time.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

from trimtab_collector.diagnosis.statuses import RankStatuses
from trimtab_collector.diagnosis.store import DiagnosisStore, key_of
from trimtab_collector.jobs.load import Load
from trimtab_runtime.tasks import wait_for_signal

_REVIEWS_AT_ONCE = 8
# Lets the reports of a job's other ranks arrive, which would each ask for the same review.
_GATHER_SECONDS = 0.03
# A review reads every rank. Without a rest, a thousand that leave one by one would each cause one.
_REST_FACTOR = 4
_LONGEST_REST_SECONDS = 0.5
# Ranks need this long to find us again, and must not be taken for silent meanwhile.
_BACK_FOR_SECONDS = 15.0
_SILENCES_SECONDS = 2.0
# A standstill is reviewed again once it has grown by this share, or after these seconds.
_GROWTH = 0.1
_RAREST_LOOK_SECONDS = 60.0
_MAX_REMEMBERED = 50_000

_Review = Callable[[str], Awaitable[None]]


class Schedule:
    """Runs are named by their `key_of`. Whatever a restart forgets here is still stored as due."""

    def __init__(
        self, states: DiagnosisStore, statuses: RankStatuses, load: Load, hang_after: timedelta
    ) -> None:
        self._states, self._statuses, self._load = states, statuses, load
        self._hang_after = hang_after
        self._urgent: set[str] = set()
        # In the order of their asking.
        self._asked: dict[str, None] = {}
        self._not_before: dict[str, float] = {}
        self._has_work = asyncio.Event()
        self._listening_since = time.monotonic()

    @property
    def can_hear(self) -> bool:
        """Whether we have listened for so long that a member's silence is its own."""
        listened = time.monotonic() - self._listening_since
        return self._load.can_hear and listened > _BACK_FOR_SECONDS + self._load.pause_seconds

    def now(self, key: str) -> None:
        self._urgent.add(key)
        self._has_work.set()

    def soon(self, key: str) -> None:
        if not self._load.is_busy:
            self.now(key)
        elif len(self._asked) < _MAX_REMEMBERED:
            self._asked[key] = None

    def note_standstill(self, key: str, seconds: float) -> None:
        """Has a run reviewed that has stood still for so long that it may hang."""
        now = time.monotonic()
        if seconds >= self._hang_after.total_seconds() and now >= self._not_before.get(key, 0):
            if len(self._not_before) >= _MAX_REMEMBERED:
                self._not_before.clear()
            self._not_before[key] = now + min(_GROWTH * seconds, _RAREST_LOOK_SECONDS)
            self.now(key)

    async def find_silences(self) -> None:
        while True:
            for attempt, seconds in (await self._statuses.silences(self._hang_after)).items():
                self.note_standstill(key_of(*attempt), seconds)
            await asyncio.sleep(_SILENCES_SECONDS)

    async def run_promptly(self, review: _Review) -> None:
        self._listening_since = time.monotonic()
        slots = asyncio.Semaphore(_REVIEWS_AT_ONCE)
        # Each in a task of its own, so that a large job's analysis holds up no other job's.
        under_way: dict[str, asyncio.Task[None]] = {}

        async def review_and_rest(key: str) -> None:
            async with slots:
                started = time.monotonic()
                await review(key)
            took = time.monotonic() - started
            await asyncio.sleep(min(_REST_FACTOR * took, _LONGEST_REST_SECONDS))
            del under_way[key]
            if key in self._urgent:
                self._has_work.set()

        try:
            while True:
                waiting_since = time.monotonic()
                await wait_for_signal(self._has_work, 1)
                await asyncio.sleep(_GATHER_SECONDS)
                begun = set(under_way)
                # Asked even when busy, since this is where an outage of the store shows.
                due = set(await self._states.due(limit=1 if self._load.is_busy else None)) - begun
                if time.monotonic() - waiting_since > _BACK_FOR_SECONDS / 3:
                    self._listening_since = time.monotonic()
                for key in (self._urgent | (set() if self._load.is_busy else due)) - set(under_way):
                    self._urgent.discard(key)
                    under_way[key] = asyncio.create_task(review_and_rest(key), name="review")
        finally:
            for task in under_way.values():
                task.cancel()

    async def run_in_spare_time(self, review: _Review) -> None:
        """Takes turns among runs that await a trace, those asked for, and those longest due."""
        tracing: list[str] = []
        due: list[str] = []
        while True:
            is_busy = self._load.is_busy
            tracing = (tracing or await self._states.due(is_tracing=True)) if is_busy else []
            due = (due or await self._states.due()) if is_busy else []
            # The newest first, so that a burst of starts does not hold up every later job's.
            asked = [self._asked.popitem()[0] for _ in range(min(2, len(self._asked)))]
            turn = dict.fromkeys([*tracing[:2], *asked, *due[:1]])
            del tracing[:2], due[:1]
            for key in turn:
                await self._load.spare_time()
                await review(key)
            if not turn:
                await asyncio.sleep(1)
