"""Keeps a bulky collection within a size, at the cost of the namespaces that hold the most."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trimtab_core.units import format_bytes
from trimtab_runtime.store.collection import Collection, Document, Query
from trimtab_runtime.telemetry import meter

log = logging.getLogger(__name__)
_evicted = meter.create_counter(
    "trimtab_store_evicted_bytes", description="Bytes removed to keep a collection in its bound."
)

# Measuring the namespaces reads the whole collection, so each trim makes room for a while.
TRIMMED_SHARE = 0.9
_PAGE = 1000
_SIZE = {"$bsonSize": "$$ROOT"}


@dataclass(frozen=True)
class Bulk:
    """Says that a collection's oldest documents may go when it outgrows its share of a setting."""

    share: float
    # An indexed field that grows with time.
    age: str = "received_at"
    # The namespace is this part of this field, whose parts are divided by the separator.
    name: str = "job"
    separator: str = "/"
    part: int = 0

    @property
    def namespace(self) -> Query:
        """The aggregation expression for a document's namespace."""
        parts = {"$split": [f"${self.name}", self.separator]}
        return {"$ifNull": [{"$arrayElemAt": [parts, self.part]}, ""]}


def fair_level(sizes: Sequence[int], room: float) -> float:
    """The most that any namespace may keep, if together they are to fit into `room`.

    This is max-min fairness: a namespace that holds less than an equal share loses nothing.
    """
    for sharing, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * sharing > room:
            return room / sharing
        room -= size
    return max(sizes, default=0)


async def _leave_no_trace(removed: Sequence[Document]) -> None:
    """Most bulk has no copy anywhere else."""


@dataclass(frozen=True)
class Bound:
    """`whole_bytes` is the setting of which `bulk` has a share. Sizes are before compression."""

    collection: Collection
    bulk: Bulk
    whole_bytes: int
    extra_bytes: int = 0
    # Told of each page of documents that has gone, each with its `_id` and `fields`.
    on_removed: Callable[[Sequence[Document]], Awaitable[None]] = _leave_no_trace
    fields: Mapping[str, int] = field(default_factory=dict)

    @property
    def max_bytes(self) -> int:
        return round(self.bulk.share * self.whole_bytes) + self.extra_bytes

    async def is_exceeded(self) -> bool:
        return await self.collection.size() > self.max_bytes

    async def sizes(self) -> dict[str, int]:
        """Each namespace's bytes. This reads every document."""
        grouping = {"$group": {"_id": self.bulk.namespace, "size": {"$sum": _SIZE}}}
        return {each["_id"]: each["size"] for each in await self.collection.survey([grouping])}

    async def trim(self, removable: Query | None = None) -> None:
        """Remove the oldest documents of the largest namespaces, of those that are `removable`."""
        sizes = await self.sizes()
        level = fair_level(list(sizes.values()), TRIMMED_SHARE * self.max_bytes)
        for namespace, size in sizes.items():
            if size > level and (freed := await self._free(namespace, size - level, removable)):
                _evicted.add(freed, {"collection": self.collection.name})
                log.warning(
                    "%s has reached its bound of %s, so the oldest %s of namespace %r were removed",
                    *(self.collection.name, format_bytes(self.max_bytes)),
                    *(format_bytes(freed), namespace),
                )

    async def _free(self, namespace: str, wanted: float, removable: Query | None) -> int:
        age, freed = self.bulk.age, 0
        ours = {"$expr": {"$eq": [self.bulk.namespace, {"$literal": namespace}]}}
        onward: Query = {age: {"$exists": True}}
        while freed < wanted:
            page = await self.collection.survey(
                [
                    {"$match": {"$and": [ours, onward, removable or {}]}},
                    {"$sort": {age: 1}},
                    {"$limit": _PAGE},
                    {"$project": {**self.fields, age: 1, "size": _SIZE}},
                ]
            )
            going = []
            for document in page:
                if freed < wanted:
                    freed += document["size"]
                    going.append(document)
            if not going:
                break
            # A document that has been written again since it was read is no longer old.
            still_old = {age: {"$lte": going[-1][age]}}
            ids = {"_id": {"$in": [document["_id"] for document in going]}}
            await self.collection.delete({"$and": [ids, still_old]})
            await self.on_removed(going)
            onward = {age: {"$gte": going[-1][age]}}
        return freed
