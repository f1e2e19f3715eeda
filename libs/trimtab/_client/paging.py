"""Reads a list that a service gives a page at a time."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar


class _PageRequest(Protocol):
    page_token: str


class _PageReply(Protocol):
    next_page_token: str


_Request = TypeVar("_Request", bound=_PageRequest)
_Reply = TypeVar("_Reply", bound=_PageReply)
_Item = TypeVar("_Item")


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
