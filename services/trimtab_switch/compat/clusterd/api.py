"""ClusterD's TrainingDataTrace API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from enum import IntEnum

import trimtab_protos as api
from trimtab_core import switches as names
from trimtab_core.errors import InvalidInputError, TrimtabError, UnavailableError
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.access.audit import record_subject
from trimtab_switch.decisions.changes import Change, plain_switches
from trimtab_switch.switches.lookup import JobLookup
from trimtab_switch.switches.store import SwitchStore

log = logging.getLogger(__name__)

_AUTHOR = "a ClusterD client"
_FIELD_OF = {
    names.COMMUNICATION: "communication_operator",
    names.STEP: "step",
    names.CHECKPOINT: "save_checkpoint",
    names.FORWARD: "fp",
    names.DATA_LOADER: "data_loader",
}


class Code(IntEnum):
    OK = 200
    BAD_REQUEST = 300
    CANNOT_READ = 404
    CANNOT_CHANGE = 500


class ClusterdApi(api.TrainingDataTraceBase):
    def __init__(self, jobs: JobLookup, switches: SwitchStore) -> None:
        self._jobs = jobs
        self._switches = switches

    @allow(Access.MEMBER, scoped=True, tokenless=True)
    async def modify_training_data_trace_switch(self, message: api.DataTypeReq) -> api.DataTypeRes:
        with _failing_with(Code.BAD_REQUEST):
            _check_job_name(message.job_ns_name)
            record_subject(caller().require(message.job_ns_name, "jobNsName"))
            given = message.profiling_switch or api.ProfilingSwitch()
            values = {name: names.is_on(getattr(given, f), name) for name, f in _FIELD_OF.items()}
        with _failing_with(Code.CANNOT_CHANGE, if_unavailable=Code.CANNOT_READ):
            job = await self._jobs.by_name(message.job_ns_name)
        with _failing_with(Code.CANNOT_CHANGE):
            await self._switches.change(job.uid, Change(_AUTHOR, plain_switches(values)))
        return api.DataTypeRes(message="switches changed", code=Code.OK)

    @allow(Access.VIEWER, scoped=True, tokenless=True)
    async def get_training_data_trace_switch(self, message: api.DataStatusReq) -> api.DataStatusRes:
        try:
            _check_job_name(message.job_ns_name)
        except InvalidInputError as error:
            return api.DataStatusRes(message=str(error), code=Code.BAD_REQUEST)
        with _failing_with(Code.CANNOT_READ):
            caller().require(message.job_ns_name, "jobNsName")
            job = await self._jobs.by_name(message.job_ns_name)
        return _status_reply(job.state, "current switches")

    @allow(Access.TRAINER, scoped=True, keeps_runs=True, tokenless=True)
    async def subscribe_data_trace_switch(  # type: ignore[override]
        self, message: api.ProfilingClientInfo
    ) -> AsyncIterator[bytes]:
        job = await self._jobs.by_run(message.job_id)
        log.debug("%r subscribed to %s", message.role[:100], job.name)
        async with self._switches.subscribe(job) as updates:
            async for update in updates:
                yield update.encoded(_subscription_reply)


@contextmanager
def _failing_with(code: Code, *, if_unavailable: Code | None = None) -> Iterator[None]:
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


def _check_job_name(name: str) -> None:
    """ClusterD asks only for one slash. A name that no job can have is just an unknown job."""
    if name.count("/") != 1:
        raise InvalidInputError(f"jobNsName: {name[:300]!r} must be NAMESPACE/NAME")


def _status_reply(state: SwitchState, message: str) -> api.DataStatusRes:
    values = {_FIELD_OF[switch.name]: "on" if switch.on else "off" for switch in state.switches}
    return api.DataStatusRes(
        message=message, profiling_switch=api.ProfilingSwitch(**values), code=Code.OK
    )


def _subscription_reply(state: SwitchState) -> bytes:
    return bytes(_status_reply(state, "update profiling switch"))
