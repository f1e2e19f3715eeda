"""The stored switches: one document for each job, which holds its latest changes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from trimtab_core.errors import NotFoundError
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Query, Store
from trimtab_switch.decisions.changes import Change, initial_state, next_state
from trimtab_switch.switches.fanout import Fanout, Subscription

_KEPT_CHANGES = 200
_KEPT_CHANGES_BYTES = 2**20
_KEPT_RUN_IDS = 100
# A deleted job is remembered for longer than events are, so that a late one cannot revive it.
_TOMBSTONE = timedelta(days=30)
_LIVE = {"deleted_at": None}
_LATEST_CHANGE = {"changes": {"$slice": -1}}


@dataclass(frozen=True)
class Job:
    uid: str
    name: str
    latest_run_id: str
    state: SwitchState


class SwitchStore:
    """Documents go by the job's uid, so a new job never inherits a deleted namesake's switches."""

    def __init__(self, store: Store) -> None:
        self._fanout = Fanout()
        self._jobs = store.collection(
            "jobs",
            indexes=[
                Index([("name", 1), ("run_started_at", -1)]),
                Index([("run_ids", 1)]),
                Index([("check_at", 1)]),
                Index([("deleted_at", 1)], expire_seconds=_TOMBSTONE.total_seconds()),
            ],
            has_outbox=True,
        )

    async def find(self, query: Query) -> Job | None:
        """The job that matches a query on `_id`, `name` or `run_ids`, unless it is deleted."""
        stored = await self._jobs.find_one(
            {**query, **_LIVE}, fields=_LATEST_CHANGE, sort=[("run_started_at", -1)]
        )
        return _job(stored) if stored else None

    async def register(self, uid: str, name: str, run_id: str, started_at: datetime) -> Job | None:
        """Note a job's run. Returns None if the job has been deleted."""

        async def decide(stored: Document | None) -> Edit | None:
            latest = {"latest_run_id": run_id, "run_started_at": started_at}
            if stored is None:
                return Edit({"name": name, "run_ids": [run_id], "changes": [], **_LIVE, **latest})
            if stored["deleted_at"] or run_id in stored["run_ids"]:
                return None
            run_ids = [*stored["run_ids"], run_id][-_KEPT_RUN_IDS:]
            is_latest = started_at >= stored["run_started_at"]
            return Edit({"run_ids": run_ids, **(latest if is_latest else {})})

        stored = await self._jobs.edit(uid, decide)
        return _job(stored) if stored and not stored["deleted_at"] else None

    async def delete(self, uid: str) -> None:
        async def mark_deleted(stored: Document | None) -> Edit | None:
            if stored and stored["deleted_at"]:
                return None
            return Edit({"deleted_at": datetime.now(UTC), "changes": [], "check_at": None})

        await self._jobs.edit(uid, mark_deleted)
        self._fanout.end(uid)

    async def change(self, uid: str, change: Change) -> SwitchState:
        return await self.change_if(uid, lambda _: change)

    async def change_if(
        self, uid: str, choose: Callable[[SwitchState], Change | None]
    ) -> SwitchState:
        """Make the change, if any, that `choose` gives for the current state.

        It is saved before the subscribers are told, so that a failed call has no effect.
        """

        async def decide(stored: Document | None) -> Edit | None:
            if stored is None or stored["deleted_at"]:
                raise NotFoundError("no such job: it has been deleted")
            state = _job(stored).state
            change = choose(state)
            if change is None:
                return None
            now = datetime.now(UTC)
            state = next_state(state, change, now)
            counts_steps = any(switch.steps for switch in state.switches)
            expiries = [switch.expires_at for switch in state.switches if switch.expires_at]
            fields = {
                "changes": _trimmed([*stored["changes"], bytes(state)]),
                "state_revision": state.revision,
                "check_at": now if counts_steps else min(expiries, default=None),
            }
            return Edit(fields, [Event.new("switch.changed", state.job, state)])

        stored = await self._jobs.edit(uid, decide)
        assert stored is not None
        self._tell_subscribers(stored)
        return _job(stored).state

    async def history(self, uid: str) -> list[SwitchState]:
        stored = await self._jobs.find_one({"_id": uid})
        return [SwitchState.parse(each) for each in reversed(stored["changes"])] if stored else []

    async def with_limits_to_check(self) -> list[Job]:
        """The jobs with a switch that is out of time, or that counts steps."""
        due = await self._jobs.find(
            {"check_at": {"$lte": datetime.now(UTC)}}, fields=_LATEST_CHANGE
        )
        return [_job(stored) for stored in due]

    @asynccontextmanager
    async def subscribe(self, job: Job) -> AsyncIterator[Subscription]:
        with self._fanout.subscribe(job.state) as subscription:
            # Something may have changed since the caller read the job.
            await self.catch_up([job.uid])
            yield subscription

    async def on_switch_changed(self, event: Event) -> None:
        uid, revision = str(event.data.get("job_uid")), event.data.get("revision")
        if self._fanout.oldest_revision(uid) not in (None, revision):
            await self.catch_up([uid])

    async def catch_up(self, uids: list[str] | None = None) -> None:
        """Tell this replica's subscribers whatever the store has that they have not."""
        uids = uids or self._fanout.job_uids
        if not uids:
            return
        fields = {"state_revision": 1, "deleted_at": 1}
        stale = []
        for head in await self._jobs.find({"_id": {"$in": uids}}, fields=fields):
            oldest = self._fanout.oldest_revision(head["_id"])
            if head["deleted_at"]:
                self._fanout.end(head["_id"])
            elif oldest is not None and oldest < head.get("state_revision", 0):
                stale.append(self._jobs.find_one({"_id": head["_id"]}))
        for stored in await asyncio.gather(*stale):
            if stored is not None:
                self._tell_subscribers(stored)

    def _tell_subscribers(self, stored: Document) -> None:
        oldest = self._fanout.oldest_revision(stored["_id"])
        if oldest is not None and (missed := stored.get("state_revision", 0) - oldest) > 0:
            states = [SwitchState.parse(each) for each in stored["changes"][-missed:]]
            self._fanout.publish(stored["_id"], states)


def _job(stored: Document) -> Job:
    uid, name, changes = stored["_id"], stored["name"], stored["changes"]
    state = SwitchState.parse(changes[-1]) if changes else initial_state(name, uid)
    return Job(uid, name, stored["latest_run_id"], state)


def _trimmed(changes: list[bytes]) -> list[bytes]:
    changes = changes[-_KEPT_CHANGES:]
    while len(changes) > 1 and sum(map(len, changes)) > _KEPT_CHANGES_BYTES:
        del changes[0]
    return changes
