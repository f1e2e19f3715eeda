"""Keeps for the console, which has no store, the read-only links to jobs. Only digests are kept."""

import secrets
from datetime import UTC, datetime, timedelta

from trimtab_core.access.token_text import digest
from trimtab_core.errors import InvalidInputError, LimitExceededError, NotFoundError
from trimtab_core.names import check_identifier, full_name
from trimtab_protos.trimtab.collector.v1 import JobDeleted
from trimtab_protos.trimtab.switch import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Store
from trimtab_switch.switches.lookup import JobLookup

_USUAL_LIFETIME = timedelta(days=7)
_LONGEST_LIFETIME = timedelta(days=90)
_MOST_OF_A_JOB = 100
_SHOWN = ("job", "created_by", "created_at", "expires_at")


class JobLinksApi(api.JobLinksBase):
    def __init__(self, store: Store, jobs: JobLookup) -> None:
        self._jobs = jobs
        self._links = store.collection(
            "job_links",
            indexes=[
                Index([("job", 1), ("created_at", 1)]),
                Index([("digest", 1)]),
                Index([("expires_at", 1)], expire_seconds=0),
            ],
        )

    @allow(Access.MEMBER, "job")
    async def create_job_link(self, message: api.CreateJobLinkRequest) -> api.JobLink:
        if not 0 <= message.lifetime_seconds <= _LONGEST_LIFETIME.total_seconds():
            raise InvalidInputError(
                f"lifetime_seconds: a link lasts {_LONGEST_LIFETIME.days} days at most"
            )
        job = await self._jobs.by_name(full_name(message.job))
        if await self._links.count(_unexpired(job=job.name)) >= _MOST_OF_A_JOB:
            raise LimitExceededError(f"job: {job.name} has {_MOST_OF_A_JOB} links; withdraw some")
        code, now = secrets.token_urlsafe(24), datetime.now(UTC)
        stored = {
            "_id": secrets.token_hex(6),
            "digest": digest(code),
            "job": job.name,
            "job_uid": job.uid,
            "token_id": caller().token_id,
            "created_by": caller().name,
            "created_at": now,
            "expires_at": now + (timedelta(seconds=message.lifetime_seconds) or _USUAL_LIFETIME),
        }
        await self._links.insert(stored)
        return _link(stored, code=code)

    @allow(Access.MEMBER, "job")
    async def list_job_links(self, message: api.ListJobLinksRequest) -> api.ListJobLinksReply:
        query = _unexpired(job=full_name(message.job))
        found = await self._links.find(query, sort=[("created_at", 1)])
        return api.ListJobLinksReply([_link(stored) for stored in found])

    @allow(Access.MEMBER, "job")
    async def withdraw_job_link(
        self, message: api.WithdrawJobLinkRequest
    ) -> api.WithdrawJobLinkReply:
        job, link_id = full_name(message.job), check_identifier(message.id, "id")
        if not await self._links.delete({"_id": link_id, "job": job}):
            raise NotFoundError(
                f"id: {job} has no link {link_id}; `trimtab share --list` lists them"
            )
        return api.WithdrawJobLinkReply()

    async def get_job_link(self, message: api.GetJobLinkRequest) -> api.JobLink:
        stored = await self._links.find_one(_unexpired(digest=digest(message.code)))
        # A later job of the same name is not the one that was shared.
        if stored is None or (await self._jobs.by_name(stored["job"])).uid != stored["job_uid"]:
            raise NotFoundError("code: this link has expired or has been withdrawn")
        return _link(stored, token_id=stored["token_id"])

    async def on_job_deleted(self, event: Event) -> None:
        deleted = event.data_as(JobDeleted)
        await self._links.delete({"job": deleted.job, "job_uid": deleted.job_uid})


def _unexpired(**query: str) -> Document:
    """MongoDB removes what has expired only once a minute."""
    return {**query, "expires_at": {"$gt": datetime.now(UTC)}}


def _link(stored: Document, *, code: str = "", token_id: str = "") -> api.JobLink:
    shown = {name: stored[name] for name in _SHOWN}
    return api.JobLink(stored["_id"], code=code, token_id=token_id, **shown)
