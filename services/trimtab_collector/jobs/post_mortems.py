"""What each launcher, or rank without one, said of its end: its deaths and its error output."""

import asyncio
import signal
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from trimtab_analysis.ending import has_reason
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.validation import check_range
from trimtab_core.identity import MAX_RANK
from trimtab_core.masking import mask_text
from trimtab_core.names import full_name
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow
from trimtab_runtime.store import Bulk, Document, Index, Store

_MAX_DEATHS = 64
_MAX_OUTPUTS = 4096
_MAX_OUTPUT_CHARACTERS = 2**20
_MAX_TEXT = 2000
_MAX_PARTS = 16
# The launchers with the likeliest causes are read, so that a large job's answer stays cheap.
_MOST_READ = 128


class PostMortems(api.ErrorOutputsBase):
    def __init__(
        self, store: Store, catalog: Catalog, history: timedelta, output_retention: timedelta
    ) -> None:
        def indexes(order: str, retention: timedelta) -> list[Index]:
            return [
                Index([("run_id", 1), ("attempt", 1), (order, 1)]),
                Index([("job", 1)]),
                Index([("received_at", 1)], expire_seconds=retention.total_seconds()),
            ]

        self._catalog = catalog
        self._reports = store.collection("post_mortems", indexes=indexes("order", history))
        self._outputs = store.collection(
            "error_outputs", indexes=indexes("rank", output_retention), bulk=Bulk(0.03)
        )

    async def record(
        self, member: Membership, report: api.PostMortem, *, is_final: bool = True
    ) -> None:
        await asyncio.to_thread(_check_and_mask, report)
        outputs, report.outputs = report.outputs, []
        where: Document = {name: getattr(member, name) for name in ("job", "run_id", "attempt")}
        where["received_at"] = datetime.now(UTC)
        await asyncio.gather(
            *(
                self._outputs.update(
                    {"_id": f"{member.member_id} {each.rank}"},
                    {"$set": {**where, "rank": each.rank, "host": member.host, "text": each.text}},
                    upsert=True,
                )
                for each in outputs
            )
        )
        for death in report.deaths:
            death.host = member.host
        if report.deaths or report.stop:
            fields = {**where, "order": _order(report), "packed": bytes(report)}
            change = {"$set" if is_final else "$setOnInsert": fields}
            await self._reports.update({"_id": member.member_id}, change, upsert=True)

    async def of_attempt(self, run_id: str, attempt: int) -> tuple[list[api.PostMortem], set[str]]:
        """The most telling reports, and the ids of all the members that made one."""
        query = {"run_id": run_id, "attempt": attempt}
        found = await self._reports.find(query, sort=[("order", 1)], limit=_MOST_READ)
        reports = [api.PostMortem.parse(each["packed"]) for each in found]
        if len(found) == _MOST_READ:
            found = await self._reports.find(query, fields={"_id": 1})
        return reports, {each["_id"] for each in found}

    async def has_output(self, run_id: str, attempt: int) -> bool:
        query = {"run_id": run_id, "attempt": attempt}
        return await self._outputs.find_one(query, fields={"_id": 1}) is not None

    @allow(Access.VIEWER, "job")
    async def read_error_output(
        self, message: api.ReadErrorOutputRequest
    ) -> AsyncIterator[api.ErrorOutput]:
        check_range(message.rank or 0, "rank", MAX_RANK)
        query: Document = {"run_id": (await self._catalog.find_job(full_name(message.job))).id}
        latest = await self._outputs.find_one(query, fields={"attempt": 1}, sort=[("attempt", -1)])
        if latest is None:
            return
        query["attempt"] = latest["attempt"]
        if message.rank is not None:
            query["rank"] = message.rank
        async for stored in self._outputs.scan(query, sort=[("rank", 1)]):
            yield api.ErrorOutput(stored["rank"], stored["text"], stored["host"])

    async def delete(self, job: str) -> None:
        await self._reports.delete({"job": job})
        await self._outputs.delete({"job": job})


def _order(report: api.PostMortem) -> str:
    part, time_ns = min(((int(d.part), d.time_ns) for d in report.deaths), default=(0, 0))
    return f"{0 if report.stop and has_reason(report.stop) else part + 1} {time_ns:020}"


def _check_and_mask(report: api.PostMortem) -> None:
    """Any program may call, and not each masks what it sends."""
    check_range(len(report.deaths), "post_mortem.deaths' count", _MAX_DEATHS)
    check_range(len(report.outputs), "post_mortem.outputs' count", _MAX_OUTPUTS)
    characters = sum(len(each.text) for each in report.outputs)
    check_range(characters, "post_mortem.outputs' length", _MAX_OUTPUT_CHARACTERS)
    for output in report.outputs:
        check_range(output.rank or 0, "post_mortem.outputs.rank", MAX_RANK)
        output.text = mask_text(output.text)
    for memory in filter(None, (report.host_memory, *(d.gpu_memory for d in report.deaths))):
        check_range(memory.peak_bytes, "post_mortem's peak_bytes")
        check_range(memory.limit_bytes, "post_mortem's limit_bytes")
    if stop := report.stop:
        check_range(stop.signal, "post_mortem.stop.signal", signal.SIGRTMAX)
        stop.sender, stop.notice = _text(stop.sender), _text(stop.notice)
    for death in report.deaths:
        check_range(death.part, "post_mortem.deaths.part", max(api.DeathPart))
        check_range(death.rank or 0, "post_mortem.deaths.rank", MAX_RANK)
        check_range(death.signal, "post_mortem.deaths.signal", signal.SIGRTMAX)
        check_range(len(death.raised), "post_mortem.deaths.raised's count", _MAX_PARTS)
        death.last_words = _text(death.last_words)
        _check_places(death.where)
        for raised in filter(None, (*death.raised, death.earlier)):
            raised.type, raised.message = _text(raised.type), _text(raised.message)
            _check_places(raised.where)


def _check_places(places: list[api.Place]) -> None:
    check_range(len(places), "post_mortem.deaths.where's count", _MAX_PARTS)
    for place in places:
        place.function, place.file = _text(place.function), _text(place.file)


def _text(text: str) -> str:
    check_range(len(text), "the length of a text in post_mortem", _MAX_TEXT)
    return mask_text(text)
