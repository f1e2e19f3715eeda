"""The API that says what is running. Any number of callers share one read of the store."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar

from trimtab_collector.attribution.claims import Claims
from trimtab_collector.attribution.mappings import Link
from trimtab_collector.attribution.nodes import Nodes, is_address
from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.usage.runs import running_runs
from trimtab_collector.usage.trials import Trials
from trimtab_collector.usage.use import use_of
from trimtab_collector.usage.workloads import Workload, all_links
from trimtab_core.errors import UnavailableError
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller

_T = TypeVar("_T")
_FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class _Present:
    workloads: Sequence[Workload]
    nodes: Sequence[api.Node]
    use: api.Use


class LiveApi(api.LiveBase):
    """A replica keeps what it has read for a second, or for half the pause between reports."""

    def __init__(
        self,
        registry: Registry,
        trials: Trials,
        claims: Claims,
        nodes: Nodes,
        load: Load,
        idle_after: timedelta,
    ) -> None:
        self._registry = registry
        self._load = load
        self._trials = trials
        self._nodes = nodes
        self._idle_after = idle_after
        self._present = _Recent(self._read, load)
        self._claimed = _Recent(claims.links, load)
        self._is_open = False

    async def open(self) -> None:
        """Call once the store is ready. Until then an empty answer would be a false one."""
        self._is_open = True

    @allow(Access.VIEWER, scoped=True)
    async def get_use(self, message: api.GetUseRequest) -> api.Use:
        present, who = await self._now(), caller()
        if who.reaches_all:
            return present.use
        # A team sees the nodes that it runs on, and on them only its own use.
        own = [workload for workload in present.workloads if who.reaches(workload.name)]
        return use_of(own, (), datetime.now(UTC), self._idle_after)

    async def links(self) -> list[Link]:
        return all_links((await self._now()).workloads, await self._claimed.get())

    async def nodes(self, *, with_hosts: bool) -> list[api.Node]:
        """`with_hosts` adds the hosts of running jobs that nobody has added as nodes."""
        present = await self._now()
        known = {node.id for node in present.nodes}
        hosts = [
            api.Node(host.name, [host.name], capacity=host.capacity)
            for host in present.use.nodes
            if with_hosts and host.name not in known and is_address(host.name)
        ]
        return [*present.nodes, *hosts]

    async def _now(self) -> _Present:
        if not self._is_open:
            raise UnavailableError("the collector has not loaded its state yet; try again")
        return await self._present.get()

    async def _read(self) -> _Present:
        now = datetime.now(UTC)
        runs, trials, nodes = await asyncio.gather(
            running_runs(self._registry, self._load.all_excused_until),
            self._trials.running(now),
            self._nodes.present(),
        )
        workloads = [*runs, *trials]
        return _Present(workloads, nodes, use_of(workloads, nodes, now, self._idle_after))


class _Recent(Generic[_T]):
    """Caches the result of `read`."""

    def __init__(self, read: Callable[[], Awaitable[_T]], load: Load) -> None:
        self._read, self._load = read, load
        self._reading = asyncio.Lock()
        self._latest: tuple[float, _T] | None = None

    async def get(self) -> _T:
        stale_before = time.monotonic() - max(_FRESH_SECONDS, self._load.pause_seconds / 2)
        async with self._reading:
            if self._latest is None or self._latest[0] < stale_before:
                self._latest = time.monotonic(), await self._read()
            return self._latest[1]
