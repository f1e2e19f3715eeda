"""Generated messages in their other two forms: plain data, and protobuf's C runtime."""

import base64
import dataclasses
import math
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, TypeVar

import betterproto2
from google.protobuf import message_factory
from google.protobuf.message import Message

_Message = TypeVar("_Message", bound=betterproto2.Message)


def native_class(message_type: type[betterproto2.Message]) -> type[Message]:
    """The class in `trimtab_protos.native` for a message whose type is known only at run time."""
    return message_factory.GetMessageClass(message_type.DESCRIPTOR)  # type: ignore[attr-defined]


def to_plain(value: Any) -> Any:
    """Messages as JSON-ready data: every field present, snake_case keys, numbers as numbers."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, datetime):
        return format_time(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, betterproto2.Enum):
        return value.proto_name or value.name
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def from_plain(message_type: type[_Message], data: Mapping[str, Any]) -> _Message:
    """The inverse of `to_plain`. Unknown keys are dropped, as a newer writer may add some."""
    return message_type.from_dict(data, ignore_unknown_fields=True)


def format_time(time: datetime) -> str:
    """Not by `strftime`, which writes a year before 1000 in a form that cannot be read back."""
    return time.astimezone(timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")
