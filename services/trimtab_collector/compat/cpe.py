"""The gauge `cpe_result_val`: every value that a parser found in a benchmark's logs."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trimtab_collector.jobs.ordering import microseconds
from trimtab_collector.migrations import scrub_result
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, full_name
from trimtab_core.result_rows import result_rows
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Store

# `attrbs` is CPE's spelling.
_LABELS = ("benchmark", "build", "config", "scenario", "job", "pod", "key", "attrbs")

_Series = list[tuple[list[str], float]]


class BenchmarkResults(Collector):
    """Events go to the store, and each replica serves a copy of it that `refresh` keeps current."""

    def __init__(self, store: Store, event_retention: timedelta) -> None:
        self._results = store.collection(
            "benchmark_results", indexes=[Index([("uid", 1)])], migrations=[scrub_result]
        )
        # A deleted benchmark is remembered for as long as a late event of its could come.
        forget = Index([("deleted_at", 1)], expire_seconds=2 * event_retention.total_seconds())
        self._benchmarks = store.collection("benchmarks", indexes=[forget])
        self.event_handlers = {
            "benchmark.measured": self.on_measured,
            "benchmark.outdated": self.on_outdated,
            "benchmark.deleted": self.on_deleted,
        }
        self._revisions: dict[str, int] = {}
        # By benchmark and then by job, each with the time at which its log was parsed.
        self._series: dict[str, dict[str, tuple[int, _Series]]] = {}

    async def on_measured(self, event: Event) -> None:
        data = event.data_as(api.BenchmarkMeasured)
        uid, job = check_identifier(data.uid, "data.uid"), check_identifier(data.job, "data.job")
        full_name(data.name, "data.name")
        if data.reading is None or data.reading.parsed_at is None:
            raise InvalidInputError("data.reading: is required, with its parsed_at")
        result_rows(data.reading.parse_result)
        parsed = microseconds(data.reading.parsed_at)
        await self._results.update(
            {"_id": f"{uid}/{job}", "parsed": {"$lt": parsed}},
            {"$set": {"uid": uid, "parsed": parsed, "data": bytes(data)}},
            upsert=True,
        )
        # Checked after the write, so that a deletion that is handled meanwhile misses nothing.
        await self._benchmarks.update({"_id": uid}, {"$inc": {"revision": 1}}, upsert=True)
        if await self._benchmarks.find_one({"_id": uid, "deleted_at": {"$ne": None}}):
            await self._results.delete({"uid": uid})

    async def on_outdated(self, event: Event) -> None:
        data = event.data_as(api.BenchmarkOutdated)
        uid = check_identifier(data.uid, "data.uid")
        await self._benchmarks.update({"_id": uid}, {"$inc": {"revision": 0}}, upsert=True)
        await self._benchmarks.update(
            {"_id": uid, "outdated_at": {"$not": {"$gte": data.revision}}},
            {
                "$set": {"outdated": data.jobs, "outdated_at": data.revision},
                "$inc": {"revision": 1},
            },
        )

    async def on_deleted(self, event: Event) -> None:
        uid = check_identifier(event.data_as(api.BenchmarkDeleted).uid, "data.uid")
        change = {"$set": {"deleted_at": datetime.now(UTC)}}
        await self._benchmarks.update({"_id": uid}, change, upsert=True)
        await self._results.delete({"uid": uid})

    async def refresh(self) -> None:
        live = await self._benchmarks.find({"deleted_at": None}, fields={"revision": 1})
        revisions = {stored["_id"]: stored["revision"] for stored in live}
        for uid, revision in revisions.items():
            if self._revisions.get(uid) != revision:
                self._series = {**self._series, uid: await self._load(uid)}
        self._series = {uid: self._series[uid] for uid in revisions}
        self._revisions = revisions

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauge = GaugeMetricFamily(
            "cpe_result_val", "A value parsed from a benchmark job's log.", labels=_LABELS
        )
        for jobs in self._series.values():
            for _, series in jobs.values():
                for labels, value in series:
                    gauge.add_metric(labels, value)
        yield gauge

    async def _load(self, uid: str) -> dict[str, tuple[int, _Series]]:
        outdated = set((await self._benchmarks.find_one({"_id": uid}) or {}).get("outdated", ()))
        stored_jobs = await self._results.find({"uid": uid}, fields={"parsed": 1})
        listed = [job for job in stored_jobs if job["_id"].rpartition("-cpeh-")[2] not in outdated]
        known = self._series.get(uid, {})
        jobs = {job["_id"]: known[job["_id"]] for job in listed if job["_id"] in known}
        changed = [
            each["_id"] for each in listed if jobs.get(each["_id"], [0])[0] != each["parsed"]
        ]
        async for stored in self._results.scan({"_id": {"$in": changed}}):
            jobs[stored["_id"]] = stored["parsed"], _series_of(stored)
            await asyncio.sleep(0)
        return jobs


def _series_of(stored: Document) -> _Series:
    data = api.BenchmarkMeasured.parse(stored["data"])
    assert data.reading is not None
    name = data.name.rpartition("/")[2]
    shared = [name, data.build, data.config_id, data.scenario_id, data.job, data.pod]
    rows = [] if data.reading.invalid else result_rows(data.reading.parse_result)
    return [([*shared, row.key, row.attrbs], row.value) for row in rows]
