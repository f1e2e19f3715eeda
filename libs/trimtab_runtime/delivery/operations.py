"""The Operations API, which every service serves."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from datetime import timedelta

from trimtab_core.errors import InvalidInputError
from trimtab_protos.trimtab.operations import v1 as api
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.events import subject_filter

_LONGER_THAN_ANY_RETENTION = timedelta(days=4000)


class Operations(api.OperationsBase):
    def __init__(
        self,
        bus: Bus,
        dead_letters: DeadLetters,
        disk_uses: Callable[..., Awaitable[list[api.BoundedUse]]],
    ) -> None:
        self._disk_uses = disk_uses
        self._bus = bus
        self._dead_letters = dead_letters

    async def follow_events(self, message: api.FollowEventsRequest) -> AsyncIterator[api.Event]:
        if not message.since_seconds >= 0:
            raise InvalidInputError("since_seconds: must be 0 or more")
        seconds = min(message.since_seconds, _LONGER_THAN_ANY_RETENTION.total_seconds())
        payloads = self._bus.follow(
            subject_filter(message.type, message.subject),
            timedelta(seconds=seconds),
            stop_at_end=message.stop_at_end,
            last=message.last,
        )
        async with aclosing(payloads):
            async for payload in payloads:
                yield api.Event(json=payload.decode(errors="replace"))

    async def get_disk_use(self, message: api.GetDiskUseRequest) -> api.DiskUse:
        return api.DiskUse(await self._disk_uses(by_namespace=message.by_namespace))

    async def list_dead_letters(
        self, message: api.ListDeadLettersRequest
    ) -> api.ListDeadLettersReply:
        return api.ListDeadLettersReply(dead_letters=await self._dead_letters.newest())
