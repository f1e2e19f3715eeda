"""Keeps one team's flood from slowing another team.

A service is one event loop, so a call is slow when many others are being served beside it. While
several teams call, each therefore has a window: how many of its calls are served at once. When the
loop runs late, the window of the team that asks for the most shrinks, and otherwise windows grow.
Calls past the window wait, which costs nothing, and are refused if they wait long. A team that has
the service to itself has no window, so nothing is held back that would slow nobody.

A loop that is on time can still be slow, since MongoDB's driver works in threads, which wait for
the interpreter lock while the loop is busy. So a team with a backlog also pauses while a call of a
team that asks for little is being served.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from trimtab_core.access.roles import Role
from trimtab_core.errors import OverloadedError
from trimtab_runtime.access import Identity
from trimtab_runtime.telemetry import meter

_refused = meter.create_counter("trimtab_team_shed", description="Calls refused as a team's flood.")

_TICK_SECONDS = 0.01
# The loop is overloaded when a tick comes this late.
_LATE_SECONDS = 0.004
# Windows grow quickly while the process uses less of a core than this, and slowly otherwise.
_IDLE_SHARE = 0.3
_URGENT_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 0.25
# A team still counts as present for this long after a call, which covers the pause between reports.
_PRESENT_SECONDS = 45.0
# No call is refused sooner than this, and the longest queue is refused within about five seconds.
_WAIT_SECONDS = 1.0
_TICKS_TO_REFUSE_ALL = 400
# An older call is taken to be waiting for something else, and leaves the window.
_CALL_SECONDS = 1.0
_STREAM_SECONDS = 0.25
_FIRST_WINDOW = 16
# A team with no more calls than this is not the cause of an overload.
_FEW_CALLS = 4
# A team leaves one part of a room free for every so many parts that it holds.
_PARTS_HELD = 7


def team_of(caller: Identity) -> str | None:
    """Tokens for the same namespaces are one team, and a token for all is a team of its own.

    An admin, such as a service that calls another, is in no team and is never held back.
    """
    if caller.role is Role.ADMIN:
        return None
    return ",".join(sorted(caller.namespaces or caller.own)) or f"/{caller.name}"


def _refusal(team: str | None, reason: str) -> OverloadedError:
    _refused.add(1, {"team": (team or "/admin").removeprefix("/")})
    return OverloadedError(reason)


class Room:
    """Something of which a service has a fixed amount, and of which no team may take the last."""

    def __init__(self, size: float, reason: str) -> None:
        self._free = size
        self._reason = reason
        self._held: Counter[str | None] = Counter()

    @contextmanager
    def holding(self, team: str | None, amount: int = 1) -> Iterator[None]:
        """An admin, whose team is None, may take all that is free."""
        kept_free = 0 if team is None else self._held[team] // _PARTS_HELD
        if amount + kept_free > self._free:
            raise _refusal(team, self._reason)
        self._free -= amount
        self._held[team] += amount
        try:
            yield
        finally:
            self._free += amount
            self._held[team] -= amount
            if not self._held[team]:
                del self._held[team]


@dataclass(eq=False)
class _Call:
    seconds_in_window: float
    give_up_at: float
    # Set when the call may go on, or has waited in vain.
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    is_served: bool = False


@dataclass
class _Team:
    window: int = _FIRST_WINDOW
    # When each call in the window leaves it, if it has not ended by then.
    served: dict[_Call, float] = field(default_factory=dict)
    waiting: deque[_Call] = field(default_factory=deque)

    @property
    def demand(self) -> int:
        return len(self.served) + len(self.waiting)

    def let_in(self, now: float) -> None:
        while self.waiting and len(self.served) < self.window:
            call = self.waiting.popleft()
            if not call.decided.is_set():
                call.is_served = True
                self.served[call] = now + call.seconds_in_window
                call.decided.set()

    def refuse_some(self, now: float) -> None:
        """Only a few at a time, since a flood answers each refusal with a new call at once."""
        refusals = 1 + len(self.waiting) // _TICKS_TO_REFUSE_ALL
        while refusals and self.waiting and self.waiting[0].give_up_at <= now:
            call = self.waiting.popleft()
            refusals -= not call.decided.is_set()
            call.decided.set()


class Fairness:
    def __init__(self) -> None:
        self._teams: dict[str, _Team] = {}
        self._last_team, self._last_call_at = "", -math.inf
        self._shared_until = -math.inf
        self._is_ticking = False
        # The calls of teams that ask for little, each with the time until which it goes first.
        self._urgent: dict[_Call, float] = {}
        # Pauses spend this, and the time between them earns it, so they take half the time at most.
        self._pause_credit = _LONGEST_PAUSE_SECONDS

    @asynccontextmanager
    async def turn(self, name: str | None, *, is_stream: bool = False) -> AsyncIterator[None]:
        """Wait until the team's call may be served. An admin, whose team is None, never waits."""
        now = time.monotonic()
        if name is None or not self._is_shared(name, now):
            yield
            return
        team = self._teams.setdefault(name, _Team())
        call = _Call(_STREAM_SECONDS if is_stream else _CALL_SECONDS, now + _WAIT_SECONDS)
        team.waiting.append(call)
        if team.demand <= _FEW_CALLS:
            self._urgent[call] = now + _URGENT_SECONDS
        self._let_in(team, now)
        if not self._is_ticking:
            self._tick_soon()
        try:
            await call.decided.wait()
            if not call.is_served:
                raise _refusal(
                    name,
                    "the service is busy, and your team has more calls under way than the others; "
                    "slow down and try again",
                )
            yield
        finally:
            self._end_turn(team, call)

    def _end_turn(self, team: _Team, call: _Call) -> None:
        # A caller that has left while it waited must not be let in.
        call.decided.set()
        team.served.pop(call, None)
        self._urgent.pop(call, None)
        self._let_in(team, time.monotonic())

    def _is_shared(self, name: str, now: float) -> bool:
        """Notes a team's call, and says whether another team is present."""
        if name != self._last_team:
            self._shared_until = self._last_call_at + _PRESENT_SECONDS
        self._last_team, self._last_call_at = name, now
        return now < self._shared_until

    def _let_in(self, team: _Team, now: float) -> None:
        if not self._must_give_way(team):
            team.let_in(now)

    def _must_give_way(self, team: _Team) -> bool:
        return bool(self._urgent) and self._pause_credit > 0 and team.demand > _FIRST_WINDOW

    def _tick_soon(self) -> None:
        self._is_ticking = True
        since = time.monotonic(), time.process_time()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, *since)

    def _tick(self, since: float, cpu_since: float) -> None:
        now = time.monotonic()
        is_late = now - since > _TICK_SECONDS + _LATE_SECONDS
        is_idle = time.process_time() - cpu_since < _IDLE_SHARE * (now - since)
        was_paused = any(map(self._must_give_way, self._teams.values()))
        earned = (now - since) * (-1 if was_paused else 1)
        self._pause_credit = min(self._pause_credit + earned, _LONGEST_PAUSE_SECONDS)
        self._urgent = {call: until for call, until in self._urgent.items() if until > now}
        most = max(team.demand for team in self._teams.values())
        for team in self._teams.values():
            team.served = {call: until for call, until in team.served.items() if until > now}
            if team.demand <= _FEW_CALLS:
                team.window = max(team.window, _FEW_CALLS)
            # Of several floods all give way, and a team that asks for far less than one does not.
            elif is_late and _PARTS_HELD * team.demand >= most:
                team.window = max(1, team.window * 3 // 4)
            elif team.waiting and not was_paused:
                team.window += 1 + is_idle * team.window // 8
            # An unused window would let the next burst in all at once.
            team.window = min(team.window, len(team.served) + _FIRST_WINDOW)
            if not self._must_give_way(team):
                team.let_in(now)
                team.refuse_some(now)
        self._teams = {name: team for name, team in self._teams.items() if team.demand}
        self._is_ticking = False
        if self._teams:
            self._tick_soon()
