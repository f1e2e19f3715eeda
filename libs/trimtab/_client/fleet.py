"""What jobs held, used and wasted."""

from trimtab._client.base import AsyncBase
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api


class AsyncFleet(AsyncBase):
    async def fleet(
        self,
        *,
        since_seconds: float = 7 * 86400,
        by: str = "namespace",
        namespace: str = "",
        limit: int | None = None,
        gpu_price: float | str = "",
        core_price: float | str = "",
    ) -> api.FleetReport:
        """Hours by "namespace", "job", "host" or "cause", suspect hosts, and what to mend first.

        Past `limit` rows, the last adds up the rest. A price is for an hour, and takes the place
        of the collector's: 2.5, or by host, "h100-*=4,2.5".
        """
        prices = str(gpu_price), str(core_price)
        request = api.GetFleetRequest(since_seconds, by, namespace, limit or 0, *prices)
        with self._links[COLLECTOR].call(api.FleetStub, timeout=300) as collector:
            return await collector.get_fleet(request)
