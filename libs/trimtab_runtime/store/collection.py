"""Reads and writes of one collection, with their events, formats and errors."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard
from weakref import WeakValueDictionary

import bson
import pymongo
from bson.errors import InvalidDocument
from bson.raw_bson import RawBSONDocument
from pymongo import InsertOne, ReturnDocument, UpdateOne, WriteConcern
from pymongo import errors as driver_errors

from trimtab_core.errors import InvalidInputError, LimitExceededError, UnavailableError
from trimtab_runtime.events import Event
from trimtab_runtime.store.group_commit import GroupCommit
from trimtab_runtime.telemetry import Timer

_timer = Timer("store", "MongoDB operations")

Document = dict[str, Any]
Query = Mapping[str, Any]
Sort = Sequence[tuple[str, int]]
# Takes a document in one format and returns it in the next.
Migration = Callable[[Document], Document | Awaitable[Document]]

_DUPLICATE_KEY = 11000
_IMMUTABLE_FIELD = 66
_INDEX_OPTIONS_CONFLICT = 85
# BadValue, FailedToParse, TypeMismatch and the like: our mistakes, which waiting will not cure.
_BAD_REQUEST_CODES = frozenset({2, 9, 14, 28, 40, 52, 56})
_TOO_LARGE_CODES = frozenset({10334, 17419, 17420})
_MAX_DOCUMENT_BYTES = 16 * 2**20
_TOO_LARGE = "a record may hold at most 16 MiB; send less"
_MAX_SHARED_KEY = 1024
_OUTBOX_POLL_SECONDS = 0.02
_SURVEY_SECONDS = 1800
_NO_SUCH_COLLECTION = 26
_Write = InsertOne[Any] | UpdateOne


@dataclass(frozen=True)
class Index:
    keys: Sort
    # Index only the documents that match.
    where: Query | None = None
    # Delete a document this long after the time in the index's one key.
    expire_seconds: float | None = None


@dataclass(frozen=True)
class Edit:
    """The top-level fields to set in a document, and the events that the change owes."""

    fields: Document
    events: Sequence[Event] = ()


class _Owner(Protocol):
    """What a collection needs of its store."""

    service_name: str
    healthy: bool
    events_saved: asyncio.Event


class Collection:
    """Every document gets a `format`. Events given to a write go into its `outbox` array."""

    def __init__(
        self,
        store: _Owner,
        driver: Any,
        indexes: Sequence[Index],
        migrations: Sequence[Migration],
        *,
        has_outbox: bool,
        journaled: bool,
    ) -> None:
        self.name: str = driver.name
        self.format = 1 + len(migrations)
        self.has_outbox = has_outbox
        self._store = store
        self._driver = self._unjournaled = driver
        self._journaled = journaled
        self.wait_for_copies("majority")
        self._indexes = indexes
        self._migrations = migrations
        self._commit: GroupCommit[_Write, bool] = GroupCommit(self._write_group)
        self._reads: GroupCommit[str, Document | None] = GroupCommit(self._read_group)
        self._edit_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def wait_for_copies(self, copies: int | str) -> None:
        """Set how many servers must have a write before it returns."""
        self._driver, self._unjournaled = (
            self._driver.with_options(write_concern=WriteConcern(copies, 10_000, j=journaled))
            for journaled in (self._journaled, False)
        )

    async def find_one(
        self, query: Query, *, fields: Query | None = None, sort: Sort | None = None
    ) -> Document | None:
        """Concurrent reads of whole documents by their `_id` share one query."""
        if fields is None and len(query) == 1 and _is_plain_key(key := query.get("_id")):
            self._require_health()
            return await self._reads.submit(key)
        with self._calling("find"):
            found: Document | None = await self._driver.find_one(query, fields, sort=sort)
        return found

    async def find(
        self, query: Query, *, fields: Query | None = None, sort: Sort | None = None, limit: int = 0
    ) -> list[Document]:
        with self._calling("find"):
            return list(await self._driver.find(query, fields, sort=sort, limit=limit).to_list())

    async def scan(
        self,
        query: Query,
        *,
        fields: Query | None = None,
        sort: Sort | None = None,
        page: int = 100,
    ) -> AsyncIterator[Document]:
        """Like `find`, for more documents than should be in memory at once."""
        with self._calling("scan"):
            async with self._driver.find(query, fields, sort=sort, batch_size=page) as cursor:
                async for document in cursor:
                    yield document

    async def count(self, query: Query) -> int:
        with self._calling("count"):
            return int(await self._driver.count_documents(query))

    async def size(self) -> int:
        """The bytes of all the documents, before compression. The server keeps this count."""
        with self._calling("size"):
            try:
                shards = await self._driver.aggregate(
                    [{"$collStats": {"storageStats": {}}}, {"$project": {"storageStats.size": 1}}]
                ).to_list()
            except driver_errors.OperationFailure as error:
                if error.code != _NO_SUCH_COLLECTION:
                    raise
                return 0
        return sum(int(shard["storageStats"]["size"]) for shard in shards)

    async def survey(self, pipeline: Sequence[Query]) -> list[Document]:
        """Run an aggregation that may read the whole collection, and so gets far more time."""
        with self._calling("survey"), pymongo.timeout(_SURVEY_SECONDS):
            return list(await self._driver.aggregate(list(pipeline)).to_list())

    async def insert(self, document: Document, *, events: Sequence[Event] = ()) -> bool:
        """Add a document with an `_id`, in a shared commit. False if the id is taken."""
        document = {**document, "format": self.format}
        if events:
            document["outbox"] = self._outbox_entries(events)
        return await self._submit(InsertOne(_encode(document)), events)

    async def update(
        self, query: Query, change: Query, *, upsert: bool = False, events: Sequence[Event] = ()
    ) -> bool:
        """Change at most one document, in a shared commit, without saying whether any matched.

        False if an upsert met a taken id: the document exists and fails the query.
        """
        change = _encode(self._complete(change, upsert, events))
        return await self._submit(UpdateOne(_encode(query), change, upsert=upsert), events)

    async def modify(
        self, query: Query, change: Query, *, upsert: bool = False, events: Sequence[Event] = ()
    ) -> Document | None:
        """Change at most one document and return it as it now is; None if none matched."""
        with self._calling("modify"):
            try:
                changed: Document | None = await self._driver.find_one_and_update(
                    _encode(query),
                    _encode(self._complete(change, upsert, events)),
                    upsert=upsert,
                    return_document=ReturnDocument.AFTER,
                )
            except driver_errors.DuplicateKeyError:
                return None
        if events:
            self._store.events_saved.set()
        return changed

    async def edit(
        self, key: str, decide: Callable[[Document | None], Awaitable[Edit | None]]
    ) -> Document | None:
        """Read, decide and write, losing no concurrent edit; returns the document as it then is.

        `decide` gets None if there is no document yet, returns None to change nothing, and is
        called again if another writer got in first. Each edit adds 1 to `revision`.
        """
        async with self._edit_locks.setdefault(key, asyncio.Lock()):
            while True:
                current = await self.find_one({"_id": key})
                revision = current.get("revision") if current else None
                edit = await decide(current)
                if edit is None:
                    return current
                unchanged = {"_id": key, "revision": revision or {"$exists": False}}
                fields = _encode({**edit.fields, "revision": (revision or 0) + 1})
                # A shared commit reports each write's errors, and not its matches. So this is an
                # upsert whose insert must fail, as one that would change the `_id` does.
                change = {"$set": fields, "$setOnInsert": {"_id": None} if current else {}}
                if await self.update(unchanged, change, upsert=True, events=edit.events):
                    saved = bson.decode(fields.raw, self._driver.codec_options)
                    return {**(current or {"_id": key, "format": self.format}), **saved}

    async def update_many(self, query: Query, change: Query) -> int:
        with self._calling("update_many"):
            return int((await self._driver.update_many(query, change)).modified_count)

    async def delete(self, query: Query) -> int:
        """Delete what matches, waiting for any events that it owes to leave its outbox first."""
        owing_nothing = {"$and": [query, {"outbox.id": {"$exists": False}}]}
        deleted = 0
        while True:
            with self._calling("delete"):
                deleted += int((await self._driver.delete_many(owing_nothing)).deleted_count)
            if not (self.has_outbox and await self.find_one(query, fields={"_id": 1})):
                return deleted
            self._store.events_saved.set()
            await asyncio.sleep(_OUTBOX_POLL_SECONDS)

    async def remove_from_outboxes(self, event_ids: Sequence[str]) -> None:
        """Drop events that have been logged. Not journaled: at worst they are logged again."""
        chosen = {"$in": list(event_ids)}
        with self._calling("update_many"):
            await self._unjournaled.update_many(
                {"outbox.id": {**chosen, "$gt": ""}}, {"$pull": {"outbox": {"id": chosen}}}
            )

    async def migrate(self) -> None:
        """Rewrite older documents. Safe to interrupt, and to run on several replicas at once."""
        async for document in self.scan({"format": {"$lt": self.format}}):
            old = {"_id": document["_id"], "format": document["format"]}
            for migration in self._migrations[document["format"] - 1 :]:
                migrated = migration(document)
                document = await migrated if isinstance(migrated, Awaitable) else migrated
            with self._calling("migrate"):
                await self._driver.replace_one(old, {**document, "format": self.format})

    async def build_indexes(self) -> None:
        for index in self._indexes:
            options: dict[str, Any] = {}
            if index.where is not None:
                options["partialFilterExpression"] = index.where
            if index.expire_seconds is not None:
                options["expireAfterSeconds"] = round(index.expire_seconds)
            with self._calling("build_index"):
                try:
                    await self._driver.create_index(list(index.keys), **options)
                except driver_errors.OperationFailure as error:
                    if error.code != _INDEX_OPTIONS_CONFLICT:
                        raise
                    # A retention setting has changed.
                    await self._driver.drop_index(list(index.keys))
                    await self._driver.create_index(list(index.keys), **options)

    def _complete(self, change: Query, upsert: bool, events: Sequence[Event]) -> Query:
        complete = dict(change)
        if upsert:
            complete["$setOnInsert"] = {**change.get("$setOnInsert", {}), "format": self.format}
        if events:
            outbox = {"$each": self._outbox_entries(events)}
            complete["$push"] = {**change.get("$push", {}), "outbox": outbox}
        return complete

    def _outbox_entries(self, events: Sequence[Event]) -> list[Document]:
        if not self.has_outbox:
            raise TypeError(f"declare {self.name} with has_outbox=True to save events in it")
        return [
            {
                "id": event.id,
                "subject": event.nats_subject,
                "traceparent": event.traceparent,
                "payload": event.to_json(self._store.service_name),
            }
            for event in events
        ]

    async def _submit(self, write: _Write, events: Sequence[Event]) -> bool:
        self._require_health()
        written = await self._commit.submit(write)
        if events:
            self._store.events_saved.set()
        return written

    async def _read_group(self, keys: list[str]) -> list[Document | None]:
        found = {each["_id"]: each for each in await self.find({"_id": {"$in": list(set(keys))}})}
        # Each caller owns what it gets.
        originals = dict(found)
        return [originals.pop(key, None) or copy.deepcopy(found.get(key)) for key in keys]

    async def _write_group(self, writes: list[_Write]) -> list[bool | Exception]:
        outcomes: list[bool | Exception] = [True] * len(writes)
        with self._calling("commit"):
            try:
                await self._driver.bulk_write(writes, ordered=False)
            except driver_errors.BulkWriteError as error:
                if error.details["writeConcernErrors"]:
                    raise
                for failure in error.details["writeErrors"]:
                    code, reason = failure["code"], failure["errmsg"]
                    is_unmatched = code in (_DUPLICATE_KEY, _IMMUTABLE_FIELD)
                    outcomes[failure["index"]] = not is_unmatched and _error_for(code, reason)
        return outcomes

    def _require_health(self) -> None:
        if not self._store.healthy:
            raise UnavailableError("MongoDB is down; try again when it is back")

    @contextmanager
    def _calling(self, operation: str) -> Iterator[None]:
        with _timer.time(operation):
            self._require_health()
            try:
                yield
            except driver_errors.OperationFailure as error:
                raise _error_for(error.code, str(error)) from error
            except driver_errors.PyMongoError as error:
                # The driver's text lists the servers, which is not for every caller's eyes.
                raise UnavailableError(
                    f"MongoDB cannot be reached ({type(error).__name__}); try again when it is back"
                ) from error


def _is_plain_key(key: object) -> TypeGuard[str]:
    """Whether an `_id` is safe in a shared query, where a bad one would fail every caller."""
    return isinstance(key, str) and key.isascii() and len(key) <= _MAX_SHARED_KEY


def _encode(document: Query) -> RawBSONDocument:
    """Encode now, so that a bad value fails its own caller and not the whole group."""
    try:
        encoded = bson.encode(document)
    except (OverflowError, InvalidDocument, UnicodeError) as error:
        raise InvalidInputError(f"a value cannot be stored: {error}") from error
    if len(encoded) > _MAX_DOCUMENT_BYTES:
        raise LimitExceededError(_TOO_LARGE)
    return RawBSONDocument(encoded)


def _error_for(code: int | None, reason: str) -> Exception:
    if code in _TOO_LARGE_CODES:
        return LimitExceededError(_TOO_LARGE)
    if code in _BAD_REQUEST_CODES:
        return RuntimeError(f"MongoDB refused an operation: {reason}")
    return UnavailableError(f"MongoDB cannot do this now: {reason[:200]}")
