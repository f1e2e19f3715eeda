"""The leader's rounds of the running runs: it looks at their heartbeats and writes their accounts.

Rounds and writes grow rarer as the runs grow in number and in age, so their cost stays small.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

from trimtab_collector.fleet.bookkeeper import Bookkeeper, activity_in
from trimtab_collector.fleet.decisions.activity import (
    Activity,
    Look,
    holders_among,
    host_of,
    look_at,
)
from trimtab_collector.fleet.ledger import key_of
from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.summary import MemberKind
from trimtab_protos.trimtab.collector.v1 import IdleJob
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document

_SHORTEST_PAUSE_SECONDS = 2.0
_PAUSE_FOR_EACH_RUN_SECONDS = 0.012
# An account is written again when its run has grown a tenth older, within these bounds.
_WRITE_EVERY_SECONDS = (10.0, 600.0)
# The others' reports are not held up for longer than this many runs take.
_RUNS_AT_ONCE = 100


class Watch:
    def __init__(self, bookkeeper: Bookkeeper, load: Load, announce_after: float) -> None:
        self._bookkeeper, self._ledger = bookkeeper, bookkeeper.ledger
        self._load, self._announce_after = load, announce_after
        # By account: its run's id, and when it is next written.
        self._due: dict[str, tuple[str, float]] = {}
        self._announced: dict[str, str] = {}

    async def run(self) -> None:
        try:
            while True:
                await self._round()
                pause = len(self._due) * _PAUSE_FOR_EACH_RUN_SECONDS
                await asyncio.sleep(max(_SHORTEST_PAUSE_SECONDS, pause))
        except asyncio.CancelledError:
            # The next leader carries on from the store, and what is here would go stale.
            for known in (self._bookkeeper.seen, self._due, self._announced):
                known.clear()
            raise

    async def _round(self) -> None:
        bookkeeper, seen = self._bookkeeper, self._bookkeeper.seen
        found = await bookkeeper.detector.catalog.running("job", "job_uid", "attempt", "started_at")
        runs = {key_of(run): run for run in found}
        if new := [key for key in runs if key not in seen]:
            stored = await self._ledger.find(new, "activity")
            seen |= {key: activity_in(stored.get(key, {})) for key in new}
        members, holders = await self._members() if runs else ({}, {})
        now, due, idle = time.time(), list[str](), dict[str, IdleJob]()
        for index, (key, run) in enumerate(runs.items(), 1):
            on_hosts = members.get((run["_id"], run["attempt"]), {})
            looks = {host: look_at(there, holders) for host, there in on_hosts.items()}
            for host, look in looks.items():
                seen[key].setdefault(host, Activity()).see(look, bookkeeper.idle_after, len(looks))
            spell = self._idle_spell(key, run, looks, on_hosts)
            if spell and spell.id != self._announced.get(key):
                idle[key] = spell
            if key in idle or now >= self._due.get(key, ("", 0.0))[1]:
                due.append(key)
            if index % _RUNS_AT_ONCE == 0:
                await asyncio.sleep(0)
                await bookkeeper.load.spare_time()
        gone = [key for key in seen if key not in runs]
        ended = [self._due[key][0] for key in gone if key in self._due]
        run_ids = [*ended, *(runs[key]["_id"] for key in due)]
        for first in range(0, len(run_ids), _RUNS_AT_ONCE):
            await self._load.spare_time()
            await bookkeeper.write_by_id(run_ids[first : first + _RUNS_AT_ONCE])
        shortest, longest = _WRITE_EVERY_SECONDS
        for key in due:
            age = now - runs[key]["started_at"].timestamp()
            self._due[key] = runs[key]["_id"], now + min(max(shortest, age / 10), longest)
        for key in gone:
            for known in (seen, self._due, self._announced):
                known.pop(key, None)
        for key, spell in idle.items():
            await self._ledger.announce_once(key, spell.id, Event.new("job.idle", spell.job, spell))
            self._announced[key] = spell.id

    async def _members(
        self,
    ) -> tuple[dict[tuple[str, int], dict[str, list[Document]]], Mapping[str, int]]:
        """The running members by attempt and host, and how many runs have each GPU open."""
        members: dict[tuple[str, int], dict[str, list[Document]]] = {}
        async for member in self._bookkeeper.members.running():
            # One that has yet to report would seem to have no GPU open.
            if member["sequence"] >= 0 and member.get("kind") != MemberKind.CONTROLLER:
                attempt = member["run_id"], member["attempt"]
                members.setdefault(attempt, defaultdict(list))[host_of(member)].append(member)
        opened = {
            (gpu[0], member["run_id"])
            for on_hosts in members.values()
            for there in on_hosts.values()
            if holders_among(there)
            for member in there
            for gpu in member.get("gpus", ())
        }
        return members, Counter(uuid for uuid, _ in opened)

    def _idle_spell(
        self, key: str, run: Document, looks: dict[str, Look], members: dict[str, list[Document]]
    ) -> IdleJob | None:
        """Set if the whole run has been idle for long enough to tell somebody."""
        quiet = [look.quiet for look in looks.values() if look.quiet]
        if not quiet or len(quiet) < len(looks):
            return None
        since = max(start for start, _ in quiet)
        if min(end for _, end in quiet) - since < self._announce_after:
            return None
        owners = [each for there in members.values() for each in there if each["owner"]]
        asked = [each.get("requested") or {} for each in owners]
        gpus = sum(each.get("gpus", 0.0) for each in asked)
        return IdleJob(
            id=f"{key}-{round(since)}",
            job=run["job"],
            job_uid=run["job_uid"],
            run_id=run["_id"],
            attempt=run["attempt"],
            hosts=sorted(looks),
            gpus=max(gpus, sum(look.gpus for look in looks.values())),
            cpu_cores=sum(each.get("cpu_cores", 0.0) for each in asked),
            idle_since=datetime.fromtimestamp(since, UTC),
        )
