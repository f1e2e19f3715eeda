"""Traces, metrics, and logs that carry the trace id."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version

from opentelemetry import context, metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import mask_text
from trimtab_core.messages import format_time

# Read once, so that it stays this process's own through an upgrade.
VERSION = version("trimtab")
# From this long on, routine work is worth a span.
SLOW_SECONDS = 1.0

meter = metrics.get_meter("trimtab")
_tracer = trace.get_tracer("trimtab")
_propagator = TraceContextTextMapPropagator()
_ids = RandomIdGenerator()
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_MAX_ATTRIBUTE_CHARACTERS = 500
_MAX_MASKED_CHARACTERS = 4000
# By id, the routine spans that are under way, and for how many seconds each stays routine.
_routine: dict[int, float] = {}


def span(
    name: str,
    *,
    kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    parent: Mapping[str, object] | None = None,
    attributes: Mapping[str, str] | None = None,
    routine_seconds: float | None = None,
) -> AbstractContextManager[trace.Span]:
    """A span that continues the trace in the `parent` headers, or else the current one.

    With `routine_seconds`, it is exported only if it fails, takes longer than that, or has its
    trace carried on by another process.
    """
    within = None
    if parent is not None:
        within = _propagator.extract(parent) if "traceparent" in parent else context.Context()
    if _UnexportedSpan.is_enough:
        return _UnexportedSpan(trace.get_current_span(within).get_span_context())
    # The SDK would record an exception's text and stack without masking them.
    started = _tracer.start_span(
        name, within, kind, attributes, record_exception=False, set_status_on_exception=False
    )
    if routine_seconds is not None and started.is_recording() and is_exporting():
        _routine[started.get_span_context().span_id] = routine_seconds
    return trace.use_span(started, True, record_exception=False, set_status_on_exception=False)


def is_exporting() -> bool:
    return _WithoutRoutine.is_in_use


def describe_span(**facts: object) -> None:
    """Says what the current span is about: `run_id="x"` sets the attribute `trimtab.run.id`."""
    if (current := trace.get_current_span()).is_recording():
        current.set_attributes(_attributes(facts))


def note_event(name: str, **facts: object) -> None:
    """Marks the moment in the current span, with facts as `describe_span` takes them."""
    if (current := trace.get_current_span()).is_recording():
        current.add_event(name, _attributes(facts))


def note_failure(kind: str, message: str | None, *, is_ours: bool = True) -> None:
    """A failure that is the caller's mistake leaves the span's status unset."""
    if (current := trace.get_current_span()).is_recording():
        _routine.pop(current.get_span_context().span_id, None)
        describe_span(error=message)
        if is_ours:
            current.set_attribute("error.type", kind)
            current.set_status(trace.StatusCode.ERROR, _safe(message or kind))


def _attributes(facts: Mapping[str, object]) -> dict[str, str]:
    return {f"trimtab.{k.replace('_', '.')}": _safe(str(v)) for k, v in facts.items() if v}


def _safe(text: str) -> str:
    """Masked before it is cut, since the start of a secret is no longer recognised."""
    masked = mask_text(text) if len(text) < _MAX_MASKED_CHARACTERS else "(too long)"
    return masked[:_MAX_ATTRIBUTE_CHARACTERS].encode(errors="replace").decode()


class _WithoutRoutine(BatchSpanProcessor):
    is_in_use = False

    def on_end(self, span: ReadableSpan) -> None:
        seconds = ((span.end_time or 0) - (span.start_time or 0)) / 1e9
        if seconds >= _routine.pop(span.context.span_id, 0):
            super().on_end(span)


class _UnexportedSpan:
    """A span that is only its ids, for logs and for other processes, at a quarter of the cost."""

    # True in a process that exports no spans, and leaves sampling to the default rule.
    is_enough = False

    def __init__(self, parent: trace.SpanContext) -> None:
        own_id = _ids.generate_span_id()
        if parent.is_valid:
            flags, state = parent.trace_flags, parent.trace_state
            self._ids = trace.SpanContext(parent.trace_id, own_id, False, flags, state)
        else:
            self._ids = trace.SpanContext(_ids.generate_trace_id(), own_id, False, _SAMPLED)

    def __enter__(self) -> trace.Span:
        span = trace.NonRecordingSpan(self._ids)
        self._token = context.attach(trace.set_span_in_context(span))
        return span

    def __exit__(self, *exception: object) -> None:
        context.detach(self._token)


def trace_headers(*, is_routine: bool = False) -> dict[str, str]:
    """The headers that carry the current trace to another process.

    Unless what that process will do `is_routine`, the current span is exported as its parent.
    """
    if not is_routine:
        _routine.pop(trace.get_current_span().get_span_context().span_id, None)
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers


class Timer:
    """The histogram `trimtab_SUBSYSTEM_seconds` and the counter `trimtab_SUBSYSTEM_errors_total`.

    Both have the label `method`, whose values must come from a fixed set: OpenTelemetry never
    forgets a series.
    """

    def __init__(self, subsystem: str, description: str) -> None:
        self._seconds = meter.create_histogram(
            f"trimtab_{subsystem}_seconds",
            description=f"{description}: time taken.",
            explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS,
        )
        self._errors = meter.create_counter(
            f"trimtab_{subsystem}_errors", description=f"{description}: failures."
        )
        self._methods: set[str] = set()

    @contextmanager
    def time(self, method: str) -> Iterator[None]:
        """Record the block's seconds, and count it as a failure if it raises."""
        if method not in self._methods:
            # A counter that is born at 1 shows no rate, which would hide the first failure.
            self._methods.add(method)
            self._errors.add(0, {"method": method})
        started = time.perf_counter()
        try:
            yield
        except Exception:
            self._errors.add(1, {"method": method})
            raise
        finally:
            self._seconds.record(time.perf_counter() - started, {"method": method})


@contextmanager
def telemetry(service: str, log_level: str, log_format: str) -> Iterator[None]:
    """Set up this process's logs, traces and metrics, and send the last spans on the way out."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(service, as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("runtime", "switch", "brain", "optimizer", "collector", "console"):
        logging.getLogger(f"trimtab_{package}").setLevel(log_level.upper())

    name = os.environ.get("OTEL_SERVICE_NAME") or service
    resource = Resource.create({"service.name": name, "service.version": VERSION})
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    if exporter := _span_exporter():
        tracers.add_span_processor(_WithoutRoutine(exporter))
    _WithoutRoutine.is_in_use = exporter is not None
    _UnexportedSpan.is_enough = exporter is None and "OTEL_TRACES_SAMPLER" not in os.environ
    trace.set_tracer_provider(tracers)
    # The Prometheus exporter would drop the exemplars.
    meters = MeterProvider([PrometheusMetricReader()], resource, AlwaysOffExemplarFilter())
    metrics.set_meter_provider(meters)
    try:
        yield
    finally:
        tracers.shutdown()


def _span_exporter() -> SpanExporter | None:
    def setting(name: str) -> str | None:
        specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
        return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    wanted = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if "otlp" not in wanted.split(","):
        return None
    if setting("PROTOCOL") != "grpc":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        return OTLPSpanExporter()
    try:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter
    except ImportError as error:
        raise InvalidInputError(
            "OTEL_EXPORTER_OTLP_PROTOCOL: grpc needs `pip install "
            "opentelemetry-exporter-otlp-proto-grpc`; or use http/protobuf"
        ) from error
    exporter: SpanExporter = trace_exporter.OTLPSpanExporter()
    return exporter


class _LogFormatter(logging.Formatter):
    def __init__(self, service: str, *, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        ids = trace.get_current_span().get_span_context()
        trace_id = f"{ids.trace_id:032x}" if ids.is_valid else None
        at = format_time(datetime.fromtimestamp(record.created, UTC))
        level, message = record.levelname.lower(), mask_text(super().format(record))
        if self._as_json:
            entry = {"time": at, "level": level, "service": self._service, "message": message}
            return json.dumps({**entry, "logger": record.name, "trace_id": trace_id})
        return f"{at} {level} {f'trace_id={trace_id} ' if trace_id else ''}{message}"
