"""The span of a gRPC call, with the attributes of OpenTelemetry's conventions for RPCs."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from grpclib import GRPCError, Status
from grpclib.exceptions import StreamTerminatedError
from grpclib.server import Stream
from opentelemetry.trace import SpanKind

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_runtime import telemetry
from trimtab_runtime.access import caller

# Heartbeats, and the reads that an open page repeats.
_ROUTINE = ("Report", "Acknowledge", "persist_metrics", "Get", "List", "Find", "Search")
# These are routine too, and they wait for news, so that they are never slow.
_WAITING = ("Watch", "Subscribe", "Attend", "Follow")
# The conventions count the other statuses as the caller's mistakes.
_OUR_FAULTS = frozenset(
    {
        Status.UNKNOWN,
        Status.DEADLINE_EXCEEDED,
        Status.UNIMPLEMENTED,
        Status.INTERNAL,
        Status.UNAVAILABLE,
        Status.DATA_LOSS,
    }
)
# What a request's field `name` is of, in each service that has one.
_NAME_OF = {"Jobs": "job", "Experiments": "experiment", "ExperimentViews": "experiment"}


def call_span(method: str, stream: Stream[Any, Any]) -> AbstractContextManager[object]:
    """`method` is PACKAGE.SERVICE/METHOD."""
    metadata: Mapping[str, Any] = stream.metadata or {}
    if not telemetry.is_exporting():
        return telemetry.span(method, parent=metadata)
    return _described(method, stream, metadata)


def describe_request(route: str, request: object) -> None:
    """Says who calls, and about what. Only names are taken, since any other field may be secret."""
    if not telemetry.is_exporting():
        return
    service, _, method = route.rpartition(".")[2].partition("/")
    names = {field: getattr(request, field, None) for field in ("job", "experiment")}
    if service in _NAME_OF and (name := getattr(request, "name", None)):
        names["trial" if method in ("GetTrial", "ReadLog") else _NAME_OF[service]] = name
    for field, name in names.items():
        with suppress(InvalidInputError):
            names[field] = full_name(name) if name and isinstance(name, str) else None
    telemetry.describe_span(**names, run_id=getattr(request, "run_id", None), caller=caller().name)


@contextmanager
def _described(
    method: str, stream: Stream[Any, Any], metadata: Mapping[str, Any]
) -> Iterator[None]:
    attributes = {"rpc.system.name": "grpc", "rpc.method": method}
    if address := stream.peer.addr():
        attributes["client.address"] = address[0]
    short_name = method.rpartition("/")[2]
    routine_seconds = None
    # A caller that sends its own trace wants to see every call in it.
    if "traceparent" not in metadata and short_name.startswith((*_ROUTINE, *_WAITING)):
        routine_seconds = math.inf if short_name.startswith(_WAITING) else telemetry.SLOW_SECONDS
    with telemetry.span(
        method,
        kind=SpanKind.SERVER,
        parent=metadata,
        attributes=attributes,
        routine_seconds=routine_seconds,
    ) as span:
        status = Status.OK
        try:
            yield
        except GRPCError as error:
            status = error.status
            telemetry.note_failure(status.name, error.message, is_ours=status in _OUR_FAULTS)
            raise
        except (asyncio.CancelledError, StreamTerminatedError):
            is_late = stream.deadline is not None and not stream.deadline.time_remaining()
            status = Status.DEADLINE_EXCEEDED if is_late else Status.CANCELLED
            if is_late:
                telemetry.note_failure(status.name, "the caller's deadline passed")
            raise
        finally:
            span.set_attribute("rpc.status_code", status.name)
