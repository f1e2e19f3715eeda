"""Events: CloudEvents 1.0 documents whose data is a message from `protos/`."""

import builtins
import json
import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import betterproto2

from trimtab_core.errors import InvalidInputError
from trimtab_core.messages import format_time, from_plain, to_plain
from trimtab_core.names import escape, full_name
from trimtab_runtime.telemetry import describe_span, is_exporting, note_event, trace_headers

_Message = TypeVar("_Message", bound=betterproto2.Message)

SUBJECT_ROOT = "trimtab"
# These come all the time, from everything that runs.
ROUTINE_TYPES = frozenset({"job.usage", "trial.usage", "metrics.persisted", "switch.applied"})
# What the subject names, by the event's topic.
_SUBJECT_IS = dict.fromkeys(("job", "switch", "plan", "metrics"), "job") | dict.fromkeys(
    ("trial", "experiment", "benchmark"), "experiment"
)
_RUN_TYPES = ("job.started", "job.usage", "job.ended")


@dataclass(frozen=True)
class Event:
    id: str
    # TOPIC.EVENT, such as job.started.
    type: str
    # NAMESPACE/NAME of what the event is about.
    subject: str
    time: datetime
    data: dict[str, Any]
    traceparent: str = ""

    @classmethod
    def new(
        cls, event_type: str, subject: str, data: betterproto2.Message | dict[str, Any]
    ) -> "Event":
        """An event in the current trace. Ids sort in the order in which a host made them."""
        is_routine = event_type in ROUTINE_TYPES
        event = cls(
            id=f"{time.time_ns():016x}{secrets.token_hex(8)}",
            type=event_type,
            subject=subject,
            time=datetime.now(UTC),
            data=data if isinstance(data, dict) else to_plain(data),
            traceparent=trace_headers(is_routine=is_routine).get("traceparent", ""),
        )
        if is_exporting() and not is_routine:
            facts = event.facts()
            note_event(event_type, **facts)
            # An experiment's span outlasts its trials, so theirs are not its own outcome.
            if "trial" not in facts:
                describe_span(**facts)
        return event

    @classmethod
    def from_json(cls, payload: bytes, stored_at: datetime | None = None) -> "Event":
        """An event that gives no time has that of its arrival on the bus, or else the present."""
        try:
            document = json.loads(payload)
            return cls(
                id=str(document["id"]),
                type=str(document["type"]),
                subject=str(document.get("subject", "")),
                time=datetime.fromisoformat(
                    document.get("time") or format_time(stored_at or datetime.now(UTC))
                ).astimezone(UTC),
                data=dict(document["data"]),
                traceparent=str(document.get("traceparent", "")),
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise InvalidInputError(
                f"not a CloudEvents JSON document with id, type and data: {error!r}"
            ) from error

    def to_json(self, service: str) -> bytes:
        document = {
            "specversion": "1.0",
            "id": self.id,
            "source": f"/trimtab/{service}",
            "type": self.type,
            "subject": self.subject,
            "time": format_time(self.time),
            "datacontenttype": "application/json",
            **({"traceparent": self.traceparent} if self.traceparent else {}),
            "data": self.data,
        }
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()

    def data_as(self, message_type: builtins.type[_Message]) -> _Message:
        try:
            message = from_plain(message_type, self.data)
            # Encoding is what proves that every field has its declared type.
            bytes(message)
        except Exception as error:
            raise InvalidInputError(f"data: not a {message_type.__name__}: {error!r}") from error
        return message

    def facts(self) -> dict[str, object]:
        """What a span may say of it: names and its outcome, and nothing that could be secret."""
        topic, data = self.type.partition(".")[0], self.data
        facts = {"job": data.get("job"), _SUBJECT_IS.get(topic, "subject"): self.subject}
        facts["run_id"] = data.get("id" if self.type in _RUN_TYPES else "run_id")
        if topic == "trial":
            facts["trial"] = data.get("name")
        if self.type.endswith((".ended", ".finished", ".diagnosed", ".recovered")):
            facts["outcome"] = data.get("state")
        return facts

    @property
    def nats_subject(self) -> str:
        namespace, _, name = self.subject.partition("/")
        return f"{SUBJECT_ROOT}.{self.type}.{escape(namespace)}.{escape(name)}"


def subject_filter(event_type: str = "", subject: str = "", *, namespace: str = "") -> str:
    """The NATS filter for a topic or a type, and for a subject or a namespace. Empty means any."""
    if not re.fullmatch(r"([a-z_]{1,40}(\.[a-z_]{1,40})?)?", event_type):
        raise InvalidInputError(f"type: {event_type[:80]!r} must be like job or job.ended")
    topic, _, event = event_type.partition(".")
    names = [escape(part) for part in full_name(subject).split("/")] if subject else []
    names = names or [escape(namespace) or "*", "*"]
    return ".".join([SUBJECT_ROOT, topic or "*", event or "*", *names])


def type_in(nats_subject: str) -> str:
    """The TOPIC.EVENT of trimtab.TOPIC.EVENT.NAMESPACE.NAME."""
    return ".".join(nats_subject.split(".")[1:3])


def namespace_in(nats_subject: str) -> str:
    """The NAMESPACE, still escaped, of trimtab.TOPIC.EVENT.NAMESPACE.NAME."""
    return name_in(nats_subject).partition(".")[0]


def name_in(nats_subject: str) -> str:
    """The NAMESPACE.NAME of trimtab.TOPIC.EVENT.NAMESPACE.NAME."""
    return nats_subject.split(".", 3)[-1]
