"""ClusterD's TrainingDataTrace API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trimtab_protos as api
from trimtab_core.errors import InvalidInputError, TrimtabError, UnavailableError
from trimtab_switch.compat.clusterd import messages
from trimtab_switch.decisions.changes import Change, plain_switches
from trimtab_switch.switches.lookup import JobLookup
from trimtab_switch.switches.store import SwitchStore

log = logging.getLogger(__name__)

_AUTHOR = "a ClusterD client"


class ClusterdApi(api.TrainingDataTraceBase):
    def __init__(self, jobs: JobLookup, switches: SwitchStore) -> None:
        self._jobs = jobs
        self._switches = switches

    async def modify_training_data_trace_switch(self, message: api.DataTypeReq) -> api.DataTypeRes:
        with _failing_with(messages.BAD_REQUEST):
            messages.check_job_name(message.job_ns_name)
            values = messages.requested_values(message.profiling_switch)
        with _failing_with(messages.CANNOT_CHANGE, if_unavailable=messages.CANNOT_READ):
            job = await self._jobs.by_name(message.job_ns_name)
        with _failing_with(messages.CANNOT_CHANGE):
            await self._switches.change(job.uid, Change(_AUTHOR, plain_switches(values)))
        return api.DataTypeRes(message="switches changed", code=messages.OK)

    async def get_training_data_trace_switch(self, message: api.DataStatusReq) -> api.DataStatusRes:
        try:
            messages.check_job_name(message.job_ns_name)
        except InvalidInputError as error:
            return api.DataStatusRes(message=str(error), code=messages.BAD_REQUEST)
        with _failing_with(messages.CANNOT_READ):
            job = await self._jobs.by_name(message.job_ns_name)
        return messages.status_reply(job.state, "current switches")

    async def subscribe_data_trace_switch(  # type: ignore[override]
        self, message: api.ProfilingClientInfo
    ) -> AsyncIterator[bytes]:
        job = await self._jobs.by_run(message.job_id)
        log.debug("%r subscribed to %s", message.role[:100], job.name)
        async with self._switches.subscribe(job) as updates:
            async for update in updates:
                yield update.encoded(messages.subscription_reply)


@contextmanager
def _failing_with(code: int, *, if_unavailable: int | None = None) -> Iterator[None]:
    """Fail the call, as ClusterD does, and put in the message the code that ClusterD drops."""
    try:
        yield
    except TrimtabError as error:
        if if_unavailable and isinstance(error, UnavailableError):
            code = if_unavailable
        raise type(error)(f"code {code}: {error}") from error
    except asyncio.CancelledError as error:
        # The runtime cancels a call that waits for a silent store, and puts notes in its message.
        error.add_note(f"code {if_unavailable or code}")
        raise
