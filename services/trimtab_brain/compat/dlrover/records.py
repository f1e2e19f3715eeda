"""A document for each of DLRover's uuids, which are also the collector's run ids."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from trimtab_brain.compat.dlrover.decisions.model import KEPT_SAMPLES, WORKER
from trimtab_brain.compat.dlrover.decisions.record import NAME_SOURCES, Record, collected_fields
from trimtab_brain.compat.dlrover.decisions.reports import MAX_PODS, Change
from trimtab_core.names import DEFAULT_NAMESPACE
from trimtab_core.states import RunState
from trimtab_protos.trimtab.brain.v1 import MetricsPersisted
from trimtab_protos.trimtab.collector.v1 import Run
from trimtab_runtime.access import Identity
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Store

_NEWEST_FIRST = [("created_at", -1)]
# An optimization that release 0.1.0 stored has its time in its id.
_LAST_RECEIVED_FIRST = [("received_ns", -1), ("_id", -1)]
# These bound the cost of a request, however many records are stored.
_RELATED_COMPLETED = 20
_RELATED_OTHERS = 10
_MOST_PASSED_OVER = 2000
_NAMING = dict.fromkeys(("job", "kin", "namespace"), 1)
# A reply holds as many of a job's latest optimization reports as fit in this.
_SHOWN_OPTIMIZATION_BYTES = 2**20


class Records:
    def __init__(self, store: Store, retention: timedelta) -> None:
        expiring = Index([("changed_on", 1)], expire_seconds=retention.total_seconds())
        by_kin = [
            Index(
                [(f"kin.{source}", 1), ("completed", 1), *_NEWEST_FIRST],
                where={f"kin.{source}": {"$exists": True}, "has_usage": True},
            )
            for source in (*NAME_SOURCES, "workflow", "model")
        ]
        self._records = store.collection(
            "records",
            indexes=[
                *by_kin,
                Index([("job_uid", 1)], where={"job_uid": {"$exists": True}}),
                Index([("unannounced_at", 1)], where={"unannounced_at": {"$exists": True}}),
                expiring,
            ],
            has_outbox=True,
        )
        self._optimizations = store.collection(
            "optimizations", indexes=[Index([("run_id", 1), *_LAST_RECEIVED_FIRST]), expiring]
        )

    async def get(self, run_id: str) -> Record | None:
        stored = await self._records.find_one({"_id": run_id})
        return Record(stored) if stored else None

    async def get_name(self, run_id: str) -> Record | None:
        """As much of a record as gives its `subject`."""
        stored = await self._records.find_one({"_id": run_id}, fields=_NAMING)
        return Record(stored) if stored else None

    async def apply(self, run_id: str, change: Change, namespace: str = DEFAULT_NAMESPACE) -> None:
        """Store a report, once however often it is sent.

        `unannounced_at` marks the record until `announce` publishes an event for the report.
        """
        now = datetime.now(UTC)
        if change.optimization is not None:
            await self._optimizations.insert(
                {
                    "_id": f"{run_id}/{hashlib.sha256(change.optimization).hexdigest()}",
                    "received_ns": time.time_ns(),
                    "run_id": run_id,
                    "report": change.optimization,
                    "changed_on": now,
                }
            )
        update: Document = {
            "$set": change.replace,
            "$max": change.at_least,
            "$min": {**change.at_most, "unannounced_at": now},
            "$inc": {"reports": 1},
            "$setOnInsert": {"namespace": namespace},
        }
        if change.sample is not None:
            update["$push"] = {"samples": {"$each": [change.sample], "$slice": -KEPT_SAMPLES}}
            update["$inc"]["sample_count"] = 1
        await self._upsert(run_id, update, now, unless=change.sample if change.is_dated else None)

    async def unannounced(self, before: datetime, limit: int) -> list[Record]:
        """Records with a report from `before` or earlier that has no event yet; without samples."""
        query = {"unannounced_at": {"$lte": before}}
        fields = dict.fromkeys(("unannounced_at", "reports", "ended_at"), 1) | _NAMING
        return list(map(Record, await self._records.find(query, fields=fields, limit=limit)))

    async def announce(self, record: Record) -> None:
        """Publish metrics.persisted, unless another replica has, or the run has since ended."""
        stored = record.stored
        data = MetricsPersisted(run_id=record.id, job=record.subject, reports=stored["reports"])
        await self._records.update(
            {
                "_id": record.id,
                "unannounced_at": stored["unannounced_at"],
                "ended_at": stored.get("ended_at"),
            },
            {"$unset": {"unannounced_at": ""}},
            events=[Event.new("metrics.persisted", record.subject, data)],
        )

    async def note_run(self, run: Run) -> None:
        """Keep what the collector says of a run, unless something later is here already."""
        is_news = [{"collected_revision": {"$lt": run.revision}}, {"job_uid": {"$ne": run.job_uid}}]
        reached = {"has_usage": bool(run.usage), "completed": run.state == RunState.SUCCEEDED}
        await self._upsert(run.id, {"$max": reached}, datetime.now(UTC))
        await self._records.update({"_id": run.id, "$or": is_news}, {"$set": collected_fields(run)})

    async def note_plan(
        self, record: Record, memory: dict[str, int], killed: Sequence[str]
    ) -> None:
        """Keep each role's planned memory, and the pods whose OOM the plan answers."""
        planned = {f"planned_memory.{role}": size for role, size in memory.items() if size}
        update: Document = {"$set": planned}
        if killed:
            update = {
                "$max": {**planned, "memory_after_oom": memory.get(WORKER, 0)},
                "$push": {"oom_pods": {"$each": list(killed), "$slice": -MAX_PODS}},
            }
        update["$setOnInsert"] = {"namespace": record.subject.partition("/")[0]}
        await self._upsert(record.id, update, datetime.now(UTC))

    async def related(
        self, sources: Sequence[str], keys: Sequence[str], since: datetime, peers: Identity
    ) -> list[Record]:
        """The peers' records that have usage and a key from one of the sources; newest first.

        Completed runs are sought apart, so that a crowd of running ones cannot hide them.
        """

        async def newest(completed: bool, limit: int) -> list[Document]:
            rest = {"has_usage": True, "completed": completed, "created_at": {"$gte": since}}
            query = {"$or": [{f"kin.{source}": {"$in": list(keys)}, **rest} for source in sources]}
            if not peers.reaches_all:
                named = await self._records.find(
                    query, fields=_NAMING, sort=_NEWEST_FIRST, limit=_MOST_PASSED_OVER
                )
                own = [each["_id"] for each in named if peers.reaches(Record(each).subject)]
                return await self._records.find({"_id": {"$in": own[:limit]}})
            return await self._records.find(query, sort=_NEWEST_FIRST, limit=limit)

        pages = await asyncio.gather(
            newest(True, _RELATED_COMPLETED), newest(False, _RELATED_OTHERS)
        )
        found = {stored["_id"]: stored for page in pages for stored in page}.values()
        return list(map(Record, sorted(found, key=lambda each: each["created_at"], reverse=True)))

    async def optimizations(self, run_id: str) -> list[bytes]:
        """The run's latest optimization reports, encoded, oldest first."""
        reports, size = [], 0
        async for stored in self._optimizations.scan({"run_id": run_id}, sort=_LAST_RECEIVED_FIRST):
            size += len(stored["report"]) + 1
            if size > _SHOWN_OPTIMIZATION_BYTES:
                break
            reports.append(stored["report"])
        return reports[::-1]

    async def runs_of(self, job_uid: str, limit: int) -> list[str]:
        page = await self._records.find({"job_uid": job_uid}, fields={"_id": 1}, limit=limit)
        return [stored["_id"] for stored in page]

    async def delete(self, run_ids: Sequence[str]) -> None:
        await self._optimizations.delete({"run_id": {"$in": list(run_ids)}})
        await self._records.delete({"_id": {"$in": list(run_ids)}})

    async def _upsert(
        self, run_id: str, update: Document, now: datetime, unless: bytes | None = None
    ) -> None:
        """Changes nothing if the record holds the sample `unless`."""
        # Only the day is stored, so that a stream of reports does not keep rewriting the index.
        today = now.replace(hour=0, minute=0, second=0, microsecond=0)
        update["$max"] = {"completed": False, **update.get("$max", {}), "changed_on": today}
        update["$setOnInsert"] = {**update.get("$setOnInsert", {}), "created_at": now}
        query: Document = {"_id": run_id, **({"samples": {"$ne": unless}} if unless else {})}
        # The first try also fails if another replica makes the record at the same moment.
        if not await self._records.update(query, update, upsert=True):
            await self._records.update(query, update, upsert=True)
