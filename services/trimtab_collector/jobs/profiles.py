"""Each process's latest profile, and the verdict on a run's."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from trimtab_analysis import Verdict, judge
from trimtab_analysis.profiles.run import busy_share, choose_ranks
from trimtab_collector.jobs.members import Membership
from trimtab_protos.native import collector as native
from trimtab_runtime.store import Bulk, Document, Index, Store

_ORIGIN = ("rank", "attempt", "host", "role")
_KEPT_VERDICTS = 64
_MOST_EARLIER_ATTEMPTS = 100
# A shell script may run one Python after another, each as the same rank.
_MOST_PROCESSES_OF_A_RANK = 4


@dataclass(frozen=True)
class Listing:
    """A run's profiles up to some attempt, without their contents."""

    run_id: str
    attempt: int
    entries: list[Document]

    @property
    def version(self) -> str:
        """Changes whenever a profile does. Empty while there is none."""
        sequences = [each["sequence"] for each in self.entries]
        return f"{len(sequences)}/{sum(sequences)}" if sequences else ""


class Profiles:
    def __init__(self, store: Store, retention: timedelta) -> None:
        self._profiles = store.collection(
            "profiles",
            indexes=[
                Index([("run_id", 1), ("attempt", 1)]),
                Index([("job", 1)]),
                Index([("received_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            bulk=Bulk(0.15),
        )
        # An open page asks about the same run again and again.
        self._verdicts: dict[tuple[str, int, str], Verdict] = {}

    async def record(self, member: Membership, report: native.ReportRequest) -> None:
        profile = report.profile
        fields = {
            **{name: getattr(member, name) for name in ("job", "run_id", *_ORIGIN)},
            "sequence": report.sequence,
            "received_at": datetime.now(UTC),
            "busy_share": busy_share(profile),
            "seconds": (profile.slices[-1].end_ns - profile.slices[0].end_ns) / 1e9,
            "packed": profile.SerializeToString(),
        }
        newer = {"_id": member.member_id, "sequence": {"$lt": report.sequence}}
        await self._profiles.update(newer, {"$set": fields}, upsert=True)

    async def listing(self, run_id: str, attempt: int) -> Listing:
        query = {"run_id": run_id, "attempt": {"$lte": attempt}}
        return Listing(run_id, attempt, await self._profiles.find(query, fields={"packed": 0}))

    async def verdict(self, listing: Listing) -> Verdict:
        hosts = {e["rank"]: e["host"] for e in listing.entries if e["attempt"] == listing.attempt}
        if not hosts:
            return Verdict()
        key = (listing.run_id, listing.attempt, listing.version)
        if (verdict := self._verdicts.get(key)) is None:
            verdict = await asyncio.to_thread(judge, await self.chosen(listing), hosts)
            if len(self._verdicts) >= _KEPT_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = verdict
        return verdict

    async def chosen(self, listing: Listing) -> list[native.Profile]:
        """The profiles of as many ranks as are judged, and of one rank in each earlier attempt."""
        by_place: dict[tuple[int, int], list[Document]] = {}
        for entry in sorted(listing.entries, key=lambda each: -each["seconds"]):
            by_place.setdefault((entry["attempt"], entry["rank"]), []).append(entry)
        latest = {rank: found[0] for (n, rank), found in by_place.items() if n == listing.attempt}
        ranks = choose_ranks({rank: each["busy_share"] for rank, each in latest.items()})
        earlier = dict(sorted((p for p in by_place if p[0] < listing.attempt), reverse=True))
        places = list(earlier.items())[:_MOST_EARLIER_ATTEMPTS]
        places += [(listing.attempt, rank) for rank in ranks]
        ids = [each["_id"] for p in places for each in by_place[p][:_MOST_PROCESSES_OF_A_RANK]]
        return list(map(_profile, await self._profiles.find({"_id": {"$in": ids}})))

    async def of_run(self, run_id: str) -> AsyncIterator[native.Profile]:
        async for stored in self._profiles.scan({"run_id": run_id}):
            yield _profile(stored)

    async def delete(self, job: str) -> None:
        await self._profiles.delete({"job": job})
        self._verdicts.clear()


def _profile(stored: Document) -> native.Profile:
    profile = native.Profile.FromString(stored["packed"])
    for name in _ORIGIN:
        setattr(profile, name, stored[name])
    return profile
