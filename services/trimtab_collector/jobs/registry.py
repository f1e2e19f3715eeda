"""Jobs and runs, and the events that their changes owe.

There are no transactions, so a run's state is never counted up or down: `settle` works it out
from the members, and may be called by anyone, at any time and any number of times.
"""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from weakref import WeakValueDictionary

from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.summary import (
    LOST,
    RUNNING,
    SUCCEEDED,
    outcome_of,
    progress_of,
    usage_of,
)
from trimtab_collector.migrations import scrub_run
from trimtab_collector.usage.workloads import Tenant
from trimtab_core.errors import AlreadyExistsError, NotFoundError
from trimtab_core.messages import from_plain, to_plain
from trimtab_core.names import closest_name
from trimtab_protos.trimtab.collector.v1 import (
    Job,
    JobDeleted,
    JoinRequest,
    KubernetesOwner,
    Member,
    Progress,
    Run,
    SearchJobsRequest,
)
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Store
from trimtab_runtime.store.group_commit import GroupCommit
from trimtab_runtime.store.listing import LISTING_INDEX, UNLISTED, listed, search

TROUBLED = "troubled"

# A deleted job's document stays this long, to carry its event.
_TOMBSTONE = timedelta(days=7)
_LIVE = {"deleted_at": None}
# What a row of a list needs. Decoding whole runs would be most of the work that a row costs.
_IN_BRIEF = dict.fromkeys(
    ("id", "job", "attempt", "state", "started_at", "ended_at", "exit_code", "progress"), 1
) | {"usage.memory_peak_bytes": 1}
_SILENCE_BEFORE_A_RESTART = timedelta(seconds=10)
_NAMES_TO_SUGGEST_FROM = 1000


class Registry:
    def __init__(self, store: Store, members: Members, series: Series) -> None:
        self._members = members
        self._series = series
        self._listening_since = datetime.now(UTC)
        self._looks: WeakValueDictionary[str, GroupCommit[None, None]] = WeakValueDictionary()
        # Each removes what is kept elsewhere of the job whose name it is given.
        self.on_delete: list[Callable[[str], Awaitable[None]]] = []
        self._jobs = store.collection(
            "jobs",
            indexes=[
                Index([("deleted_at", 1)], expire_seconds=_TOMBSTONE.total_seconds()),
                LISTING_INDEX,
            ],
            has_outbox=True,
        )
        self._runs = store.collection(
            "runs",
            indexes=[
                Index([("job", 1), ("started_at", -1)]),
                Index([("state", 1)], where={"state": RUNNING}),
                LISTING_INDEX,
            ],
            migrations=[scrub_run],
            has_outbox=True,
        )

    async def join(
        self, request: JoinRequest, member: Member, *, owner: KubernetesOwner | None = None
    ) -> int:
        """Register the job, the run and the member, as far as each is new. Returns the attempt."""
        if known := await self._members.find(member.id):
            await self.settle_with_peers(known.run_id)
            return known.attempt
        earlier = await self._runs.find_one({"_id": request.run_id})
        _check_same_job(earlier, request)
        started_at = datetime.now(UTC) - timedelta(seconds=request.age_seconds)
        if earlier is not None and member.owner:
            await self._end_if_killed(earlier, started_at - _SILENCE_BEFORE_A_RESTART)
        job_uid = await self._register_job(request, started_at)

        async def begin_attempt(stored: Document | None) -> Edit | None:
            _check_same_job(stored, request)
            if stored is not None and not _is_restart(stored, request, member):
                is_first_rank = request.rendezvous and not stored.get("rendezvous")
                return Edit({"rendezvous": request.rendezvous}) if is_first_rank else None
            run = Run(
                id=request.run_id,
                job=request.job,
                job_uid=job_uid,
                attempt=stored["attempt"] + 1 if stored else 1,
                state=RUNNING,
                started_at=started_at,
                # A rank that restarts under a launcher knows less of the command than it does.
                command=stored["command"] if stored and not member.owner else request.command,
                labels=stored.get("labels", []) if stored and not member.owner else request.labels,
                owner=owner or (_run(stored).owner if stored else None),
            )
            edit = _edit(stored, run, ["job.started"])
            begun_by = {"restarts": request.restarts, "rendezvous": request.rendezvous}
            return Edit({**edit.fields, **begun_by}, edit.events)

        stored = await self._runs.edit(request.run_id, begin_attempt)
        assert stored is not None
        attempt: int = stored["attempt"]
        await self._members.add(member, job=request.job, run_id=request.run_id, attempt=attempt)
        if attempt > 1:
            await self._members.carry_over(request.run_id, attempt)
        # Another member may have ended the run between our two writes.
        await self.settle_with_peers(request.run_id)
        return attempt

    async def settle(
        self, run_id: str, *, publish_usage: bool = False, lost_if_empty: bool = False
    ) -> None:
        """Bring a run's state into line with its members'.

        A run is written before its first member, whose call may have to be repeated after an
        outage. So one without members is left as it is, unless `lost_if_empty`.
        """

        async def decide(stored: Document | None) -> Edit | None:
            if stored is None or (not publish_usage and await self._is_plainly_settled(stored)):
                return None
            run = _run(stored)
            was = run.state
            members = await self._members.of_attempt(run_id, run.attempt)
            if not (members or lost_if_empty):
                return None
            outcome = outcome_of(members)
            if outcome.state == was and not (publish_usage and was == RUNNING):
                return None
            run.state, run.exit_code = outcome.state, outcome.exit_code
            run.usage, run.progress = usage_of(members), progress_of(members)
            owed = ["job.usage"] if run.usage else []
            if run.state == RUNNING:
                run.ended_at = None
                return _edit(stored, run, owed if was == RUNNING else ["job.started"])
            seen = [member.seen_at for member in members if member.seen_at]
            is_past = seen and (run.state == LOST or run.owner)
            run.ended_at = max(seen) if is_past else datetime.now(UTC)
            return _edit(stored, run, [*owed, "job.ended"])

        await self._runs.edit(run_id, decide)

    async def settle_with_peers(self, run_id: str) -> None:
        """`settle`, where all who ask during one look share the next.

        Or each of a thousand ranks that leave together would read all the others.
        """

        async def look(askers: list[None]) -> list[None]:
            await self.settle(run_id)
            return askers

        await self._looks.setdefault(run_id, GroupCommit(look)).submit(None)

    async def revive(self, member: Membership) -> None:
        """A member that was taken for lost has spoken."""
        await self._members.revive(member.member_id)
        await self._members.carry_over(member.run_id, (await self.get_run(member.run_id)).attempt)
        await self.settle_with_peers(member.run_id)

    async def running(self) -> AsyncIterator[tuple[str, datetime, bool]]:
        """Each running run's id, when it last changed, and whether an owner of it still runs."""
        owned = await self._members.attempts_with_a_running_owner()
        wanted = {"attempt": 1, "changed_at": 1}
        async for run in self._runs.scan({"state": RUNNING}, fields=wanted):
            yield run["_id"], run["changed_at"], (run["_id"], run["attempt"]) in owned

    async def tenants(self) -> list[Tenant]:
        """The running runs."""
        wanted = dict.fromkeys(("job", "attempt", "started_at", "labels"), 1)
        runs = await self._runs.find({"state": RUNNING}, fields=wanted)
        parts = await self._members.running_parts()
        return [
            Tenant(
                run["job"],
                run["started_at"],
                parts.get((run["_id"], run["attempt"]), ()),
                run_id=run["_id"],
                attempt=run["attempt"],
                labels=run.get("labels", ()),
            )
            for run in runs
        ]

    async def find_job(self, name: str) -> Job:
        stored = await self._jobs.find_one({"_id": name, **_LIVE})
        if stored is None:
            raise await self._no_such_job(name)
        return _job(stored)

    async def was_deleted_after(self, name: str, time: datetime) -> bool:
        found = await self._jobs.find_one({"_id": name, "last_deleted_at": {"$gt": time}})
        return found is not None

    async def get_run(self, run_id: str) -> Run:
        stored = await self._runs.find_one({"_id": run_id})
        if stored is None:
            raise NotFoundError(f"no such run: {run_id}; `trimtab jobs --json` lists the ids")
        return _run(stored)

    async def refresh(self, runs: Iterable[Run]) -> None:
        """Fill in what the members of running runs have reported since those last changed."""
        running = {run.id: run for run in runs if run.state == RUNNING}
        for run in running.values():
            run.usage, run.progress = [], Progress()
        if attempts := {run.id: run.attempt for run in running.values()}:
            async for run_id, members in self._members.of_attempts(attempts):
                run = running[run_id]
                run.usage, run.progress = usage_of(members), progress_of(members)

    async def list_jobs(self, after: str, limit: int) -> list[Job]:
        page = await self._jobs.find(
            {"_id": {"$gt": after}, **_LIVE}, sort=[("_id", 1)], limit=limit
        )
        jobs = [_job(stored) for stored in page]
        stored_runs = await self._runs.find({"_id": {"$in": [job.id for job in jobs]}})
        runs = {stored["_id"]: _run(stored) for stored in stored_runs}
        for job in jobs:
            job.run = runs.get(job.id)
            job.state = job.run.state if job.run else LOST
        return jobs

    async def list_runs(self, job: str, limit: int) -> list[Run]:
        await self.find_job(job)
        page = await self._runs.find({"job": job}, sort=[("started_at", -1)], limit=limit)
        return [_run(stored) for stored in page]

    async def search(self, request: SearchJobsRequest) -> tuple[list[Document], str]:
        """Runs as they are stored, each with "latest"; and the next page's token."""
        page, token = await search(
            self._runs if request.only else self._jobs,
            request.text,
            tags=filter(None, [request.only]),
            since=request.since,
            page_size=request.page_size,
            page_token=request.page_token,
        )
        if request.only:
            return await self._marking_latest(page), token
        ids = [job["run_id"] for job in page]
        found = await self._runs.find({"_id": {"$in": ids}}, fields=_IN_BRIEF)
        runs = {run["_id"]: run | {"latest": True} for run in found}
        return [runs[run_id] for run_id in ids if run_id in runs], token

    async def stored_runs(self, job: str, limit: int) -> list[Document]:
        """Newest first, each with "latest"."""
        order = [("started_at", -1)]
        runs = await self._runs.find({"job": job}, fields=_IN_BRIEF, sort=order, limit=limit)
        return await self._marking_latest(runs)

    async def _marking_latest(self, runs: Sequence[Document]) -> list[Document]:
        names = list({run["job"] for run in runs})
        jobs = await self._jobs.find({"_id": {"$in": names}}, fields={"run_id": 1})
        latest = {job["run_id"] for job in jobs}
        return [run | {"latest": run["_id"] in latest} for run in runs]

    async def delete_job(self, name: str) -> None:
        """The job's own document goes last, so that a delete that was cut short can be repeated."""
        job = await self.find_job(name)
        await self._members.delete(name)
        await self._series.delete(name)
        for delete in self.on_delete:
            await delete(name)
        await self._runs.delete({"job": name})

        async def bury(stored: Document | None) -> Edit | None:
            if stored is None or stored["deleted_at"] or stored["uid"] != job.uid:
                return None
            event = Event.new("job.deleted", name, JobDeleted(job=name, job_uid=job.uid))
            # The second outlasts the next job of this name.
            times = dict.fromkeys(("deleted_at", "last_deleted_at"), datetime.now(UTC))
            return Edit({**times, **UNLISTED}, [event])

        await self._jobs.edit(name, bury)

    async def _is_plainly_settled(self, stored: Document) -> bool:
        """Without reading every rank, which each of a thousand would cause as it came and went."""
        run_id, attempt, members = stored["_id"], stored["attempt"], self._members
        if await members.has_running(run_id, attempt):
            return bool(stored["state"] == RUNNING)
        if owners := await members.of_attempt(run_id, attempt, owners_only=True):
            return bool(outcome_of(owners).state == stored["state"])
        is_running = await members.has_running(run_id, attempt, owner=False)
        return is_running and stored["state"] == RUNNING

    async def _end_if_killed(self, stored: Document, silent_since: datetime) -> None:
        """A newcomer to a run whose owners have all gone silent is its restart, not their peer."""
        run_id, attempt, members = stored["_id"], stored["attempt"], self._members
        if (
            stored["state"] == RUNNING
            and silent_since > self._listening_since
            and not await members.has_running(run_id, attempt, seen_since=silent_since)
        ):
            if await members.has_running(run_id, attempt):
                await members.mark_run_lost(run_id, attempt, silent_since)
            # Also if another newcomer has just marked them, or this one would join the old attempt.
            await self.settle_with_peers(run_id)

    async def _register_job(self, request: JoinRequest, started_at: datetime) -> str:
        latest = {"run_id": request.run_id, "run_started_at": started_at}
        latest |= listed(request.job, started_at)

        async def decide(stored: Document | None) -> Edit | None:
            if stored is None or stored["deleted_at"]:
                return Edit({"uid": str(uuid.uuid4()), "created_at": started_at, **_LIVE, **latest})
            # A run whose first report an outage delayed must not displace a later one.
            is_later = stored["run_id"] != request.run_id and started_at >= stored["run_started_at"]
            return Edit(latest) if is_later else None

        stored = await self._jobs.edit(request.job, decide)
        assert stored is not None
        return str(stored["uid"])

    async def _no_such_job(self, name: str) -> NotFoundError:
        known = await self._jobs.find(
            _LIVE, fields={"_id": 1}, sort=[("_id", 1)], limit=_NAMES_TO_SUGGEST_FROM
        )
        close = closest_name(name, [job["_id"] for job in known])
        cure = f"did you mean {close}?" if close else "`trimtab jobs` lists them"
        return NotFoundError(f"no such job: {name}; {cure}")


def _check_same_job(stored: Document | None, request: JoinRequest) -> None:
    if stored is not None and stored["job"] != request.job:
        raise AlreadyExistsError(
            f"run_id: {request.run_id} is a run of {stored['job']}; "
            f"give {request.job} another TRIMTAB_RUN_ID"
        )


def _is_restart(stored: Document, request: JoinRequest, member: Member) -> bool:
    has_ended = stored["state"] != RUNNING
    # torchrun does not count a change in the number of nodes as a restart.
    is_resized = request.rendezvous and stored.get("rendezvous") not in (
        None,
        "",
        request.rendezvous,
    )
    return (
        bool(is_resized)
        or (has_ended and member.owner)
        or request.restarts > int(stored["restarts"])
    )


def _edit(stored: Document | None, run: Run, event_types: Sequence[str]) -> Edit:
    run.revision = stored["revision"] + 1 if stored else 1
    fields = {
        **to_plain(run),
        **_listed_run(run),
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "changed_at": datetime.now(UTC),
    }
    return Edit(fields, [Event.new(event_type, run.job, run) for event_type in event_types])


def _listed_run(run: Run) -> Document:
    if run.state == SUCCEEDED:
        return UNLISTED
    tag = RUNNING if run.state == RUNNING else TROUBLED
    return listed(run.job, run.ended_at or run.started_at, [tag])


def _run(stored: Document) -> Run:
    run = from_plain(Run, {**stored, "_id": None, "started_at": None, "ended_at": None})
    run.started_at, run.ended_at = stored["started_at"], stored["ended_at"]
    return run


def _job(stored: Document) -> Job:
    return Job(
        name=stored["_id"], id=stored["run_id"], uid=stored["uid"], created_at=stored["created_at"]
    )
