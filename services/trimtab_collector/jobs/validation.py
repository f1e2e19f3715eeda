"""Checks what trainers send, so that whatever is stored can be read back and summed."""

from collections.abc import Sequence

from trimtab_analysis import check_profile
from trimtab_core.errors import AlreadyExistsError, InvalidInputError
from trimtab_core.files import CAPTURE_CHUNK_BYTES, MAX_CAPTURE_BYTES
from trimtab_core.frame_text import frame_without_source
from trimtab_core.identity import MAX_RANK, is_reserved_for_others
from trimtab_core.masking import Masker
from trimtab_core.names import MAX_NAME_BYTES, check_identifier, check_labels, full_name
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_protos.trimtab.optimizer.v1 import TrialGpu

_MAX_AGE_SECONDS = 366 * 86400
_MAX_COMMAND_CHARACTERS = 2**16
_MAX_STACK_CHARACTERS = 2**15
# Far above any real figure, and low enough that sums over members fit in 64 bits.
_MAX_TOTAL = 2**53
# Far below any real figure, and high enough that a rate over it is finite.
_LEAST_TOTAL = 1e-12
_MAX_GPUS = 1024
_MAX_SPAN_LABELS = 2**14
# After a capture's data come the end of the gzip stream, and an empty last chunk.
_MAX_CHUNK_INDEX = MAX_CAPTURE_BYTES // CAPTURE_CHUNK_BYTES + 1
# Gzip holds some data back for the next chunk, and makes random data longer.
_MAX_CHUNK_BYTES = CAPTURE_CHUNK_BYTES + 2**18
COLUMNS = {
    "steps": ("number", "start_ns", "duration_ns"),
    "spans": ("label", "step", "start_ns", "duration_ns", "thread"),
    "samples": ("time_ns", "cpu_cores", "memory_bytes"),
    "checkpoints": ("number", "start_ns", "duration_ns"),
    "scheduling": ("time_ns", "running_ns", "waiting_ns"),
}


def check_join(request: api.JoinRequest) -> api.Member:
    """Returns the member, and leaves the job's full name in the request."""
    request.job = full_name(request.job)
    check_identifier(request.run_id, "run_id")
    if is_reserved_for_others(request.run_id, request.job):
        raise AlreadyExistsError(
            f"run_id: {request.run_id} is taken; give {request.job} another TRIMTAB_RUN_ID"
        )
    check_range(request.age_seconds, "age_seconds", _MAX_AGE_SECONDS)
    if sum(len(word) + 1 for word in request.command) > _MAX_COMMAND_CHARACTERS:
        raise InvalidInputError(f"command: send at most {_MAX_COMMAND_CHARACTERS} characters")
    # Any program may call, and not each masks what it sends.
    request.command = Masker().command(request.command)
    check_range(len(request.rendezvous), "rendezvous's length", MAX_NAME_BYTES)
    member = request.member or api.Member()
    check_identifier(member.id, "member.id")
    if member.role:
        check_identifier(member.role, "member.role")
    if len(member.host) > MAX_NAME_BYTES:
        raise InvalidInputError(f"member.host: use at most {MAX_NAME_BYTES} characters")
    check_range(member.rank or 0, "member.rank", MAX_RANK)
    requested = member.requested or api.Resources()
    check_range(requested.cpu_cores, "member.requested.cpu_cores")
    check_range(requested.memory_bytes, "member.requested.memory_bytes")
    check_range(requested.gpus, "member.requested.gpus")
    request.labels = check_labels(request.labels)
    site = member.site or api.Site()
    check_capacity(site.capacity, "member.site.capacity")
    check_labels(site.container_runtime_ids, "member.site.container_runtime_ids")
    check_labels([each for each in (site.pod_uid, site.node) if each], "member.site")
    if granted := request.allocation:
        names = (granted.scheduler, granted.id, granted.account, granted.queue, granted.step)
        check_labels(list(filter(None, (*names, granted.memory_per))), "allocation")
        for name in ("nodes", "tasks", "time_limit_seconds"):
            check_range(getattr(granted, name), f"allocation.{name}")
        if granted.ends_at:
            check_range(granted.ends_at.timestamp(), "allocation.ends_at, in Unix time", 2**33)
    member.kind, member.joined_at = "", None
    return member


def check_capacity(capacity: api.Capacity | None, field: str) -> None:
    for name in ("cpu_cores", "memory_bytes", "gpus") if capacity else ():
        check_range(getattr(capacity, name), f"{field}.{name}")


def check_gpus(gpus: Sequence[native.GpuUse | TrialGpu], field: str) -> None:
    if len(gpus) > _MAX_GPUS:
        raise InvalidInputError(f"{field}: send at most {_MAX_GPUS}")
    for gpu in gpus:
        check_identifier(gpu.uuid, f"{field}.uuid")
        check_range(gpu.memory_bytes, f"{field}.memory_bytes")
        check_range(gpu.busy or 0, f"{field}.busy", 1)


def check_report(report: native.ReportRequest) -> None:
    check_range(report.sequence, "sequence")
    for totals in ("usage", "counters"):
        for field, value in getattr(report, totals).ListFields():
            check_range(value, f"{totals}.{field.name}")
            if 0 < value < _LEAST_TOTAL:
                raise InvalidInputError(
                    f"{totals}.{field.name}: {value} must be 0, or at least {_LEAST_TOTAL}"
                )
    for table, columns in COLUMNS.items():
        if len({len(getattr(getattr(report.batch, table), column)) for column in columns}) > 1:
            raise InvalidInputError(f"batch.{table}: its columns must be of equal length")
    check_gpus(report.gpus, "gpus")
    spans = report.batch.spans
    check_range(len(spans.labels), "batch.spans.labels' count", _MAX_SPAN_LABELS)
    if not all(0 <= label < len(spans.labels) for label in set(spans.label[:])):
        raise InvalidInputError("batch.spans.label: must be indexes into labels")
    samples = report.batch.samples
    if not all(abs(each) <= _MAX_TOTAL for each in (*samples.cpu_cores, *samples.memory_bytes)):
        raise InvalidInputError(f"batch.samples: must be finite, and at most {_MAX_TOTAL}")
    work = report.batch.steps.work
    if work and (len(work) != len(report.batch.steps.number) or min(work) < 0):
        raise InvalidInputError("batch.steps.work: must be empty, or from 0 for each step")
    _check_status(report)
    if report.HasField("profile"):
        check_profile(report.profile)


def check_chunk(chunk: api.CaptureChunk) -> None:
    check_identifier(chunk.capture_id, "capture_id")
    check_range(chunk.index, "index", _MAX_CHUNK_INDEX)
    check_range(len(chunk.data), "data's length", _MAX_CHUNK_BYTES)
    check_range(len(chunk.error), "error's length", _MAX_STACK_CHARACTERS)


def _check_status(report: native.ReportRequest) -> None:
    traced, stall = report.status.traced, report.status.stall
    if report.status.HasField("traced"):
        check_range(traced.first, "status.traced.first")
        check_range(traced.last - traced.first, "status.traced.last, less first")
        check_range(traced.end_ns - traced.start_ns, "status.traced.end_ns, less start_ns", 2**60)
        offset = report.batch.clock_offset_ns
        check_range(traced.start_ns + offset, "status.traced.start_ns, as Unix time", 2**62)
    check_range(stall.seconds, "status.stall.seconds", _MAX_AGE_SECONDS)
    check_range(stall.still_seconds, "status.stall.still_seconds", _MAX_AGE_SECONDS)
    check_range(sum(map(len, stall.stack)), "status.stall.stack's length", _MAX_STACK_CHARACTERS)
    for index, frame in enumerate(stall.stack):
        stall.stack[index] = frame_without_source(frame)


def check_range(value: float, field: str, highest: float = _MAX_TOTAL) -> None:
    if not 0 <= value <= highest:
        raise InvalidInputError(f"{field}: {value} must be from 0 to {highest}")
