"""The stored histories: a document for each job's name, so that advice costs one read."""

import json
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

from trimtab_brain.advice.advisor import advise, waste_score
from trimtab_brain.advice.history import Best, History, Shortage, load_observation
from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import Masker
from trimtab_protos.trimtab.brain.v1 import Caps
from trimtab_runtime.store import Document, Edit, Index, Store

_MOST_WASTEFUL_FIRST = [("waste", -1), ("_id", 1)]


class Histories:
    def __init__(self, store: Store, caps: Caps, retention: timedelta) -> None:
        self._caps = caps
        self._histories = store.collection(
            "histories",
            indexes=[
                Index(_MOST_WASTEFUL_FIRST),
                Index([("changed_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            migrations=[_masked],
        )

    async def get(self, job: str) -> History:
        return _history(await self._histories.find_one({"_id": job}))

    async def was_deleted(self, job: str, job_uid: str) -> bool:
        query = {"_id": job, "deleted_uids": job_uid}
        return await self._histories.find_one(query, fields={"_id": 1}) is not None

    async def change(self, job: str, change: Callable[[History], History]) -> History:
        """Writes only if `change` makes a difference. Returns the history as it then is."""

        async def decide(stored: Document | None) -> Edit | None:
            before = _history(stored)
            after = change(before)
            if after == before:
                return None
            runs = after.runs_of()
            waste = waste_score(advise(job, runs, self._caps)) if runs else None
            return Edit({**asdict(after), "waste": waste, "changed_at": datetime.now(UTC)})

        return _history(await self._histories.edit(job, decide))

    async def by_waste(
        self, page_token: str, limit: int, within: Document
    ) -> tuple[dict[str, History], str]:
        """A page of the jobs that have runs, and the next page's token."""
        query: Document = {"waste": {"$gte": 0}}
        if page_token:
            waste, job = _parse_token(page_token)
            later = [{"waste": {"$lt": waste}}, {"waste": waste, "_id": {"$gt": job}}]
            query = {"$or": later}
        query = {"$and": [query, within]}
        page = await self._histories.find(query, sort=_MOST_WASTEFUL_FIRST, limit=limit)
        token = json.dumps([page[-1]["waste"], page[-1]["_id"]]) if len(page) == limit else ""
        return {stored["_id"]: _history(stored) for stored in page}, token


def _masked(stored: Document) -> Document:
    """Format 1 held the best configuration with any secrets in its values."""
    if best := stored["best"]:
        best["values"] = [[name, Masker().named(name, value)] for name, value in best["values"]]
    return stored


def _history(stored: Document | None) -> History:
    if stored is None:
        return History()
    best = stored["best"]
    if best is not None:
        pairs = {name: tuple(map(tuple, best[name])) for name in ("values", "metrics")}
        best = Best(**{**best, **pairs})
    return History(
        runs=tuple(map(load_observation, stored["runs"])),
        best=best,
        shortage=Shortage(**stored["shortage"]) if stored.get("shortage") else None,
        deleted_uids=tuple(stored["deleted_uids"]),
        deleted=stored["deleted"],
    )


def _parse_token(token: str) -> tuple[float, str]:
    try:
        waste, job = json.loads(token)
        return float(waste), str(job)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InvalidInputError("page_token: give the previous reply's next_page_token") from None
