"""Changes jobs and runs, each in one write with the events that the change owes.

There are no transactions, so a run's state is never counted up or down: `settle` works it out
from the members, and may be called by anyone, at any time and any number of times.
"""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from weakref import WeakValueDictionary

from trimtab_collector.jobs.catalog import TROUBLED, Catalog, run_from
from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.summary import outcome_of, progress_of, usage_of
from trimtab_core.errors import AlreadyExistsError
from trimtab_core.messages import to_plain
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit
from trimtab_runtime.store.group_commit import GroupCommit
from trimtab_runtime.store.listing import UNLISTED, listed

_SILENCE_BEFORE_A_RESTART = timedelta(seconds=10)

_FindFailure = Callable[[api.Run, Sequence[api.Member]], Awaitable[api.Failure]]


class Registry:
    def __init__(self, catalog: Catalog, members: Members, series: Series) -> None:
        self.catalog, self.members, self.series = catalog, members, series
        self._jobs, self._runs = catalog.jobs, catalog.runs
        self._listening_since = datetime.now(UTC)
        self._settling: WeakValueDictionary[str, GroupCommit[None, None]] = WeakValueDictionary()
        # Each is given the name of a job that is about to be deleted, while all of it can be read.
        self.before_delete: list[Callable[[str], Awaitable[None]]] = []
        # Each removes what is kept elsewhere of the job whose name it is given.
        self.on_delete: list[Callable[[str], Awaitable[None]]] = []
        # Says what ended a run that has not succeeded, given its members.
        self.find_failure: _FindFailure | None = None

    async def join(
        self,
        request: api.JoinRequest,
        member: api.Member,
        *,
        owner: api.KubernetesOwner | None = None,
    ) -> int:
        """Register the job, the run and the member, as far as each is new. Returns the attempt."""
        if known := await self.members.find(member.id):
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
            if stored is not None and (
                not _is_restart(stored, request, member) or await self._is_late(stored, request)
            ):
                return _learned(stored, request)
            run = api.Run(
                id=request.run_id,
                job=request.job,
                job_uid=job_uid,
                attempt=stored["attempt"] + 1 if stored else 1,
                state=RunState.RUNNING,
                started_at=started_at,
                # A rank that restarts under a launcher knows less of the command than it does.
                command=stored["command"] if stored and not member.owner else request.command,
                labels=stored.get("labels", []) if stored and not member.owner else request.labels,
                owner=owner or (run_from(stored).owner if stored else None),
                allocation=request.allocation or (run_from(stored).allocation if stored else None),
            )
            edit = _edit(stored, run, ["job.started"])
            begun_by = {"restarts": request.restarts, "rendezvous": request.rendezvous}
            return Edit({**edit.fields, **begun_by}, edit.events)

        stored = await self._runs.edit(request.run_id, begin_attempt)
        assert stored is not None
        attempt: int = stored["attempt"]
        await self.members.add(member, job=request.job, run_id=request.run_id, attempt=attempt)
        if attempt > 1:
            await self.members.carry_over(request.run_id, attempt)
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
            run = run_from(stored)
            was = run.state
            members = await self.members.of_attempt(run_id, run.attempt)
            if not (members or lost_if_empty):
                return None
            outcome = outcome_of(members)
            if outcome.state == was and not (publish_usage and was == RunState.RUNNING):
                return None
            run.state, run.exit_code = outcome.state, outcome.exit_code
            run.usage, run.progress = usage_of(members), progress_of(members)
            has_failed = run.state not in (RunState.RUNNING, RunState.SUCCEEDED, RunState.SUSPENDED)
            find = self.find_failure if has_failed else None
            run.failure = await find(run, members) if find else None
            owed = ["job.usage"] if run.usage else []
            if run.state == RunState.RUNNING:
                run.ended_at = None
                return _edit(stored, run, owed if was == RunState.RUNNING else ["job.started"])
            seen = [member.seen_at for member in members if member.seen_at]
            is_past = seen and (run.state == RunState.LOST or run.owner)
            run.ended_at = max(seen) if is_past else datetime.now(UTC)
            return _edit(stored, run, [*owed, "job.ended"])

        await self._runs.edit(run_id, decide)

    async def settle_with_peers(self, run_id: str) -> None:
        """As `settle`, but all the calls that arrive during one share the next.

        Otherwise each of a thousand ranks that leave together would read all the others.
        """

        async def settle_for_all(askers: list[None]) -> list[None]:
            await self.settle(run_id)
            return askers

        await self._settling.setdefault(run_id, GroupCommit(settle_for_all)).submit(None)

    async def revive(self, member: Membership) -> None:
        """Takes back a member that was marked as lost, and has reported again."""
        await self.members.revive(member.member_id)
        run = await self.catalog.get_run(member.run_id)
        await self.members.carry_over(run.id, run.attempt)
        await self.settle_with_peers(member.run_id)

    async def running(self) -> AsyncIterator[tuple[str, datetime, bool]]:
        """Each running run's id, when it last changed, and whether an owner of it still runs."""
        owned = await self.members.attempts_with_a_running_owner()
        wanted = {"attempt": 1, "changed_at": 1}
        async for run in self._runs.scan({"state": RunState.RUNNING}, fields=wanted):
            yield run["_id"], run["changed_at"], (run["_id"], run["attempt"]) in owned

    async def delete_job(self, name: str) -> None:
        """The job's own document goes last, so that a delete that was cut short can be repeated."""
        job = await self.catalog.find_job(name)
        for prepare in self.before_delete:
            await prepare(name)
        await self.members.delete(name)
        await self.series.delete(name)
        for delete in self.on_delete:
            await delete(name)
        await self._runs.delete({"job": name})

        async def mark_deleted(stored: Document | None) -> Edit | None:
            if stored is None or stored["deleted_at"] or stored["uid"] != job.uid:
                return None
            event = Event.new("job.deleted", name, api.JobDeleted(job=name, job_uid=job.uid))
            # `last_deleted_at` stays when a new job takes this name.
            times = dict.fromkeys(("deleted_at", "last_deleted_at"), datetime.now(UTC))
            return Edit({**times, **UNLISTED}, [event])

        await self._jobs.edit(name, mark_deleted)

    async def _is_plainly_settled(self, stored: Document) -> bool:
        """A cheap check that spares a read of every rank each time that one joins or leaves."""
        run_id, attempt, members = stored["_id"], stored["attempt"], self.members
        if await members.has_running(run_id, attempt):
            return bool(stored["state"] == RunState.RUNNING)
        if owners := await members.of_attempt(run_id, attempt, owners_only=True):
            return bool(outcome_of(owners).state == stored["state"])
        is_running = await members.has_running(run_id, attempt, owner=False)
        return is_running and stored["state"] == RunState.RUNNING

    async def _is_late(self, stored: Document, request: api.JoinRequest) -> bool:
        """Whether this is a task of the attempt's own Slurm step, whose peers were quicker."""
        ours, theirs = request.allocation, stored.get("allocation") or {}
        if not ours or stored["state"] == RunState.RUNNING or request.restarts > stored["restarts"]:
            return False
        if (ours.id, ours.step) != (theirs.get("id"), theirs.get("step")):
            return False
        owners = await self.members.of_attempt(stored["_id"], stored["attempt"], owners_only=True)
        return len(owners) < ours.tasks

    async def _end_if_killed(self, stored: Document, silent_since: datetime) -> None:
        """A newcomer to a run whose owners have all gone silent is its restart, not their peer."""
        run_id, attempt, members = stored["_id"], stored["attempt"], self.members
        if (
            stored["state"] == RunState.RUNNING
            and silent_since > self._listening_since
            and not await members.has_running(run_id, attempt, seen_since=silent_since)
        ):
            if await members.has_running(run_id, attempt):
                await members.mark_lost(silent_since, run_id=run_id, attempt=attempt)
            # Also if another newcomer has just marked them, or this one would join the old attempt.
            await self.settle_with_peers(run_id)

    async def _register_job(self, request: api.JoinRequest, started_at: datetime) -> str:
        latest = {"run_id": request.run_id, "run_started_at": started_at}
        latest |= listed(request.job, started_at)

        async def decide(stored: Document | None) -> Edit | None:
            if stored is None or stored["deleted_at"]:
                new = {"uid": str(uuid.uuid4()), "created_at": started_at, "deleted_at": None}
                return Edit(new | latest)
            # A run whose first report an outage delayed must not displace a later one.
            is_later = stored["run_id"] != request.run_id and started_at >= stored["run_started_at"]
            return Edit(latest) if is_later else None

        stored = await self._jobs.edit(request.job, decide)
        assert stored is not None
        return str(stored["uid"])


def _check_same_job(stored: Document | None, request: api.JoinRequest) -> None:
    if stored is not None and stored["job"] != request.job:
        is_near = stored["job"].partition("/")[0] == request.job.partition("/")[0]
        raise AlreadyExistsError(
            f"run_id: {request.run_id} is a run of {stored['job'] if is_near else 'another job'}; "
            f"give {request.job} another TRIMTAB_RUN_ID"
        )


def _learned(stored: Document, request: api.JoinRequest) -> Edit | None:
    """What a member knows of its attempt that those before it did not."""
    fields: Document = {}
    if request.rendezvous and not stored.get("rendezvous"):
        fields["rendezvous"] = request.rendezvous
    granted = request.allocation
    if granted and granted.ends_at and not (stored.get("allocation") or {}).get("ends_at"):
        fields["allocation"] = to_plain(granted)
    return Edit(fields) if fields else None


def _is_restart(stored: Document, request: api.JoinRequest, member: api.Member) -> bool:
    has_ended = stored["state"] != RunState.RUNNING
    # torchrun does not count a change in the number of nodes as a restart.
    before = stored.get("rendezvous")
    is_resized = bool(before and request.rendezvous and before != request.rendezvous)
    return is_resized or (has_ended and member.owner) or request.restarts > int(stored["restarts"])


def _edit(stored: Document | None, run: api.Run, event_types: Sequence[str]) -> Edit:
    run.revision = stored["revision"] + 1 if stored else 1
    fields = {
        **to_plain(run),
        **_listed_run(run),
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "changed_at": datetime.now(UTC),
    }
    return Edit(fields, [Event.new(event_type, run.job, run) for event_type in event_types])


def _listed_run(run: api.Run) -> Document:
    if run.state in (RunState.SUCCEEDED, RunState.SUSPENDED):
        return UNLISTED
    tag = RunState.RUNNING if run.state == RunState.RUNNING else TROUBLED
    return listed(run.job, run.ended_at or run.started_at, [tag])
