"""Keeps what a service stores within its bounds, and says how near to them it is."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from trimtab_protos.trimtab.operations.v1 import BoundedUse
from trimtab_runtime.delivery.bus import STREAM, Bus
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.settings import ServiceSettings
from trimtab_runtime.store import Store
from trimtab_runtime.store.bounds import Bound

_CHECK_SECONDS = 5.0


@dataclass(frozen=True)
class Disk:
    settings: ServiceSettings
    store: Store
    bus: Bus
    relay: Relay

    async def trim_bulk_forever(self) -> None:
        while True:
            for bound in self._bulk:
                if await bound.is_exceeded():
                    await bound.trim()
            await asyncio.sleep(_CHECK_SECONDS)

    async def trim_events_forever(self) -> None:
        """Apart from the bulk, which must be trimmed in an outage of NATS too."""
        await self.bus.ever_connected.wait()
        while True:
            await self.relay.trim(self.settings.max_events_size)
            await asyncio.sleep(_CHECK_SECONDS)

    async def uses(self, *, by_namespace: bool = False) -> list[BoundedUse]:
        """The stream comes last, and is left out while NATS is away."""
        uses = [
            BoundedUse(
                bound.collection.name,
                await bound.collection.size(),
                bound.max_bytes,
                await bound.sizes() if by_namespace else {},
            )
            for bound in (*self._bulk, self.relay.bound(self.settings.max_events_size))
        ]
        if self.bus.stream_bytes is not None and self.bus.connected:
            uses.append(BoundedUse(STREAM, self.bus.stream_bytes, self.settings.max_events_size))
        return uses

    async def gauges(self) -> Iterable[Metric]:
        used = GaugeMetricFamily("trimtab_store_bytes", "What is stored.", labels=["name"])
        bounds = GaugeMetricFamily("trimtab_store_max_bytes", "Its bound.", labels=["name"])
        for use in await self.uses():
            used.add_metric([use.name], use.used_bytes)
            bounds.add_metric([use.name], use.max_bytes)
        return used, bounds

    @property
    def _bulk(self) -> list[Bound]:
        """Default bounds come on top of what was stored without any, so an upgrade loses none."""
        is_chosen = "max_bulk_size" in self.settings.model_fields_set
        inherited = {} if is_chosen else self.store.inherited_bytes
        return [
            Bound(each, bulk, self.settings.max_bulk_size, inherited.get(each.name, 0))
            for each, bulk in self.store.bulk
        ]
