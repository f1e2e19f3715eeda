"""The stored diagnosis state of each run. Time splits lie apart, since a large job's are long."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta

from trimtab_collector.diagnosis.decisions.state import RunDiagnoses
from trimtab_collector.migrations import scrub_diagnoses
from trimtab_core.states import DiagnosisState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, TimeSplit
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Query, Store
from trimtab_runtime.store.group_commit import GroupCommit

_REVIEW_EVERY = timedelta(seconds=5)
_REVIEW_WHILE_CALM = timedelta(seconds=20)
_CALM_AFTER = timedelta(seconds=30)
_REVIEW_WHILE_TRACING = timedelta(seconds=1)
_EARLIER_RUNS = 5
_DUE_AT_ONCE = 200
_NEWEST_FIRST = [("started_at", -1)]


def key_of(run_id: str, attempt: int) -> str:
    return f"{run_id}/{attempt}"


class DiagnosisStore:
    def __init__(self, store: Store, retention: timedelta) -> None:
        expiring = Index([("changed_at", 1)], expire_seconds=retention.total_seconds())
        self._states = store.collection(
            "cases",
            indexes=[
                Index([("job", 1), *_NEWEST_FIRST]),
                Index([("run_id", 1)]),
                Index([("review_at", 1)]),
                Index([("is_tracing", 1), ("review_at", 1)], where={"is_tracing": True}),
                Index([("has_alarm", 1), ("noticed_at", -1)]),
                Index([("noticed_at", -1)]),
                expiring,
            ],
            migrations=[scrub_diagnoses],
            has_outbox=True,
        )
        self._splits = store.collection("splits", indexes=[Index([("job", 1)]), expiring])
        self._alarmed: GroupCommit[str, Document | None] = GroupCommit(self._read_alarmed)

    async def get(self, key: str) -> RunDiagnoses | None:
        stored = await self._states.find_one({"_id": key})
        return RunDiagnoses.model_validate(stored) if stored else None

    async def get_alarmed(self, key: str) -> RunDiagnoses | None:
        """Spares the reading of a state that has no alarm, which most have not."""
        stored = await self._alarmed.submit(key)
        return RunDiagnoses.model_validate(stored) if stored else None

    async def _read_alarmed(self, keys: list[str]) -> list[Document | None]:
        query = {"_id": {"$in": keys}, "has_alarm": True}
        found = {each["_id"]: each for each in await self._states.find(query)}
        return [found.get(key) for key in keys]

    async def change(
        self,
        key: str,
        decide: Callable[[RunDiagnoses | None], Awaitable[RunDiagnoses | None]],
        *,
        is_review: bool,
    ) -> RunDiagnoses | None:
        """`decide` returns the state to save, or None to save nothing. It may be called again."""

        state: RunDiagnoses | None = None

        async def edit(stored: Document | None) -> Edit | None:
            nonlocal state
            state = await decide(RunDiagnoses.model_validate(stored) if stored else None)
            if state is None:
                return None
            now = datetime.now(UTC)
            review_at = _next_review(state, now)
            if review_at and not is_review and stored and stored["review_at"]:
                review_at = min(review_at, stored["review_at"])
            noticed = [each.diagnosis.noticed_at for each in state.active.values()]
            noticed.append(stored.get("noticed_at") if stored else None)
            fields = {
                **state.model_dump(by_alias=True),
                "changed_at": now,
                "review_at": review_at,
                "has_alarm": bool(state.alarms),
                "is_tracing": _is_tracing(state),
                "noticed_at": max(filter(None, noticed), default=None),
            }
            return Edit(fields, [Event.new(kind, state.job, d) for kind, d in state.owed_events])

        stored = await self._states.edit(key, edit)
        return state or (RunDiagnoses.model_validate(stored) if stored else None)

    async def due(self, limit: int | None = None, **only: bool) -> list[str]:
        """The longest overdue first. `only` narrows it down, as to those with `is_tracing`."""
        found = await self._states.find(
            {**only, "review_at": {"$lte": datetime.now(UTC)}},
            fields={"_id": 1},
            sort=[("review_at", 1)],
            limit=limit or _DUE_AT_ONCE,
        )
        return [each["_id"] for each in found]

    async def earlier_than(self, state: RunDiagnoses, rank_count: int) -> list[RunDiagnoses]:
        query = {
            "job": state.job,
            "started_at": {"$lt": state.started_at},
            "rank_count": rank_count,
            "pace.first_blocks.1": {"$exists": True},
        }
        return await self._find(query, _NEWEST_FIRST, _EARLIER_RUNS)

    async def newest(
        self,
        *,
        job: str = "",
        run_id: str = "",
        alarmed: bool,
        limit: int,
        within: Document | None = None,
    ) -> list[RunDiagnoses]:
        query: Document = {"has_alarm": True} if alarmed else {}
        query |= {name: value for name, value in (("job", job), ("run_id", run_id)) if value}
        query |= within or {}
        return await self._find(query, _NEWEST_FIRST if job else [("noticed_at", -1)], limit)

    async def of_runs(self, run_ids: list[str]) -> list[Document]:
        """The diagnoses, last step and latest saves of every attempt of these runs, unparsed."""
        wanted = ("run_id", "attempt", "is_closed", "past", "inquiries", "pace.last_step")
        fields = dict.fromkeys((*wanted, "checkpoints.latest.step"), 1)
        return await self._states.find({"run_id": {"$in": run_ids}}, fields=fields)

    async def save_splits(self, diagnosis: Diagnosis, splits: Sequence[TimeSplit]) -> None:
        packed = native.Diagnosis(splits=[_parts(split) for split in splits]).SerializeToString()
        fields = {"job": diagnosis.job, "changed_at": datetime.now(UTC), "packed": packed}
        await self._splits.update({"_id": diagnosis.id}, {"$set": fields}, upsert=True)

    async def splits(self, diagnosis_id: str) -> list[TimeSplit]:
        stored = await self._splits.find_one({"_id": diagnosis_id})
        found = native.Diagnosis.FromString(stored["packed"]).splits if stored else ()
        return [TimeSplit(**_parts(split)) for split in found]

    async def discard(self, key: str) -> None:
        await self._states.delete({"_id": key})

    async def delete(self, job: str) -> None:
        await self._states.delete({"job": job})
        await self._splits.delete({"job": job})

    async def _find(
        self, query: Query, sort: Sequence[tuple[str, int]], limit: int
    ) -> list[RunDiagnoses]:
        found = await self._states.find(query, sort=sort, limit=limit)
        return [RunDiagnoses.model_validate(stored) for stored in found]


def _is_tracing(state: RunDiagnoses) -> bool:
    return any(each.state == DiagnosisState.TRACING for each in state.alarms)


def _next_review(state: RunDiagnoses, now: datetime) -> datetime | None:
    if state.is_closed:
        return None
    if _is_tracing(state):
        return now + _REVIEW_WHILE_TRACING
    is_calm = not (state.alarms or state.lag.behind) and now - state.started_at > _CALM_AFTER
    return now + (_REVIEW_WHILE_CALM if is_calm else _REVIEW_EVERY)


def _parts(split: object) -> Document:
    return {field.name: getattr(split, field.name) for field in dataclasses.fields(TimeSplit)}
