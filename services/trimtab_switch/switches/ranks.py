"""Which ranks are connected, to any replica, and which revision each follows."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from trimtab_core.errors import AlreadyExistsError, NotFoundError, UnavailableError
from trimtab_protos.trimtab.switch.v1 import AcknowledgeRequest, SwitchApplied, WatchRequest
from trimtab_runtime.access import caller
from trimtab_runtime.events import Event
from trimtab_runtime.store import Index, Query, Store
from trimtab_runtime.tasks import Tasks
from trimtab_switch.decisions.delivery import Follower
from trimtab_switch.switches.store import Job

HEARTBEAT_SECONDS = 5.0
# A replica that is killed cannot say that its ranks have gone; its heartbeats stop instead.
_STALE = timedelta(seconds=3 * HEARTBEAT_SECONDS)
_FORGOTTEN = timedelta(hours=1)


class Ranks:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._tasks = tasks
        self._connections: dict[str, str] = {}
        forget = Index([("seen_at", 1)], expire_seconds=_FORGOTTEN.total_seconds())
        by_run = Index([("job_uid", 1), ("run_id", 1)])
        self._ranks = store.collection("ranks", indexes=[by_run, forget], has_outbox=True)

    @asynccontextmanager
    async def connected(self, job: Job, request: WatchRequest) -> AsyncIterator[None]:
        connection = str(uuid.uuid4())
        fields = {
            "job": job.name,
            "job_uid": job.uid,
            "run_id": request.run_id,
            "rank": request.rank,
            "world_size": request.world_size,
            "connection": connection,
            "seen_at": datetime.now(UTC),
        }
        self._connections[connection] = request.member_id
        try:
            own = {"_id": request.member_id, **caller().query("job")}
            change = {"$set": fields, "$setOnInsert": {"applied": -1, "finished": []}}
            # The first try also fails if the rank's former connection makes the document meanwhile.
            for _ in range(2):
                if await self._ranks.update(own, change, upsert=True):
                    break
            else:
                raise AlreadyExistsError("member_id: it is taken; give a random one")
            yield
        finally:
            del self._connections[connection]
            # The write gets a task of its own, because this task is usually being cancelled.
            self._tasks.spawn("disconnect", self._disconnect(request.member_id, connection))

    async def acknowledge(self, request: AcknowledgeRequest) -> None:
        rank = await self._ranks.find_one({"_id": request.member_id})
        if rank is None or not caller().reaches(rank["job"]):
            raise NotFoundError("member_id: this rank is not watching; call Watch first")
        applied = SwitchApplied(rank["job"], rank["run_id"], rank["rank"], request.revision)
        is_news = request.revision > max(rank["applied"], 0)
        await self._ranks.update(
            {"_id": request.member_id, "applied": {"$lte": request.revision}},
            {"$set": {"applied": request.revision, "finished": request.finished_switches}},
            events=[Event.new("switch.applied", rank["job"], applied)] if is_news else [],
        )

    async def followers(self, job_uid: str, run_id: str | None = None) -> list[Follower]:
        query: Query = {"job_uid": job_uid, **({"run_id": run_id} if run_id else {})}
        fresh = datetime.now(UTC) - _STALE
        return [
            Follower(
                rank=rank["rank"],
                world_size=rank["world_size"],
                connected=rank["connection"] is not None and rank["seen_at"] > fresh,
                revision=rank["applied"],
                finished_switches=rank["finished"],
            )
            for rank in await self._ranks.find(query)
        ]

    async def with_a_finished_rank(self, job_uids: list[str]) -> set[str]:
        """Those of the jobs in which some rank has traced all the steps of a switch."""
        if not job_uids:
            return set()
        query = {"job_uid": {"$in": job_uids}, "finished.0": {"$exists": True}}
        return {rank["job_uid"] for rank in await self._ranks.find(query, fields={"job_uid": 1})}

    async def heartbeat(self) -> None:
        if self._connections:
            await self._ranks.update_many(
                {"_id": {"$in": list(self._connections.values())}},
                {"$set": {"seen_at": datetime.now(UTC)}},
            )

    async def _disconnect(self, member_id: str, connection: str) -> None:
        with suppress(UnavailableError):
            await self._ranks.update(
                {"_id": member_id, "connection": connection}, {"$set": {"connection": None}}
            )
