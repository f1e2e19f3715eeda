"""The connections behind a client."""

from collections.abc import Mapping
from typing import TypeVar

from trimtab_core.errors import InvalidInputError
from trimtab_core.rpc.discovery import SERVICES, find_token, split_address
from trimtab_core.rpc.link import Link
from trimtab_core.tls import Tls

_Async = TypeVar("_Async", bound="AsyncBase")


class AsyncBase:
    def __init__(
        self,
        *,
        addresses: Mapping[str, str] | None = None,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        known = [service.short_name for service in SERVICES]
        fixed = {}
        for name, address in (addresses or {}).items():
            if name not in known:
                raise InvalidInputError(f"addresses: {name!r} is not one of {', '.join(known)}")
            fixed[name] = split_address(address, f"addresses[{name!r}]")
        self._links = {
            service: Link(
                service,
                lambda: token or find_token("admin"),
                address=fixed.get(service.short_name),
                tls=tls,
            )
            for service in SERVICES
        }

    async def close(self) -> None:
        for link in self._links.values():
            link.close()

    async def __aenter__(self: _Async) -> _Async:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
