"""The destinations at which teams are told of incidents."""

from collections.abc import Iterable

from trimtab._client.base import AsyncBase
from trimtab_core.errors import UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.collector import v1 as api

# The collector waits 30 s for a destination, and may first have to load Apprise.
_PATIENCE_SECONDS = 60


class AsyncNotifications(AsyncBase):
    async def add_destination(
        self,
        name: str,
        url: str,
        *,
        kinds: Iterable[str] = (),
        all_namespaces: bool = False,
        replace: bool = False,
    ) -> api.Destination:
        """Tell `url` of the incidents in the namespace of `name`: of these kinds, or of all."""
        chosen = [kinds] if isinstance(kinds, str) else list(kinds)
        request = api.AddDestinationRequest(name, url, chosen, all_namespaces, replace)
        with self._links[COLLECTOR].call(api.NotificationsStub, timeout=_PATIENCE_SECONDS) as stub:
            return await stub.add_destination(request)

    async def destinations(self) -> list[api.Destination]:
        """Each with its last delivery and its last error, and without its URL."""
        with self._links[COLLECTOR].call(api.NotificationsStub) as stub:
            return (await stub.list_destinations(api.ListDestinationsRequest())).destinations

    async def test_destination(self, name: str) -> None:
        """Send it one message now. Raises `UnavailableError` if it does not take that."""
        with self._links[COLLECTOR].call(api.NotificationsStub, timeout=_PATIENCE_SECONDS) as stub:
            reply = await stub.test_destination(api.DestinationRequest(name))
        if reply.error:
            raise UnavailableError(f"{name} did not take the message: {reply.error}")

    async def remove_destination(self, name: str) -> api.Destination:
        """The messages that wait for it are dropped."""
        with self._links[COLLECTOR].call(api.NotificationsStub) as stub:
            return await stub.remove_destination(api.DestinationRequest(name))
