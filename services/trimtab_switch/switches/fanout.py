"""Hands each change to this replica's subscribers, so that a stalled one delays nobody."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from trimtab_core.errors import LimitExceededError
from trimtab_protos.trimtab.switch.v1 import SwitchState

_MAX_BACKLOG = 1000


class Update:
    """One state, which each API encodes only once, however many subscribers it has."""

    def __init__(self, state: SwitchState) -> None:
        self.state = state
        self._encoded: dict[object, bytes] = {}

    def encoded(self, encode: Callable[[SwitchState], bytes]) -> bytes:
        if encode not in self._encoded:
            self._encoded[encode] = encode(self.state)
        return self._encoded[encode]


class Subscription:
    def __init__(self, first: SwitchState) -> None:
        self.revision = first.revision
        self._backlog = deque([Update(first)])
        self._wake = asyncio.Event()
        self._ended = self._overflowed = False

    def offer(self, update: Update) -> None:
        if update.state.revision <= self.revision:
            return
        self.revision = update.state.revision
        self._overflowed |= len(self._backlog) >= _MAX_BACKLOG
        if not self._overflowed:
            self._backlog.append(update)
            self._wake.set()

    def end(self) -> None:
        self._ended = True
        self._wake.set()

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Update:
        while not self._backlog:
            if self._overflowed:
                raise LimitExceededError(
                    f"this subscriber fell {_MAX_BACKLOG} changes behind; subscribe again"
                )
            if self._ended:
                raise StopAsyncIteration
            self._wake.clear()
            await self._wake.wait()
        return self._backlog.popleft()


class Fanout:
    def __init__(self) -> None:
        self._subscriptions: dict[str, set[Subscription]] = {}

    @property
    def job_uids(self) -> list[str]:
        return list(self._subscriptions)

    def oldest_revision(self, job_uid: str) -> int | None:
        """The revision that the job's least informed subscriber has; None without any."""
        return min((s.revision for s in self._subscriptions.get(job_uid, ())), default=None)

    @contextmanager
    def subscribe(self, first: SwitchState) -> Iterator[Subscription]:
        subscription = Subscription(first)
        others = self._subscriptions.setdefault(first.job_uid, set())
        others.add(subscription)
        try:
            yield subscription
        finally:
            others.discard(subscription)
            if not others:
                del self._subscriptions[first.job_uid]

    def publish(self, job_uid: str, states: Sequence[SwitchState]) -> None:
        """`states` are in order. Each subscriber takes those that it has not had."""
        for update in map(Update, states):
            for subscription in self._subscriptions.get(job_uid, ()):
                subscription.offer(update)

    def end(self, job_uid: str) -> None:
        for subscription in self._subscriptions.get(job_uid, ()):
            subscription.end()
