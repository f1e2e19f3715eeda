"""Checks what trainers send, so that whatever is stored can be read back and summed."""

import math

from trimtab._shared.messages import NativeMessage
from trimtab._shared.names import MAX_NAME_BYTES, check_identifier, full_name
from trimtab.errors import InvalidInputError
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member, Resources

MAX_RANK = 2**20
_MAX_AGE_SECONDS = 366 * 86400
_MAX_COMMAND_CHARACTERS = 2**16
_MAX_STACK_CHARACTERS = 2**15
# Far above any real figure, and low enough that sums over members fit in 64 bits.
_MAX_TOTAL = 2**53
COLUMNS = {
    "steps": ("number", "start_ns", "duration_ns"),
    "spans": ("label", "step", "start_ns", "duration_ns", "thread"),
    "samples": ("time_ns", "cpu_cores", "memory_bytes"),
    "checkpoints": ("number", "start_ns", "duration_ns"),
    "scheduling": ("time_ns", "running_ns", "waiting_ns"),
}


def check_join(request: JoinRequest) -> Member:
    """Returns the member, and leaves the job's full name in the request."""
    request.job = full_name(request.job)
    check_identifier(request.run_id, "run_id")
    _check_range(request.age_seconds, "age_seconds", _MAX_AGE_SECONDS)
    if sum(len(word) + 1 for word in request.command) > _MAX_COMMAND_CHARACTERS:
        raise InvalidInputError(f"command: send at most {_MAX_COMMAND_CHARACTERS} characters")
    member = request.member or Member()
    check_identifier(member.id, "member.id")
    if member.role:
        check_identifier(member.role, "member.role")
    if len(member.host) > MAX_NAME_BYTES:
        raise InvalidInputError(f"member.host: use at most {MAX_NAME_BYTES} characters")
    _check_range(member.rank or 0, "member.rank", MAX_RANK)
    requested = member.requested or Resources()
    _check_range(requested.cpu_cores, "member.requested.cpu_cores")
    _check_range(requested.memory_bytes, "member.requested.memory_bytes")
    return member


def check_report(report: NativeMessage) -> None:
    _check_range(report.sequence, "sequence")
    for totals in ("usage", "counters"):
        for field, value in getattr(report, totals).ListFields():
            _check_range(value, f"{totals}.{field.name}")
    for table, columns in COLUMNS.items():
        if len({len(getattr(getattr(report.batch, table), column)) for column in columns}) > 1:
            raise InvalidInputError(f"batch.{table}: its columns must be of equal length")
    spans = report.batch.spans
    if spans.label and not 0 <= min(spans.label) <= max(spans.label) < len(spans.labels):
        raise InvalidInputError("batch.spans.label: must be indexes into labels")
    if not all(map(math.isfinite, report.batch.samples.cpu_cores)):
        raise InvalidInputError("batch.samples.cpu_cores: must be finite")
    _check_vitals(report)


def _check_vitals(report: NativeMessage) -> None:
    traced, stall = report.vitals.traced, report.vitals.stall
    if report.vitals.HasField("traced"):
        _check_range(traced.first, "vitals.traced.first")
        _check_range(traced.last - traced.first, "vitals.traced.last, less first")
        _check_range(traced.end_ns - traced.start_ns, "vitals.traced.end_ns, less start_ns", 2**60)
        offset = report.batch.clock_offset_ns
        _check_range(traced.start_ns + offset, "vitals.traced.start_ns, as Unix time", 2**62)
    _check_range(stall.seconds, "vitals.stall.seconds", _MAX_AGE_SECONDS)
    _check_range(stall.still_seconds, "vitals.stall.still_seconds", _MAX_AGE_SECONDS)
    _check_range(sum(map(len, stall.stack)), "vitals.stall.stack's length", _MAX_STACK_CHARACTERS)


def _check_range(value: float, field: str, highest: float = _MAX_TOTAL) -> None:
    if not 0 <= value <= highest:
        raise InvalidInputError(f"{field}: {value} must be from 0 to {highest}")
