"""The traced steps, stalls and checkpoints that ranks report, a document for each rank."""

from datetime import UTC, datetime, timedelta

from trimtab_collector.diagnosis.decisions.ranks import Rank, Traced
from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.migrations import scrub_signal
from trimtab_protos.native import collector as native
from trimtab_runtime.store import Document, Index, Store

_KEPT_CHECKPOINTS = 64


class Signals:
    def __init__(self, store: Store, members: Members, retention: timedelta) -> None:
        self._members = members
        self._signals = store.collection(
            "signals",
            indexes=[
                Index([("run_id", 1), ("attempt", 1)]),
                Index([("job", 1)]),
                Index([("received_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            migrations=[scrub_signal],
        )

    async def record(self, member: Membership, report: native.ReportRequest) -> None:
        """Most reports hold none of them, and cost nothing here."""
        now, status, saves = datetime.now(UTC), report.status, report.batch.checkpoints
        fields: Document = {}
        if status.HasField("stall"):
            fields |= {"stall": status.stall.SerializeToString(), "stalled_in": report.sequence}
        if status.HasField("traced"):
            traced, offset = status.traced, report.batch.clock_offset_ns
            fields["traced"] = {
                "first": traced.first,
                "last": traced.last,
                "started_at": datetime.fromtimestamp((traced.start_ns + offset) / 1e9, UTC),
                "ended_at": datetime.fromtimestamp((traced.end_ns + offset) / 1e9, UTC),
                "received_at": now,
                "finished": traced.finished,
            }
        if not (fields or saves.number):
            return
        rows = zip(
            saves.number[-_KEPT_CHECKPOINTS:], saves.duration_ns[-_KEPT_CHECKPOINTS:], strict=True
        )
        checkpoints = {"$each": [[step, ns / 1e9] for step, ns in rows]}
        origin = {"job": member.job, "run_id": member.run_id, "attempt": member.attempt}
        await self._signals.update(
            {"_id": member.member_id, "sequence": {"$lt": report.sequence}},
            {
                "$set": {**origin, **fields, "sequence": report.sequence, "received_at": now},
                "$push": {"checkpoints": {**checkpoints, "$slice": -_KEPT_CHECKPOINTS}},
            },
            upsert=True,
        )

    async def ranks(self, run_id: str, attempt: int) -> list[Rank]:
        members = await self._members.heartbeats(run_id, attempt)
        found = await self._signals.find({"run_id": run_id, "attempt": attempt})
        signals = {each["_id"]: each for each in found}
        joined: dict[tuple[str, int], datetime] = {}
        for member in sorted(members, key=lambda each: each["joined_at"]):
            joined[member["role"], member["rank"]] = member["joined_at"]
        ranks = [
            _rank(member, signals.get(member["_id"], {}))
            for member in members
            # Or else a later process has taken its place.
            if member["seen_at"] >= joined[member["role"], member["rank"]]
        ]
        return sorted(ranks, key=lambda each: (each.rank, each.member_id))

    async def delete(self, job: str) -> None:
        await self._signals.delete({"job": job})


def _rank(member: Document, signal: Document) -> Rank:
    counters = member.get("counters", {})
    is_stalled = "stall" in signal and signal["stalled_in"] >= member["sequence"]
    return Rank(
        member_id=member["_id"],
        **{name: member[name] for name in ("rank", "role", "host", "state", "seen_at")},
        **{name: counters.get(name, 0) for name in ("steps", "last_step", "stepping_seconds")},
        traced=Traced(**signal["traced"]) if "traced" in signal else None,
        stall=native.Stall.FromString(signal["stall"]) if is_stalled else None,
        checkpoints=signal.get("checkpoints", ()),
    )
