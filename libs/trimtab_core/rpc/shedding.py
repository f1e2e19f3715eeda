"""A client's answer to an overloaded service: wait a little, and make the same call again."""

import asyncio
import functools
import random
import time
from typing import Any

from betterproto2.grpclib import ServiceStub
from grpclib import GRPCError

from trimtab_core.rpc import wire

_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 1.0
# For a call that has no timeout.
_PATIENCE_SECONDS = 30.0
# Our own generator: drawing from the global one would change a trainer's random numbers.
_jitter = random.Random()


@functools.cache
def retrying_when_shed(stub_type: type) -> type:
    """The same stub, whose unary calls are repeated within their timeout while they are shed."""
    return type(stub_type.__name__, (stub_type, _Retrying), {})


class _Retrying(ServiceStub):
    """Overrides the method through which every generated stub makes its unary calls."""

    async def _unary_unary(self, *call: Any, timeout: float | None = None, **options: Any) -> Any:
        timeout = timeout or self.timeout
        give_up_at = time.monotonic() + (timeout or _PATIENCE_SECONDS)
        delay = _FIRST_DELAY_SECONDS
        while True:
            try:
                return await super()._unary_unary(*call, timeout=timeout, **options)
            except GRPCError as error:
                # Time is left for the answer, so that the caller hears of the overload.
                if not wire.was_shed(error) or time.monotonic() + 2 * delay > give_up_at:
                    raise
            await asyncio.sleep(delay * _jitter.uniform(0.5, 1))
            delay = min(2 * delay, _MAX_DELAY_SECONDS)
            timeout = timeout and give_up_at - time.monotonic()
