"""The launchers and ranks of runs, a document each, so that no two write to the same one."""

import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.heartbeat import SILENT_AFTER, heartbeat_of
from trimtab_core.errors import NotFoundError
from trimtab_core.messages import from_plain, to_plain
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Counters, Member, Resources, Site, Usage
from trimtab_runtime.access import caller
from trimtab_runtime.store import Document, Index, Store

UNKNOWN_MEMBER = "member_id: it has not joined a run, or its job has been deleted"

_STORED_AS_GIVEN = ("rank", "owner", "role", "host", "pid", "kind")
_RUNNING = {"state": RunState.RUNNING}
# The condition on `seen_at` is always true, and makes MongoDB use its index.
_ALL_RUNNING = {**_RUNNING, "seen_at": {"$gt": datetime.fromtimestamp(0, UTC)}}
_TOTALS = {
    name: [field.name for field in dataclasses.fields(totals)]
    for name, totals in (("usage", Usage), ("counters", Counters))
}
_PLACE = ("job", "run_id", "attempt", "rank", "owner", "role", "host", "state")


@dataclasses.dataclass(frozen=True)
class Membership:
    """Where a member belongs."""

    member_id: str
    job: str
    run_id: str
    attempt: int
    rank: int | None
    owner: bool
    role: str
    host: str
    state: str
    # Its whole document, as it was read.
    stored: Document


class Members:
    def __init__(self, store: Store) -> None:
        # No member's silence begins before this, since an overloaded collector may be its cause.
        self.all_excused_until = self._shared_excuse = datetime.fromtimestamp(0, UTC)
        self._excuses = store.collection("excuses")
        self._members = store.collection(
            "members",
            indexes=[
                Index([("run_id", 1), ("attempt", 1), ("state", 1), ("owner", 1)]),
                Index([("job", 1)]),
                Index([("seen_at", 1)], where=_RUNNING),
                # For the queries that each join or leave makes, which must not read every member.
                Index([("run_id", 1), ("rank", 1), ("attempt", 1)], where=_RUNNING),
                Index([("site.pod_uid", 1)], where=_RUNNING),
            ],
        )

    async def add(self, member: Member, *, job: str, run_id: str, attempt: int) -> None:
        now = datetime.now(UTC)
        await self._members.insert(
            {
                "_id": member.id,
                "job": job,
                "run_id": run_id,
                "attempt": attempt,
                **{name: getattr(member, name) for name in _STORED_AS_GIVEN},
                "requested": to_plain(member.requested),
                "site": to_plain(member.site),
                "state": RunState.RUNNING,
                "joined_at": member.joined_at or now,
                "seen_at": now,
                "sequence": -1,
                "token_id": caller().token_id,
            }
        )

    async def find(self, member_id: str) -> Membership | None:
        document = await self._members.find_one({"_id": member_id})
        if document is None:
            return None
        return Membership(member_id, **{name: document[name] for name in _PLACE}, stored=document)

    async def latest_owner(self, run_id: str, kind: str) -> Membership | None:
        """Of the run's owners of this kind, one from the latest attempt that has any."""
        query = {"run_id": run_id, "owner": True, "kind": kind}
        found = await self._members.find_one(query, fields={"_id": 1}, sort=[("attempt", -1)])
        return await self.find(found["_id"]) if found else None

    async def get(self, member_id: str) -> Membership:
        if found := await self.find(member_id):
            return found
        raise NotFoundError(UNKNOWN_MEMBER)

    async def record(
        self, member: Membership, report: native.ReportRequest, pause: float, further: Document
    ) -> None:
        """Keep a report's totals and `further` fields, unless a later report's are here already."""
        now = datetime.now(UTC)
        update = heartbeat_of(report, member.stored.get("counters", {}), now)
        fields = update["$set"]
        fields |= {**further, "excused_until": now + timedelta(seconds=pause)}
        for name, totals in _TOTALS.items():
            if report.HasField(name):
                sent = getattr(report, name)
                fields[name] = {total: getattr(sent, total) for total in totals}
        older = {"_id": report.member_id, "sequence": {"$lte": report.sequence}}
        await self._members.update(older, update)

    async def end(
        self, member_id: str, state: RunState, exit_code: int | None, at: datetime | None = None
    ) -> None:
        ending = {"state": state, "exit_code": exit_code, "seen_at": at or datetime.now(UTC)}
        await self._members.update({"_id": member_id}, {"$set": ending})

    async def revise_pod(
        self, uid: str, site: Site, requested: Resources, *, oom_killed: bool
    ) -> None:
        fields = {"site": to_plain(site), "requested": to_plain(requested)}
        await self._members.update(
            {"_id": uid}, {"$set": fields, "$max": {"oom_killed": oom_killed}}
        )

    async def end_pod(
        self, run_id: str, uid: str, state: RunState, exit_code: int | None, at: datetime | None
    ) -> None:
        """Ends a pod, and the processes in it that were killed before they could leave."""
        inside = {**_RUNNING, "run_id": run_id, "site.pod_uid": uid, "owner": False}
        await self._members.update_many(inside, {"$set": {"state": state}})
        await self.end(uid, state, exit_code, at)

    async def revive(self, member_id: str) -> None:
        await self._members.update(
            {"_id": member_id, "state": RunState.LOST},
            {"$set": {"state": RunState.RUNNING, "seen_at": datetime.now(UTC)}},
        )

    async def carry_over(self, run_id: str, attempt: int) -> None:
        """Move the launchers that outlive a restart of their ranks into the new attempt."""
        launchers = {**_RUNNING, "run_id": run_id, "attempt": {"$lt": attempt}, "rank": None}
        await self._members.update_many(launchers, {"$set": {"attempt": attempt}})

    def excuse_all(self, seconds: float) -> None:
        until = datetime.now(UTC) + timedelta(seconds=seconds)
        self.all_excused_until = max(self.all_excused_until, until)

    async def share_excuse(self) -> None:
        """Every replica judges every member, so each must know when another is overloaded."""
        if (until := self.all_excused_until) > self._shared_excuse:
            await self._excuses.update({"_id": "all"}, {"$max": {"until": until}}, upsert=True)
        if stored := await self._excuses.find_one({"_id": "all"}):
            self._shared_excuse = max(until, stored["until"])
            self.all_excused_until = max(self.all_excused_until, stored["until"])

    async def excuse(
        self, may_speak_for: Mapping[str, Callable[[str], bool]], seconds: float
    ) -> None:
        """Excuses each of these members, by id, if its test passes for the member's job."""
        found = await self._members.find({"_id": {"$in": list(may_speak_for)}}, fields={"job": 1})
        ids = [each["_id"] for each in found if may_speak_for[each["_id"]](each["job"])]
        until = datetime.now(UTC) + timedelta(seconds=seconds)
        await self._members.update_many({"_id": {"$in": ids}}, {"$max": {"excused_until": until}})

    async def mark_lost(self, silent_since: datetime, **only: str | int) -> None:
        """`only` narrows it down, as to one `run_id` and `attempt`."""
        if silent_since > self.all_excused_until:
            silent = {**only, **_silent(silent_since, silent_since)}
            await self._members.update_many(silent, {"$set": {"state": RunState.LOST}})

    async def mark_all_lost(self, silent_since: datetime) -> set[str]:
        """Returns the ids of the runs that have lost a member."""
        if silent_since <= self.all_excused_until:
            return set()
        silent = _silent(silent_since, silent_since)
        if found := await self._members.find(silent, fields={"run_id": 1}):
            await self.mark_lost(silent_since)
        return {each["run_id"] for each in found}

    async def tokens_of_the_lost(self, run_id: str, attempt: int) -> set[str]:
        """The ids of the tokens with which an attempt's lost members joined, where known."""
        query = {"run_id": run_id, "attempt": attempt, "state": RunState.LOST}
        found = await self._members.find(query, fields={"token_id": 1})
        return {each["token_id"] for each in found if each.get("token_id")}

    async def silent_ranks(self, unseen_for: timedelta) -> list[Document]:
        """The run, attempt and last report of each rank that should have reported by now."""
        now, wanted = datetime.now(UTC), dict.fromkeys(("run_id", "attempt", "rank", "seen_at"), 1)
        if now - SILENT_AFTER <= self.all_excused_until:
            return []
        query = _silent(now - max(unseen_for, SILENT_AFTER), now - SILENT_AFTER)
        found = await self._members.find(query, fields=wanted)
        return [each for each in found if each["rank"] is not None]

    async def running_ids(self) -> list[str]:
        return [each["_id"] for each in await self._members.find(_ALL_RUNNING, fields={"_id": 1})]

    async def count_running(self) -> int:
        return await self._members.count(_ALL_RUNNING)

    async def has_running(
        self, run_id: str, attempt: int, *, owner: bool = True, seen_since: datetime | None = None
    ) -> bool:
        query: Document = {**_RUNNING, "run_id": run_id, "attempt": attempt, "owner": owner}
        if seen_since is not None and seen_since > self.all_excused_until:
            query["$or"] = [{time: {"$gte": seen_since}} for time in ("seen_at", "excused_until")]
        return await self._members.find_one(query, fields={"_id": 1}) is not None

    async def attempts_with_a_running_owner(self) -> set[tuple[str, int]]:
        wanted = dict.fromkeys(("run_id", "attempt", "owner"), 1)
        found = await self._members.find(_ALL_RUNNING, fields=wanted)
        return {(each["run_id"], each["attempt"]) for each in found if each["owner"]}

    async def of_attempt(
        self, run_id: str, attempt: int, *, owners_only: bool = False
    ) -> list[Member]:
        query: Document = {"run_id": run_id, "attempt": attempt}
        documents = await self._members.find(query | {"owner": True} if owners_only else query)
        members = [_member(document) for document in documents]
        return sorted(members, key=lambda m: (-1 if m.rank is None else m.rank, m.host, m.pid))

    async def of_attempts(
        self, attempts: Mapping[str, int]
    ) -> AsyncIterator[tuple[str, list[Member]]]:
        """Yields each run's id with the members of its given attempt, unless it has none."""
        run_ids = defaultdict(list)
        for run_id, attempt in attempts.items():
            run_ids[attempt].append(run_id)
        query = {"$or": [{"run_id": {"$in": ids}, "attempt": n} for n, ids in run_ids.items()]}
        run_id, members = "", list[Member]()
        async for stored in self._members.scan(query, sort=[("run_id", 1)]):
            if members and stored["run_id"] != run_id:
                yield run_id, members
                members = []
            run_id = stored["run_id"]
            members.append(_member(stored))
        if members:
            yield run_id, members

    async def of_runs(self, run_ids: list[str]) -> list[Document]:
        """The documents of every member of these runs, in every attempt, unparsed."""
        return await self._members.find({"run_id": {"$in": run_ids}})

    async def sequences(self, run_id: str, attempt: int) -> dict[str, int]:
        """The number of each member's latest stored report; -1 before its first."""
        query = {"run_id": run_id, "attempt": attempt}
        found = await self._members.find(query, fields={"sequence": 1})
        return {document["_id"]: document["sequence"] for document in found}

    async def heartbeats(self, run_id: str, attempt: int) -> list[Document]:
        """The ranks' documents, unparsed, for what must look at a thousand of them often."""
        query = {"run_id": run_id, "attempt": attempt, "rank": {"$ne": None}}
        return await self._members.find(query, fields={"usage": 0, "requested": 0})

    async def launchers(self, run_id: str, attempt: int) -> list[Document]:
        """The host, state and last report of each `trimtab run`."""
        query = {"run_id": run_id, "attempt": attempt, "rank": None, "kind": {"$in": ["", None]}}
        wanted = dict.fromkeys(("host", "state", "seen_at", "excused_until"), 1)
        return await self._members.find(query, fields=wanted)

    def running(self) -> AsyncIterator[Document]:
        """The documents of all running members, without their totals."""
        return self._members.scan(_ALL_RUNNING, fields={"usage": 0, "counters": 0}, page=1000)

    async def delete(self, job: str) -> None:
        await self._members.delete({"job": job})


def _silent(seen_before: datetime, excused_before: datetime) -> Document:
    not_excused = {"$not": {"$gte": excused_before}}
    return {**_RUNNING, "seen_at": {"$lt": seen_before}, "excused_until": not_excused}


def _member(document: Document) -> Member:
    member = from_plain(Member, {**document, "_id": None, "joined_at": None, "seen_at": None})
    member.id = document["_id"]
    member.joined_at, member.seen_at = document["joined_at"], document["seen_at"]
    return member
