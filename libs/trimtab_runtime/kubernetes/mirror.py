"""A copy of a kind's objects that is kept current: list, watch, and list again when need be."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from trimtab_core.errors import NotFoundError
from trimtab_runtime.kubernetes.client import ExpiredError, Kubernetes
from trimtab_runtime.kubernetes.kinds import Key, Kind, Object, key_of

log = logging.getLogger(__name__)

# Gets the object as it was and as it is. None stands for an object that does not exist.
OnChange = Callable[[Object | None, Object | None], Awaitable[None]]

_ABSENT_KIND_SECONDS = 5.0
_RECONNECT_SECONDS = 0.2


class Mirror:
    """`on_change` hears of one change at a time, with `objects` already changed.

    States in between may be skipped, but never an object's end, and a name that is used again is
    a deletion and then a creation. If `on_change` raises, so does `run`, and the next `run` tells
    of that change again. `trim` cuts an object down to what is worth keeping, which must include
    the namespace, name and uid.
    """

    def __init__(
        self,
        kubernetes: Kubernetes,
        kind: Kind,
        on_change: OnChange,
        *,
        namespace: str = "",
        labels: str = "",
        fields: str = "",
        trim: Callable[[Object], Object] = lambda found: found,
    ) -> None:
        self.kind = kind
        self.objects: dict[Key, Object] = {}
        # Set once `on_change` has heard of a whole list, which is empty for an unknown kind.
        self.synced = asyncio.Event()
        self._kubernetes = kubernetes
        self._on_change = on_change
        self._namespace = namespace
        self._selectors = {"labels": labels, "fields": fields}
        self._trim = trim

    async def run(self) -> None:
        """Never returns. An outage is raised, so run this under `keep_trying` or the like."""
        try:
            while True:
                try:
                    await self._watch(await self._list())
                except ExpiredError:
                    log.info("the watch of %s has expired; listing again", self.kind.plural)
                    await asyncio.sleep(_RECONNECT_SECONDS)
        finally:
            self.synced.clear()

    async def _list(self) -> str:
        """List until the cluster has the kind, and return the version to watch from."""
        while True:
            listed: dict[Key, Object] = {}
            version = ""
            pages = self._kubernetes.pages(self.kind, self._namespace, **self._selectors)
            try:
                async for objects, listed_at in pages:
                    listed |= {key_of(found): self._kept(found) for found in objects}
                    version = listed_at
            except NotFoundError:
                listed, version = {}, ""
            for key in self.objects.keys() - listed.keys():
                await self._change(key, None)
            for key, found in listed.items():
                await self._change(key, found)
            self.synced.set()
            if version:
                return version
            await asyncio.sleep(_ABSENT_KIND_SECONDS)

    async def _watch(self, version: str) -> None:
        """Follow the changes after `version`. Returns only if the kind is removed."""
        while True:
            events = self._kubernetes.watch(
                self.kind, self._namespace, after=version, **self._selectors
            )
            async with aclosing(events):
                while True:
                    try:
                        event, found = await anext(events)
                    except StopAsyncIteration:
                        break
                    except NotFoundError:
                        return
                    version = found["metadata"]["resourceVersion"]
                    await self._hear(event, found)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _hear(self, event: str, found: Object) -> None:
        if event != "BOOKMARK":
            # A deletion carries the object's last state, which may be news too.
            await self._change(key_of(found), self._kept(found))
        if event == "DELETED":
            await self._change(key_of(found), None)

    def _kept(self, found: Object) -> Object:
        found["metadata"].pop("managedFields", None)
        return self._trim(found)

    async def _change(self, key: Key, new: Object | None) -> None:
        old = self.objects.get(key)
        if old and new and old["metadata"]["uid"] != new["metadata"]["uid"]:
            await self._change(key, None)
            old = None
        if old == new:
            return
        self._put(key, new)
        try:
            await self._on_change(old, new)
        except BaseException:
            self._put(key, old)
            raise

    def _put(self, key: Key, found: Object | None) -> None:
        if found is None:
            del self.objects[key]
        else:
            self.objects[key] = found
