"""What both ends of a gRPC connection agree on: the codec, keepalive and statuses."""

from typing import Any

import betterproto2
from grpclib import GRPCError, Status
from grpclib.config import Configuration
from grpclib.encoding.base import CodecBase

from trimtab_core import errors
from trimtab_core.messages import native_class

_STATUS_FOR: dict[type[errors.TrimtabError], Status] = {
    errors.InvalidInputError: Status.INVALID_ARGUMENT,
    errors.NotFoundError: Status.NOT_FOUND,
    errors.AlreadyExistsError: Status.ALREADY_EXISTS,
    errors.WrongStateError: Status.FAILED_PRECONDITION,
    errors.UnauthenticatedError: Status.UNAUTHENTICATED,
    errors.AccessDeniedError: Status.PERMISSION_DENIED,
    errors.LimitExceededError: Status.RESOURCE_EXHAUSTED,
    errors.UnavailableError: Status.UNAVAILABLE,
}
_ERROR_FOR = {status: error for error, status in _STATUS_FOR.items()}
# gRPC has one status for a call that was shed and for one that is too large. This tells them apart.
_OVERLOADED = "overloaded: "
# A status travels in a header, where a byte may take three, and clients drop headers past 8 KiB.
_MAX_STATUS_BYTES = 2000


def to_status(error: errors.TrimtabError) -> GRPCError:
    # The message may quote a path that is not UTF-8, for which grpclib would send no status.
    encoded = str(error).encode(errors="backslashreplace")
    if len(encoded) > _MAX_STATUS_BYTES:
        # The field is at the start, and the cure at the end.
        encoded = encoded[: _MAX_STATUS_BYTES // 2] + b"..." + encoded[-_MAX_STATUS_BYTES // 2 :]
    message = encoded.decode(errors="ignore")
    if isinstance(error, errors.OverloadedError):
        return GRPCError(Status.RESOURCE_EXHAUSTED, _OVERLOADED + message)
    statuses = (status for kind, status in _STATUS_FOR.items() if isinstance(error, kind))
    return GRPCError(next(statuses, Status.INTERNAL), message)


def was_shed(error: GRPCError) -> bool:
    message = error.message or ""
    return error.status is Status.RESOURCE_EXHAUSTED and message.startswith(_OVERLOADED)


def from_status(error: GRPCError, sender: str) -> errors.TrimtabError:
    message = error.message or f"{sender} answered {error.status.name}"
    if was_shed(error):
        return errors.OverloadedError(message.removeprefix(_OVERLOADED))
    return _ERROR_FOR.get(error.status, errors.TrimtabError)(message)


class Codec(CodecBase):
    """Takes betterproto messages, the C runtime's, and bytes that are already encoded."""

    __content_subtype__ = "proto"

    def encode(self, message: Any, message_type: Any) -> bytes:
        if isinstance(message, bytes):
            return message
        try:
            encoded: bytes = message.SerializeToString()
        except UnicodeError as error:
            raise errors.InvalidInputError(
                f"{message_type.__name__}: text must be valid UTF-8 ({error})"
            ) from error
        return encoded

    def decode(self, data: bytes, message_type: Any) -> Any:
        try:
            if issubclass(message_type, betterproto2.Message):
                # betterproto reads a message that was cut short as if it were whole.
                native_class(message_type).FromString(data)
            return message_type.FromString(data)
        except Exception as error:  # betterproto raises whatever its parser stumbles on
            raise errors.InvalidInputError(
                f"not a valid {message_type.__name__}: {error}"
            ) from error


def keepalive(interval: float, timeout: float) -> Configuration:
    """Ping at `interval`, idle or not. grpclib needs all five options to do that."""
    return Configuration(
        _keepalive_time=interval,
        _keepalive_timeout=timeout,
        _keepalive_permit_without_calls=True,
        _http2_max_pings_without_data=0,
        _http2_min_sent_ping_interval_without_data=interval / 2,
    )
