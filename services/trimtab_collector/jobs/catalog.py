"""The stored jobs and runs, and the ways to read them. Only `registry.py` writes to them."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.summary import progress_of, usage_of
from trimtab_collector.migrations import scrub_run
from trimtab_core.errors import NotFoundError
from trimtab_core.messages import from_plain
from trimtab_core.names import closest_name
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import Job, Progress, Run, SearchJobsRequest
from trimtab_runtime.access import Identity, caller
from trimtab_runtime.store import Document, Index, Store
from trimtab_runtime.store.listing import LISTING_INDEX, search

# The tag under which runs that failed, ran out of memory or were lost are listed.
TROUBLED = "troubled"
# Matches the runs that have ended, which have an index by the time of their last change.
ENDED = {"ended_at": {"$type": "date"}}

# A deleted job's document stays this long, to carry its event.
_TOMBSTONE = timedelta(days=7)
_LIVE = {"deleted_at": None}
# What a row of a list needs. Decoding whole runs would be most of the work that a row costs.
_IN_BRIEF = dict.fromkeys(
    ("id", "job", "attempt", "state", "started_at", "ended_at", "exit_code", "progress"), 1
) | {"usage.memory_peak_bytes": 1}
_NAMES_TO_SUGGEST_FROM = 1000


class Catalog:
    def __init__(self, store: Store, members: Members) -> None:
        self._members = members
        forget = Index([("deleted_at", 1)], expire_seconds=_TOMBSTONE.total_seconds())
        self.jobs = store.collection("jobs", indexes=[forget, LISTING_INDEX], has_outbox=True)
        self.runs = store.collection(
            "runs",
            indexes=[
                Index([("job", 1), ("started_at", -1)]),
                Index([("state", 1)], where={"state": RunState.RUNNING}),
                Index([("changed_at", 1)], where=ENDED),
                LISTING_INDEX,
            ],
            migrations=[scrub_run],
            has_outbox=True,
        )

    async def running(self, *fields: str) -> list[Document]:
        """These fields of every running run."""
        return await self.runs.find({"state": RunState.RUNNING}, fields=dict.fromkeys(fields, 1))

    async def find_job(self, name: str) -> Job:
        stored = await self.jobs.find_one({"_id": name, **_LIVE})
        if stored is None:
            known = await self.jobs.find(
                _LIVE | caller().query("_id"),
                fields={"_id": 1},
                sort=[("_id", 1)],
                limit=_NAMES_TO_SUGGEST_FROM,
            )
            close = closest_name(name, [job["_id"] for job in known])
            cure = f"did you mean {close}?" if close else "`trimtab jobs` lists them"
            raise NotFoundError(f"no such job: {name}; {cure}")
        return _job(stored)

    async def was_deleted_after(self, name: str, time: datetime) -> bool:
        found = await self.jobs.find_one({"_id": name, "last_deleted_at": {"$gt": time}})
        return found is not None

    async def get_run(self, run_id: str) -> Run:
        stored = await self.runs.find_one({"_id": run_id})
        if stored is None:
            raise _no_such_run(run_id)
        return run_from(stored)

    async def run_for(self, who: Identity, run_id: str) -> Run:
        """Another team's run is answered like one that does not exist."""
        run = await self.get_run(run_id)
        if not who.reaches(run.job):
            raise _no_such_run(run_id)
        return run

    async def latest_run(self, job: Job) -> Run:
        """A job names its new run just before that is stored. Until then, it is the one before."""
        stored = await self.runs.find_one({"_id": job.id}) or await self.runs.find_one(
            {"job": job.name}, sort=[("started_at", -1)]
        )
        if stored is None:
            raise NotFoundError(f"{job.name} has no run yet; try again in a moment")
        return run_from(stored)

    async def refresh(self, runs: Iterable[Run]) -> None:
        """Fill in what the members of running runs have reported since those last changed."""
        running = {run.id: run for run in runs if run.state == RunState.RUNNING}
        for run in running.values():
            run.usage, run.progress = [], Progress()
        if attempts := {run.id: run.attempt for run in running.values()}:
            async for run_id, members in self._members.of_attempts(attempts):
                run = running[run_id]
                run.usage, run.progress = usage_of(members), progress_of(members)

    async def list_jobs(self, who: Identity, after: str, limit: int) -> list[Job]:
        page = await self.jobs.find(
            {"_id": {"$gt": after}, **_LIVE, **who.query("_id")}, sort=[("_id", 1)], limit=limit
        )
        jobs = [_job(stored) for stored in page]
        stored_runs = await self.runs.find({"_id": {"$in": [job.id for job in jobs]}})
        runs = {stored["_id"]: run_from(stored) for stored in stored_runs}
        for job in jobs:
            job.run = runs.get(job.id)
            job.state = job.run.state if job.run else RunState.LOST
        return jobs

    async def list_runs(self, job: str, limit: int) -> list[Run]:
        await self.find_job(job)
        page = await self.runs.find({"job": job}, sort=[("started_at", -1)], limit=limit)
        return [run_from(stored) for stored in page]

    async def search(self, who: Identity, request: SearchJobsRequest) -> tuple[list[Document], str]:
        """A page of runs as `stored_runs` gives them, and the next page's token."""
        page, token = await search(
            self.runs if request.only else self.jobs,
            request.text,
            tags=filter(None, [request.only]),
            within=who.query("job" if request.only else "_id"),
            since=request.since,
            page_size=request.page_size,
            page_token=request.page_token,
        )
        if request.only:
            return await self._marking_latest(page), token
        ids = [job["run_id"] for job in page]
        found = await self.runs.find({"_id": {"$in": ids}}, fields=_IN_BRIEF)
        runs = {run["_id"]: run | {"latest": True} for run in found}
        return [runs[run_id] for run_id in ids if run_id in runs], token

    async def stored_runs(self, job: str, limit: int) -> list[Document]:
        """Newest first. Each has the key "latest", which says whether it is its job's latest."""
        order = [("started_at", -1)]
        runs = await self.runs.find({"job": job}, fields=_IN_BRIEF, sort=order, limit=limit)
        return await self._marking_latest(runs)

    async def _marking_latest(self, runs: Sequence[Document]) -> list[Document]:
        names = list({run["job"] for run in runs})
        jobs = await self.jobs.find({"_id": {"$in": names}}, fields={"run_id": 1})
        latest = {job["run_id"] for job in jobs}
        return [run | {"latest": run["_id"] in latest} for run in runs]


def run_from(stored: Document) -> Run:
    run = from_plain(Run, {**stored, "_id": None, "started_at": None, "ended_at": None})
    run.started_at, run.ended_at = stored["started_at"], stored["ended_at"]
    return run


def _no_such_run(run_id: str) -> NotFoundError:
    return NotFoundError(f"no such run: {run_id}; `trimtab jobs --json` lists the ids")


def _job(stored: Document) -> Job:
    return Job(
        name=stored["_id"], id=stored["run_id"], uid=stored["uid"], created_at=stored["created_at"]
    )
