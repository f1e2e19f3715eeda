"""The Operations API, which every service serves."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from datetime import timedelta

from trimtab_core.errors import AccessDeniedError, InvalidInputError, OverloadedError
from trimtab_protos.trimtab.operations import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.delivery import replay
from trimtab_runtime.delivery.bus import Bus
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.events import subject_filter
from trimtab_runtime.fairness import team_of
from trimtab_runtime.store import Store
from trimtab_runtime.telemetry import VERSION

_LONGER_THAN_ANY_RETENTION_SECONDS = 4000 * 86400
# Unlike other streams, each of these keeps this process and NATS at work while nothing happens.
_FOLLOWERS_OF_A_TEAM = 100
_MOST_MERGED = 1000


class Operations(api.OperationsBase):
    def __init__(
        self,
        bus: Bus,
        dead_letters: DeadLetters,
        disk_uses: Callable[..., Awaitable[list[api.BoundedUse]]],
        store: Store,
    ) -> None:
        self._disk_uses = disk_uses
        self._followers: Counter[str | None] = Counter()
        self._store = store
        self._bus = bus
        self._dead_letters = dead_letters

    @allow(Access.VIEWER, "subject", scoped=True)
    async def follow_events(self, message: api.FollowEventsRequest) -> AsyncIterator[api.Event]:
        team = team_of(caller())
        if team is not None and self._followers[team] >= _FOLLOWERS_OF_A_TEAM:
            raise OverloadedError(
                f"your team already follows events {_FOLLOWERS_OF_A_TEAM} times; end some of those"
            )
        self._followers[team] += 1
        try:
            async with aclosing(self._follow(message, caller().namespaces)) as payloads:
                async for payload in payloads:
                    yield api.Event(json=payload.decode(errors="replace"))
        finally:
            self._followers -= Counter([team])

    @allow(Access.VIEWER, scoped=True)
    async def get_versions(self, message: api.GetVersionsRequest) -> api.Versions:
        return api.Versions(VERSION, await self._store.server_version(), self._bus.server_version)

    async def get_disk_use(self, message: api.GetDiskUseRequest) -> api.DiskUse:
        return api.DiskUse(await self._disk_uses(by_namespace=message.by_namespace))

    @allow(Access.VIEWER, scoped=True)
    async def list_dead_letters(
        self, message: api.ListDeadLettersRequest
    ) -> api.ListDeadLettersReply:
        return api.ListDeadLettersReply(await self._dead_letters.newest(caller().namespaces))

    def _follow(
        self, request: api.FollowEventsRequest, namespaces: frozenset[str] | None
    ) -> AsyncGenerator[bytes, None]:
        """Goes by the NATS subject, since nobody checks what an event says of itself."""
        if not request.since_seconds >= 0:
            raise InvalidInputError("since_seconds: must be 0 or more")
        if namespaces == frozenset():
            raise AccessDeniedError("you reach no namespace, so there is no event to follow")
        since = timedelta(seconds=min(request.since_seconds, _LONGER_THAN_ANY_RETENTION_SECONDS))
        stop, last = request.stop_at_end, request.last
        filters = {
            subject_filter(request.type, request.subject, namespace=namespace)
            for namespace in namespaces or [""]
        }
        if len(filters) == 1:
            return replay.follow(self._bus, filters.pop(), since, stop_at_end=stop, last=last)
        if last > _MOST_MERGED:
            raise InvalidInputError(f"last: with several namespaces, give {_MOST_MERGED} at most")
        return replay.follow_several(self._bus, filters, since, stop_at_end=stop, last=last)
