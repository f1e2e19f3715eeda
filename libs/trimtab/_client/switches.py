"""A job's trace switches."""

import getpass
import os
import socket
from collections.abc import Iterable

from trimtab._client.base import AsyncBase
from trimtab_core.rpc.discovery import SWITCH
from trimtab_core.rpc.link import DEFAULT_TIMEOUT_SECONDS
from trimtab_protos.trimtab.switch import v1 as api

WAIT_SECONDS = 3.0


class AsyncSwitches(AsyncBase):
    async def trace_on(
        self,
        job: str,
        *switches: str,
        ranks: Iterable[int] = (),
        seconds: float | None = None,
        steps: int | None = None,
        wait_seconds: float = WAIT_SECONDS,
    ) -> api.SwitchStatus:
        """Turn these switches on, or all five, and wait a little for the ranks to answer.

        They turn off again after `seconds` or `steps`, whichever comes first.
        """
        request = api.SetSwitchesRequest(
            job, list(switches), True, list(ranks), seconds, steps, caller(), wait_seconds
        )
        return await self._set_switches(request)

    async def trace_off(
        self, job: str, *switches: str, wait_seconds: float = WAIT_SECONDS
    ) -> api.SwitchStatus:
        """Turn these switches off, or all five."""
        return await self._set_switches(
            api.SetSwitchesRequest(
                job, list(switches), changed_by=caller(), wait_seconds=wait_seconds
            )
        )

    async def trace_status(self, job: str) -> api.SwitchStatus:
        """The switches, and which ranks follow them."""
        with self._links[SWITCH].call(api.TraceSwitchesStub) as service:
            return await service.get_switches(api.GetSwitchesRequest(job))

    async def trace_history(self, job: str) -> list[api.SwitchState]:
        """Who changed the switches and when, newest first."""
        with self._links[SWITCH].call(api.TraceSwitchesStub) as service:
            return (await service.list_changes(api.ListChangesRequest(job))).changes

    async def _set_switches(self, request: api.SetSwitchesRequest) -> api.SwitchStatus:
        timeout = DEFAULT_TIMEOUT_SECONDS + max(0, request.wait_seconds)
        with self._links[SWITCH].call(api.TraceSwitchesStub, timeout=timeout) as service:
            return await service.set_switches(request)


def caller() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
