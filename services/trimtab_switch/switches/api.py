"""Trimtab's own API for the switches."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import MAX_RANK
from trimtab_core.names import check_identifier, full_name
from trimtab_core.switches import MAX_CAPTURE_STEPS, SWITCHES
from trimtab_protos.trimtab.switch import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_switch.decisions import changes
from trimtab_switch.decisions.delivery import status_of
from trimtab_switch.switches.lookup import JobLookup
from trimtab_switch.switches.ranks import Ranks
from trimtab_switch.switches.store import Job, SwitchStore

_MAX_WAIT_SECONDS = 60
_POLL_SECONDS = 0.05
_UNNAMED = "an API client"


class SwitchesApi(api.TraceSwitchesBase):
    def __init__(self, jobs: JobLookup, switches: SwitchStore, ranks: Ranks) -> None:
        self._jobs = jobs
        self._switches = switches
        self._ranks = ranks

    @allow(Access.MEMBER, "job")
    async def set_switches(self, message: api.SetSwitchesRequest) -> api.SwitchStatus:
        wanted = changes.requested_switches(message, datetime.now(UTC))
        job = await self._jobs.by_name(full_name(message.job))
        change = changes.Change(_author(message.changed_by), wanted)
        return await self._change(job, change, message.ranks, message.wait_seconds)

    @allow(Access.MEMBER, "job")
    async def start_capture(self, message: api.StartCaptureRequest) -> api.SwitchStatus:
        if not 1 <= message.steps <= MAX_CAPTURE_STEPS:
            raise InvalidInputError(f"steps: {message.steps} must be from 1 to {MAX_CAPTURE_STEPS}")
        ranks = changes.checked_ranks(message.ranks)
        job = await self._jobs.by_name(full_name(message.job))
        capture = api.Capture(
            str(uuid.uuid4()), ranks, message.first_step, message.steps, job.latest_run_id
        )
        change = changes.Change(_author(message.changed_by), capture=capture)
        return await self._change(job, change, ranks, message.wait_seconds)

    @allow(Access.GUEST, "job")
    async def get_switches(self, message: api.GetSwitchesRequest) -> api.SwitchStatus:
        job = await self._jobs.by_name(full_name(message.job))
        return status_of(job.state, await self._ranks.followers(job.uid, job.latest_run_id))

    @allow(Access.GUEST, "job")
    async def list_changes(self, message: api.ListChangesRequest) -> api.ListChangesReply:
        job = await self._jobs.by_name(full_name(message.job))
        return api.ListChangesReply(await self._switches.history(job.uid))

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def watch(self, message: api.WatchRequest) -> AsyncIterator[bytes]:  # type: ignore[override]
        check_identifier(message.member_id, "member_id")
        if not (0 <= message.rank <= MAX_RANK and 0 <= message.world_size <= MAX_RANK):
            raise InvalidInputError(f"rank and world_size: must be from 0 to {MAX_RANK}")
        job = await self._jobs.by_run(message.run_id)
        async with self._ranks.connected(job, message), self._switches.subscribe(job) as updates:
            async for update in updates:
                yield update.encoded(_watch_reply)

    @allow(Access.TRAINER, scoped=True, keeps_runs=True)
    async def acknowledge(self, message: api.AcknowledgeRequest) -> api.AcknowledgeReply:
        message.finished_switches = [name for name in SWITCHES if name in message.finished_switches]
        await self._ranks.acknowledge(message)
        return api.AcknowledgeReply()

    async def _change(
        self, job: Job, change: changes.Change, chosen: Sequence[int], wait_seconds: float
    ) -> api.SwitchStatus:
        if not 0 <= wait_seconds <= _MAX_WAIT_SECONDS:
            raise InvalidInputError(f"wait_seconds: must be from 0 to {_MAX_WAIT_SECONDS}")
        state = await self._switches.change(job.uid, change)
        deadline = time.monotonic() + wait_seconds
        while True:
            followers = await self._ranks.followers(job.uid, job.latest_run_id)
            status = status_of(state, followers, chosen)
            if not status.unanswered_ranks or time.monotonic() >= deadline:
                return status
            await asyncio.sleep(_POLL_SECONDS)


def _author(given: str) -> str:
    """A client may say anything of itself, so the name of its token comes first."""
    if (name := caller().name) == "admin-token" or given.startswith(f"{name} "):
        return given or _UNNAMED
    return f"{name} ({given})" if given else name


def _watch_reply(state: api.SwitchState) -> bytes:
    return bytes(api.WatchReply(state, datetime.now(UTC)))
