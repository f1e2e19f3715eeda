"""A client's connection to one service."""

import asyncio
import functools
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from betterproto2.grpclib import ServiceStub
from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol

from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.rpc import wire
from trimtab_core.rpc.discovery import ServiceInfo, find_address, find_tls
from trimtab_core.tls import HTTP2, Tls, client_context, explain, last_changes

_Stub = TypeVar("_Stub", bound=ServiceStub)

DEFAULT_TIMEOUT_SECONDS = 30.0
# The waits before a call that an overloaded service has shed is made again.
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 1.0
# Our own generator: drawing from the global one would change a trainer's random numbers.
_jitter = random.Random()


def jittered(seconds: float) -> float:
    """Between half and all of a wait, so that those who failed together do not return together."""
    return seconds * _jitter.uniform(0.5, 1)


class Link:
    """Connects on first use, follows the service to a new address, and raises our own errors.

    A link belongs to the event loop on which it was first used.
    """

    def __init__(
        self,
        service: ServiceInfo,
        token: Callable[[], str | None],
        *,
        address: tuple[str, int] | None = None,
        tls: Tls | None = None,
        headers: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._service = service
        self._find_token = token
        self._fixed_address = address
        self._fixed_tls = tls
        self._headers = headers
        self._channel: Channel | None = None
        self._address = ("", 0)
        self._tls: Tls | None = None
        self._tls_changes: list[int] = []
        self._has_answered = False
        self._authorization: dict[str, str] = {}
        self._may_have_moved = True

    @contextmanager
    def call(
        self,
        stub_type: type[_Stub],
        *,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        repeat_if_shed: bool = True,
    ) -> Iterator[_Stub]:
        """A stub for the length of a `with` block; `timeout` applies to each call on it."""
        channel = self._connect()
        where = f"{self._service.name} at {self._address[0]}:{self._address[1]}"
        try:
            yield (_retrying_when_shed(stub_type) if repeat_if_shed else stub_type)(
                channel, timeout=timeout, metadata={**self._authorization, **self._headers()}
            )
            self._has_answered = True
        except GRPCError as error:
            self._has_answered = True
            self._may_have_moved = error.status is Status.UNAUTHENTICATED
            if error.status is Status.DEADLINE_EXCEEDED:
                raise UnavailableError(f"{where} did not answer in time") from error
            raise wire.from_status(error, where) from error
        except asyncio.TimeoutError as error:
            self._may_have_moved = True
            raise UnavailableError(f"{where} did not answer in time") from error
        except (OSError, UnicodeError, StreamTerminatedError, ProtocolError) as error:
            self._may_have_moved = True
            raise UnavailableError(f"cannot reach {where}: {self._cause(error)}") from error

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _cause(self, error: Exception) -> str:
        hung_up = isinstance(error, StreamTerminatedError | ConnectionResetError | ssl.SSLError)
        if isinstance(error, ssl.SSLCertVerificationError) or (hung_up and not self._has_answered):
            return explain(error, self._tls)
        return str(error)

    def _connect(self) -> Channel:
        if self._channel is None or self._may_have_moved:
            address = self._fixed_address or find_address(self._service)
            token = self._find_token()
            if token and not (token.isascii() and token.isprintable()):
                raise InvalidInputError("token: must be one line of ASCII text")
            self._authorization = {"authorization": f"Bearer {token}"} if token else {}
            tls = self._fixed_tls or find_tls(address)
            found = address, tls, last_changes(tls)
            if self._channel is None or found != (self._address, self._tls, self._tls_changes):
                self.close()
                self._channel = _Channel(
                    *address,
                    codec=wire.Codec(),
                    config=wire.keepalive(30, 20),
                    ssl=client_context(tls, HTTP2) if tls else None,
                )
            self._address, self._tls, self._tls_changes = found
            self._may_have_moved = False
        return self._channel


class _Channel(Channel):
    """grpclib raises AttributeError if a connection is lost as it is made, as behind a proxy."""

    async def __connect__(self) -> H2Protocol:
        protocol = await super().__connect__()
        if protocol.connection.is_closing():
            raise StreamTerminatedError("Connection lost")
        return protocol


@functools.cache
def _retrying_when_shed(stub_type: type) -> type:
    """The same stub, whose unary calls are repeated within their timeout while they are shed."""
    return type(stub_type.__name__, (stub_type, _Retrying), {})


class _Retrying(ServiceStub):
    """Overrides the method through which every generated stub makes its unary calls."""

    async def _unary_unary(self, *call: Any, timeout: float | None = None, **options: Any) -> Any:
        timeout = timeout or self.timeout
        give_up_at = time.monotonic() + (timeout or DEFAULT_TIMEOUT_SECONDS)
        delay = _FIRST_DELAY_SECONDS
        while True:
            try:
                return await super()._unary_unary(*call, timeout=timeout, **options)
            except GRPCError as error:
                # Time is left for the answer, so that the caller hears of the overload.
                if not wire.was_shed(error) or time.monotonic() + 2 * delay > give_up_at:
                    raise
            await asyncio.sleep(jittered(delay))
            delay = min(2 * delay, _MAX_DELAY_SECONDS)
            timeout = timeout and give_up_at - time.monotonic()
