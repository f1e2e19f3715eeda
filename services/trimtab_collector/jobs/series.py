"""Batches of steps, spans and samples, and profiler captures, stored as the bytes they came in."""

from collections.abc import AsyncIterator, Collection, Mapping
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.members import Membership
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import CaptureChunk
from trimtab_runtime.store import Bulk, Document, Index, Query, Store

_RANGES_PER_QUERY = 128
_NO_SPANS = {"spans": 0}
_CHUNK_FIELDS = ("capture_id", "index", "data", "last", "error", "too_late")


class Series:
    def __init__(self, store: Store, retention: timedelta) -> None:
        self.retention = retention
        by_job = Index([("job", 1)])
        expiring = Index([("received_at", 1)], expire_seconds=retention.total_seconds())
        self._batches = store.collection(
            "batches",
            indexes=[Index([("run_id", 1), ("received_at", 1)]), by_job, expiring],
            bulk=Bulk(0.5),
        )
        self._chunks = store.collection(
            "capture_chunks",
            indexes=[
                Index([("capture_id", 1), ("member_id", 1), ("index", 1)]),
                Index([("capture_id", 1), ("rank", 1)], where={"last": True}),
                by_job,
                expiring,
            ],
            bulk=Bulk(0.15),
        )

    async def add_batch(self, member: Membership, sequence: int, batch: native.Batch) -> None:
        """Takes the spans out of `batch`. They are stored apart, since most readers need none."""
        spans = batch.spans.SerializeToString()
        batch.ClearField("spans")
        await self._batches.insert(
            {
                "_id": _batch_id(member.member_id, sequence),
                **_origin(member),
                "role": member.role,
                "host": member.host,
                "attempt": member.attempt,
                "has_samples": bool(batch.samples.time_ns),
                "batch": batch.SerializeToString(),
                "spans": spans,
            }
        )

    async def batches(
        self,
        run_id: str,
        *,
        since: datetime | None,
        until: datetime | None = None,
        samples_only: bool = False,
        without_spans: bool = False,
    ) -> AsyncIterator[native.MemberBatch]:
        query: Document = {"run_id": run_id}
        if times := {bound: at for bound, at in (("$gte", since), ("$lte", until)) if at}:
            query["received_at"] = times
        if samples_only:
            query["has_samples"] = True
        fields = _NO_SPANS if without_spans else None
        async for stored in self._batches.scan(query, fields=fields, sort=[("received_at", 1)]):
            yield _member_batch(stored)

    async def batches_between(
        self, sequences: Mapping[str, tuple[int, int]]
    ) -> AsyncIterator[native.MemberBatch]:
        """Each member's batches after one sequence and up to another, in order, without spans."""
        ranges = [
            {"_id": {"$gte": _batch_id(member, after + 1), "$lte": _batch_id(member, last)}}
            for member, (after, last) in sequences.items()
        ]
        for first in range(0, len(ranges), _RANGES_PER_QUERY):
            query = {"$or": ranges[first : first + _RANGES_PER_QUERY]}
            async for stored in self._batches.scan(query, fields=_NO_SPANS, sort=[("_id", 1)]):
                yield _member_batch(stored)

    async def add_chunk(self, member: Membership, chunk: CaptureChunk) -> None:
        await self._chunks.insert(
            {
                "_id": f"{chunk.capture_id}/{member.member_id}/{chunk.index}",
                **_origin(member),
                **{name: getattr(chunk, name) for name in _CHUNK_FIELDS},
            }
        )

    async def capture(
        self, capture_id: str, skip: Collection[int], within: Query
    ) -> AsyncIterator[CaptureChunk]:
        whole = {"capture_id": capture_id, "last": True, "rank": {"$nin": list(skip)}, **within}
        ends = await self._chunks.find(whole, fields={"member_id": 1, "rank": 1})
        for rank, member_id in {end["rank"]: end["member_id"] for end in ends}.items():
            query = {"capture_id": capture_id, "member_id": member_id}
            async for stored in self._chunks.scan(query, sort=[("index", 1)]):
                fields = {name: stored[name] for name in _CHUNK_FIELDS}
                yield CaptureChunk(member_id=member_id, rank=rank, **fields)

    async def delete(self, job: str) -> None:
        await self._batches.delete({"job": job})
        await self._chunks.delete({"job": job})


def _batch_id(member_id: str, sequence: int) -> str:
    """Padded, so that a member's batches lie in order in the index of ids."""
    return f"{member_id}/{sequence:016}"


def _member_batch(stored: Document) -> native.MemberBatch:
    found = native.MemberBatch(
        **{name: stored[name] for name in ("member_id", "rank", "role", "attempt", "host")}
    )
    found.batch.MergeFromString(stored["batch"])
    if spans := stored.get("spans"):
        found.batch.spans.MergeFromString(spans)
    return found


def _origin(member: Membership) -> Document:
    return {
        "job": member.job,
        "run_id": member.run_id,
        "member_id": member.member_id,
        "rank": member.rank,
        "received_at": datetime.now(UTC),
    }
