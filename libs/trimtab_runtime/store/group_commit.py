"""Lets concurrent writers share one commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from trimtab_core.errors import OverloadedError

_Write = TypeVar("_Write")
_Result = TypeVar("_Result")

_MAX_GROUP = 1000
_MAX_WAITING = 20_000


class GroupCommit(Generic[_Write, _Result]):
    """Writes that arrive during one commit go together in the next; a lone write never waits.

    `commit` returns an outcome for each write, and an outcome that is an exception is raised to
    that write's caller alone.
    """

    def __init__(
        self, commit: Callable[[list[_Write]], Awaitable[Sequence[_Result | Exception]]]
    ) -> None:
        self._commit = commit
        self._waiting: deque[tuple[_Write, asyncio.Future[_Result]]] = deque()
        self._committer: asyncio.Task[None] | None = None

    async def submit(self, write: _Write) -> _Result:
        if len(self._waiting) >= _MAX_WAITING:
            raise OverloadedError("too much is waiting for MongoDB; slow down and try again")
        done: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((write, done))
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit_all(), name="group commit")
        return await done

    async def _commit_all(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), _MAX_GROUP))]
            # A caller who has left will send its write again, and the old one must not follow it.
            if not (group := [each for each in taken if not each[1].cancelled()]):
                continue
            try:
                outcomes = await self._commit([write for write, _ in group])
            except Exception as error:
                outcomes = [error] * len(group)
            for (_, done), outcome in zip(group, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
