"""Bounds the memory that requests take: each one's size, its values, and all of them together."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import betterproto2
from google.protobuf.message import Message
from grpclib import GRPCError, Status
from grpclib.server import Stream

from trimtab_core.errors import (
    InvalidInputError,
    LimitExceededError,
    UnavailableError,
)
from trimtab_core.messages import native_class
from trimtab_core.rpc import wire
from trimtab_runtime.access import caller
from trimtab_runtime.fairness import Room, team_of

# Smaller requests are bounded by the number of calls, so large ones can never crowd them out.
_SMALL_BYTES = 2**14
_LARGEST_AT_ONCE = 16
_ARRIVAL_SECONDS = 60
# An empty message is two bytes to send, and hundreds once betterproto has parsed it.
_MAX_VALUES = 200_000


class Intake:
    """Counts the bytes of the large requests that one server holds, against its budget."""

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        self._room = Room(
            _LARGEST_AT_ONCE * max_message_bytes,
            "the service is busy with large requests; try again",
        )

    def admit(self, size: int, call: ExitStack) -> None:
        """Charge a request to the budget until its call ends, or raise if it does not fit."""
        if size > _SMALL_BYTES:
            call.enter_context(self._room.holding(team_of(caller()), size))


async def arriving(body: Awaitable[bytes]) -> bytes:
    """Wait for a body, but not for ever: a stalled sender must give its budget back."""
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            return await body
    except TimeoutError:
        raise UnavailableError(
            f"the request took over {_ARRIVAL_SECONDS} s to arrive; try again"
        ) from None


@contextmanager
def limited(stream: Stream[Any, Any], intake: Intake, *, may_be_empty: bool) -> Iterator[None]:
    """Refuse this call's messages by their declared size, before their bodies are read.

    grpclib would buffer a message of any size, and has no public hook between a message's prefix
    and its body. This is therefore the one place where we touch a private attribute of grpclib's.
    """
    with ExitStack() as call:
        reader: Any = _LimitedReader(stream._stream, intake, call, may_be_empty=may_be_empty)
        stream._stream = reader
        yield


class _LimitedReader:
    """Wraps an HTTP/2 stream, from which grpclib reads each message's prefix and then its body."""

    def __init__(self, stream: Any, intake: Intake, call: ExitStack, *, may_be_empty: bool) -> None:
        self._stream = stream
        self._intake = intake
        self._call = call
        self._may_be_empty = may_be_empty
        self._is_at_body = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def recv_data(self, size: int) -> bytes:
        is_body, self._is_at_body = self._is_at_body, not self._is_at_body
        try:
            data = await (
                self._large(size) if size > _SMALL_BYTES else self._stream.recv_data(size)
            )
        except AssertionError:  # How grpclib says that the stream ended early.
            raise InvalidInputError("the message is shorter than its prefix says") from None
        if len(data) < size and (is_body or not self._may_be_empty):
            raise InvalidInputError("the call has no message; send one, even if it is empty")
        if not is_body and data and data[0]:
            raise GRPCError(Status.UNIMPLEMENTED, "the message is compressed; turn compression off")
        return data

    async def _large(self, size: int) -> bytes:
        if size > self._intake.max_message_bytes:
            raise LimitExceededError(
                f"the message has {size} bytes and the limit is {self._intake.max_message_bytes}; "
                "send less, or raise the service's TRIMTAB_MAX_MESSAGE_BYTES"
            )
        self._intake.admit(size, self._call)
        return await arriving(self._stream.recv_data(size))


class RequestCodec(wire.Codec):
    """Counts a large request's values with the C runtime before the slow betterproto parses it."""

    def decode(self, data: bytes, message_type: Any) -> Any:
        if len(data) > _SMALL_BYTES and issubclass(message_type, betterproto2.Message):
            parsed = super().decode(data, native_class(message_type))
            if _count_values(parsed, _MAX_VALUES) > _MAX_VALUES:
                raise LimitExceededError(f"the message has over {_MAX_VALUES:,} values; send less")
            # betterproto's time grows with the square of the number of unknown fields.
            parsed.DiscardUnknownFields()
            data = parsed.SerializeToString()
        return super().decode(data, message_type)


def _count_values(message: Message, enough: int) -> int:
    count = 0
    for field, value in message.ListFields():
        count += len(value) if field.is_repeated else 1
        if field.message_type is None:
            continue
        is_map = field.message_type.GetOptions().map_entry
        for item in (value.values() if is_map else value) if field.is_repeated else [value]:
            if count > enough or not isinstance(item, Message):
                break
            count += _count_values(item, enough - count)
    return count
