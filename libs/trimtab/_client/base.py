"""The connections behind a client, and the reading of a list that comes in pages."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeVar

from trimtab_core.errors import InvalidInputError
from trimtab_core.rpc.discovery import SERVICES, find_token, split_address
from trimtab_core.rpc.link import Link
from trimtab_core.tls import Tls

_Async = TypeVar("_Async", bound="AsyncBase")
_Request = TypeVar("_Request", bound="_PageRequest")
_Reply = TypeVar("_Reply", bound="_PageReply")
_Item = TypeVar("_Item")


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
                headers=self._headers,
            )
            for service in SERVICES
        }

    def _headers(self) -> Mapping[str, str]:
        """Further headers for the call that is about to be made."""
        return {}

    async def close(self) -> None:
        for link in self._links.values():
            link.close()

    async def __aenter__(self: _Async) -> _Async:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _PageRequest(Protocol):
    page_token: str


class _PageReply(Protocol):
    next_page_token: str


async def read_pages(
    call: Callable[[_Request], Awaitable[_Reply]],
    request: _Request,
    items_of: Callable[[_Reply], list[_Item]],
    limit: int | None = None,
) -> list[_Item]:
    """Every item, or the first `limit`."""
    found: list[_Item] = []
    while True:
        page = await call(request)
        found += items_of(page)
        if not page.next_page_token or (limit is not None and len(found) >= limit):
            return found[:limit]
        request.page_token = page.next_page_token
