"""Bounds the memory that requests take: each one's size, its values, and all of them together."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack
from typing import Any

import betterproto2
from google.protobuf.message import Message
from grpclib import GRPCError, Status

from trimtab_core.errors import (
    InvalidInputError,
    LimitExceededError,
    OverloadedError,
    UnavailableError,
)
from trimtab_core.messages import native
from trimtab_core.rpc import wire

# Smaller requests are bounded by the number of calls, so large ones can never crowd them out.
_SMALL_BYTES = 2**14
_LARGEST_AT_ONCE = 16
_ARRIVAL_SECONDS = 60
# An empty message is two bytes to send, and hundreds once betterproto has parsed it.
_MAX_VALUES = 200_000


class Intake:
    """The room that one listener has for large requests."""

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        self._free_bytes = _LARGEST_AT_ONCE * max_message_bytes

    def admit(self, size: int, call: ExitStack) -> None:
        """Hold room for a request until its call ends."""
        if size <= _SMALL_BYTES:
            return
        if size > self._free_bytes:
            raise OverloadedError("the service is busy with large requests; try again")
        self._free_bytes -= size
        call.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._free_bytes += size


async def arriving(body: Awaitable[bytes]) -> bytes:
    """A sender that has stalled must not hold its room for ever."""
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            return await body
    except TimeoutError:
        raise UnavailableError(
            f"the request took over {_ARRIVAL_SECONDS} s to arrive; try again"
        ) from None


class LimitedStream:
    """Stands in for grpclib's HTTP/2 stream, to judge a message by its prefix.

    grpclib has no limit of its own, and no public hook between a message's prefix and its body.
    """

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
    """The C runtime sizes a large request up before betterproto, which is slow, sees it."""

    def decode(self, data: bytes, message_type: Any) -> Any:
        if len(data) > _SMALL_BYTES and issubclass(message_type, betterproto2.Message):
            parsed = super().decode(data, native(message_type))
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
