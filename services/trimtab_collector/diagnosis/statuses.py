"""The traced steps, stalls and checkpoints that ranks report, and the standstills that launchers
do. Each member has one document."""

from datetime import UTC, datetime, timedelta

from trimtab_collector.diagnosis.decisions.ranks import Launcher, Rank, Traced
from trimtab_collector.jobs.heartbeat import excused_until
from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.jobs.validation import check_range
from trimtab_collector.migrations import scrub_status
from trimtab_core.identity import MAX_RANK
from trimtab_protos.native import collector as native
from trimtab_runtime.store import Document, Index, Store

_KEPT_CHECKPOINTS = 64
_MAX_SECONDS = 10**9
_MAX_STANDSTILL_BYTES = 2**21
_MAX_STILL_RANK_BYTES = 2**17
_MAX_STALL_BYTES = 2**19


class RankStatuses:
    def __init__(self, store: Store, members: Members, retention: timedelta) -> None:
        self._members = members
        self._statuses = store.collection(
            "signals",
            indexes=[
                Index([("run_id", 1), ("attempt", 1)]),
                Index([("job", 1)]),
                Index([("received_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            migrations=[scrub_status],
        )

    async def record(self, member: Membership, report: native.ReportRequest) -> None:
        """Most reports hold no trace, stall or checkpoint, and cause no write."""
        _check(report)
        now, status, saves = datetime.now(UTC), report.status, report.batch.checkpoints
        fields: Document = {}
        if status.HasField("stall"):
            fields |= {"stall": status.stall.SerializeToString(), "stalled_in": report.sequence}
        if report.HasField("standstill"):
            fields["standstill"] = report.standstill.SerializeToString()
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
        columns = saves.number, saves.start_ns, saves.duration_ns
        rows = list(zip(*(column[-_KEPT_CHECKPOINTS:] for column in columns), strict=True))
        added = {
            "checkpoints": [[step, ns / 1e9] for step, _, ns in rows],
            "saved_at": [(at + ns + report.batch.clock_offset_ns) / 1e9 for _, at, ns in rows],
        }
        origin = {"job": member.job, "run_id": member.run_id, "attempt": member.attempt}
        await self._statuses.update(
            {"_id": member.member_id, "sequence": {"$lt": report.sequence}},
            {
                "$set": {**origin, **fields, "sequence": report.sequence, "received_at": now},
                "$push": {k: {"$each": v, "$slice": -_KEPT_CHECKPOINTS} for k, v in added.items()},
            },
            upsert=True,
        )

    async def saved_at(self, run_id: str, attempt: int) -> list[float]:
        """The Unix times at which each rank's latest checkpoints were finished."""
        query = {"run_id": run_id, "attempt": attempt}
        found = await self._statuses.find(query, fields={"saved_at": 1})
        return [time for each in found for time in each.get("saved_at", ())]

    async def ranks(self, run_id: str, attempt: int) -> list[Rank]:
        members = await self._members.heartbeats(run_id, attempt)
        found = await self._statuses.find({"run_id": run_id, "attempt": attempt})
        statuses = {each["_id"]: each for each in found}
        joined: dict[tuple[str, int], datetime] = {}
        for member in sorted(members, key=lambda each: each["joined_at"]):
            joined[member["role"], member["rank"]] = member["joined_at"]
        ranks = [
            _rank(member, statuses.get(member["_id"], {}))
            for member in members
            # Leaves out a process whose place a later one has taken.
            if member["seen_at"] >= joined[member["role"], member["rank"]]
        ]
        return sorted(ranks, key=lambda each: (each.rank, each.member_id))

    async def launchers(self, run_id: str, attempt: int) -> list[Launcher]:
        members = await self._members.launchers(run_id, attempt)
        query = {"run_id": run_id, "attempt": attempt, "standstill": {"$exists": True}}
        found = await self._statuses.find(query, fields={"standstill": 1}) if members else []
        standstills = {
            each["_id"]: native.Standstill.FromString(each["standstill"]) for each in found
        }
        return [
            Launcher(
                m["host"], m["state"], m["seen_at"], standstills.get(m["_id"]), excused_until(m)
            )
            for m in members
        ]

    async def silences(self, at_least: timedelta) -> dict[tuple[str, int], float]:
        """By run and attempt, the seconds for which one of its ranks has not been heard."""
        found, now = await self._members.silent_ranks(at_least), datetime.now(UTC)
        return {(m["run_id"], m["attempt"]): (now - m["seen_at"]).total_seconds() for m in found}

    async def delete(self, job: str) -> None:
        await self._statuses.delete({"job": job})


def _check(report: native.ReportRequest) -> None:
    standstill = report.standstill
    check_range(report.status.stall.ByteSize(), "status.stall's size", _MAX_STALL_BYTES)
    check_range(standstill.ByteSize(), "standstill's size", _MAX_STANDSTILL_BYTES)
    check_range(standstill.seconds, "standstill.seconds", _MAX_SECONDS)
    check_range(standstill.line_seconds, "standstill.line_seconds", _MAX_SECONDS)
    for each in standstill.ranks:
        check_range(each.ByteSize(), "standstill.ranks' size", _MAX_STILL_RANK_BYTES)
        check_range(each.rank, "standstill.ranks.rank", MAX_RANK)
        check_range(each.world_size, "standstill.ranks.world_size", MAX_RANK)
        check_range(each.wakes_in_seconds, "standstill.ranks.wakes_in_seconds", _MAX_SECONDS)


def _rank(member: Document, status: Document) -> Rank:
    counters = member.get("counters", {})
    is_stalled = "stall" in status and status["stalled_in"] >= member["sequence"]
    return Rank(
        member_id=member["_id"],
        **{name: member[name] for name in ("rank", "role", "host", "state", "seen_at")},
        **{name: counters.get(name, 0) for name in ("steps", "last_step", "stepping_seconds")},
        traced=Traced(**status["traced"]) if "traced" in status else None,
        stall=native.Stall.FromString(status["stall"]) if is_stalled else None,
        checkpoints=status.get("checkpoints", ()),
        excused_until=excused_until(member),
    )
