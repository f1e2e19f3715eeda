"""Stored claims. Of a claim and an ending, the later wins, in whichever order they arrive."""

import asyncio
from collections.abc import Awaitable, Sequence
from datetime import UTC, datetime, timedelta

from trimtab_collector.attribution.mappings import Change, Claim, Gauge, Link
from trimtab_collector.jobs.ordering import microseconds
from trimtab_runtime.store import Document, Index, Store


class Claims:
    def __init__(self, store: Store, event_retention: timedelta) -> None:
        self._claims = store.collection(
            "claims", indexes=[Index([("scopes", 1)]), Index([("at", 1)])]
        )
        # An ending is remembered for as long as an earlier event could still come.
        forget = Index([("saved_at", 1)], expire_seconds=2 * event_retention.total_seconds())
        self._endings = store.collection("claim_endings", indexes=[forget])

    async def apply(self, change: Change, time: datetime | None = None) -> None:
        """Without a `time` the change is the latest, whatever the clocks of earlier ones said."""
        at = microseconds(time) if time else await self._later_than_all(change)
        # What replaces a set must not end the claims that it makes itself.
        await self._end(change.ends, at - 1 if change.claims else at)
        await self._make(change.claims, at)
        if change.if_last:
            holding, dependent = change.if_last
            # A late claim that we have just ended may be stored for a moment yet.
            others = {"scopes": holding, "_id": {"$nin": list(change.ends)}}
            if await self._claims.find_one(others, fields={"_id": 1}) is None:
                await self._end([dependent], at)

    async def links(self) -> list[Link]:
        """The link of every claim, oldest first."""
        stored = await self._claims.find({}, fields={"gauge": 1, "values": 1}, sort=[("at", 1)])
        return [Link(Gauge(each["gauge"]), tuple(each["values"])) for each in stored]

    async def _later_than_all(self, change: Change) -> int:
        scopes = [*change.ends, *(change.if_last or ()), *(c.scopes[0] for c in change.claims)]
        claims = await self._claims.find({"scopes": {"$in": scopes}})
        known = [each["at"] + 1 for each in (*claims, *await self._endings_of(change.claims))]
        return max([microseconds(datetime.now(UTC)), *known])

    async def _end(self, scopes: Sequence[str], at: int) -> None:
        if not scopes:
            return
        ended = {"$max": {"at": at}, "$set": {"saved_at": datetime.now(UTC)}}
        await asyncio.gather(
            *(self._endings.update({"_id": scope}, ended, upsert=True) for scope in scopes)
        )
        await self._claims.delete({"scopes": {"$in": list(scopes)}, "at": {"$lte": at}})

    async def _make(self, claims: Sequence[Claim], at: int) -> None:
        def store(claim: Claim) -> Awaitable[bool]:
            gauge, values = claim.link
            fields = {"gauge": gauge.value, "values": values, "scopes": claim.scopes, "at": at}
            older = {"_id": claim.scopes[0], "at": {"$lt": at}}
            return self._claims.update(older, {"$set": fields}, upsert=True)

        await asyncio.gather(*map(store, claims))
        # Checked after the write, so that an ending that is handled meanwhile misses nothing.
        for ending in await self._endings_of(claims):
            if ending["at"] >= at:
                await self._claims.delete({"scopes": ending["_id"], "at": {"$lte": ending["at"]}})

    async def _endings_of(self, claims: Sequence[Claim]) -> list[Document]:
        scopes = list({scope for claim in claims for scope in claim.scopes})
        return await self._endings.find({"_id": {"$in": scopes}}) if scopes else []
