"""Runs an experiment's trials here, as the optimizer orders them, until the experiment ends."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

from trimtab_core.errors import UnavailableError
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.optimizer import v1 as api

_HEARTBEAT_SECONDS = 2.0
_CALL_SECONDS = 10.0
_RETRY_SECONDS = 0.5
# How long the optimizer may be away, as for a restart.
_PATIENCE_SECONDS = 60.0

# It must check the order, since only the user decides what runs here. Cancelling it ends the run.
Perform = Callable[[api.RunOrder], Coroutine[Any, Any, api.RunOutcome]]


async def attend(optimizer: Link, experiment: str, perform: Perform) -> None:
    """However this ends, no run is left. A run goes on while the optimizer restarts."""
    caller_id = secrets.token_hex(16)
    reply = await _call(optimizer, api.AttendRequest(experiment, caller_id))
    while not reply.has_ended:
        order_id = reply.order.id if reply.order else ""
        request = api.AttendRequest(experiment, caller_id, order_id)
        if reply.order is None:
            reply = await _call(optimizer, request)
            continue
        run = asyncio.create_task(perform(reply.order))
        try:
            while reply.order and reply.order.id == order_id:
                await asyncio.wait([run], timeout=_HEARTBEAT_SECONDS)
                request.outcome = run.result() if run.done() else None
                reply = await _call(optimizer, request)
        finally:
            run.cancel()
            await asyncio.wait([run])


async def _call(optimizer: Link, request: api.AttendRequest) -> api.AttendReply:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with optimizer.call(api.CallersStub, timeout=_CALL_SECONDS) as callers:
                return await callers.attend(request)
        except UnavailableError:
            if time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
