"""Lists that are searched and paged by one index, the most recent first.

A listed document carries every beginning of every word of its name. A search is then an equality,
which the index answers already in order, however many documents there are or match.
"""

import json
import re
from collections.abc import Iterable
from datetime import datetime

from trimtab_core.errors import InvalidInputError
from trimtab_runtime.store.collection import Collection, Document, Index

_ORDER = [("listed_at", -1), ("_id", 1)]
LISTING_INDEX = Index([("terms", 1), *_ORDER])
UNLISTED: Document = {"terms": []}

# Letters and digits are words apart, so that "70" finds llama70b.
_WORD = re.compile(r"\d+|[^\W\d_]+")
_LONGEST_TERM = 24
_MOST_WORDS = 20
_DEFAULT_PAGE = 25
_MAX_PAGE = 500


def at_most(wanted: int, most: int = _MAX_PAGE) -> int:
    """How many entries a request gets. 0 asks for the most."""
    return wanted if 0 < wanted < most else most


def listed(name: str, at: datetime | None, tags: Iterable[str] = ()) -> Document:
    """The fields that put a document in its collection's list."""
    beginnings = {word[:end] for word in _words(name) for end in range(1, len(word) + 1)}
    return {"terms": sorted({"", *beginnings, *map(_tag, tags)}), "listed_at": at}


async def search(
    collection: Collection,
    text: str,
    *,
    tags: Iterable[str] = (),
    within: Document | None = None,
    since: datetime | None = None,
    page_size: int = 0,
    page_token: str = "",
) -> tuple[list[Document], str]:
    """A page of the documents with all the words and tags, and the next page's token if any."""
    words = _words(text)[:_MOST_WORDS]
    if text.strip() and not words:
        return [], ""
    conditions: list[Document] = [{"terms": term} for term in [*words, *map(_tag, tags)] or [""]]
    if within:
        conditions.append(within)
    if since is not None:
        conditions.append({"listed_at": {"$gte": since}})
    if page_token:
        at, key = _parse_token(page_token)
        conditions += [
            {"listed_at": {"$lte": at}},
            {"$nor": [{"listed_at": at, "_id": {"$lte": key}}]},
        ]
    size = min(page_size, _MAX_PAGE) if page_size > 0 else _DEFAULT_PAGE
    found = await collection.find(
        {"$and": conditions}, fields={"terms": 0, "outbox": 0}, sort=_ORDER, limit=size + 1
    )
    if len(found) <= size:
        return found, ""
    last = found[size - 1]
    return found[:size], json.dumps([last["listed_at"].isoformat(), last["_id"]])


def _words(text: str) -> list[str]:
    return [word[:_LONGEST_TERM] for word in _WORD.findall(text.casefold())]


def _tag(tag: str) -> str:
    return f"is:{tag}"


def _parse_token(token: str) -> tuple[datetime, str]:
    try:
        at, key = json.loads(token)
        return datetime.fromisoformat(at), key.encode().decode()
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidInputError("page_token: give the previous reply's next_page_token") from None
