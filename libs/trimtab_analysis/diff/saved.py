"""A run's summary as a JSON file, and the check that any summary from outside must pass."""

import json
from pathlib import Path

from google.protobuf import json_format

from trimtab_analysis.diff.ledger import PAUSES
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import exact_text, read_bytes
from trimtab_core.messages import to_plain
from trimtab_core.setup import check_setup
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import RunSummary, RunTotals

FORMAT = 1
MAX_PHASES = 24
MAX_STACKS = 300
MAX_DEPTH = 8
MAX_TEXT = 300
LARGEST = 2**53
_MAX_BLOCKS = 64
_MAX_BYTES = 2**23
# Far below any real figure, and high enough that ratios of squares stay finite.
_SMALLEST = 1e-30
_MAX_SECONDS = 1e9
_SHORTEST_STEP = 1e-9
_CURE = "make one with `trimtab diff JOB --save FILE`"


def write_summary(summary: RunSummary, file: Path) -> None:
    file.write_text(json.dumps(to_plain(summary), indent=1, sort_keys=True) + "\n")


def read_summary(file: Path) -> RunSummary:
    text = exact_text(read_bytes(file, "FILE", _MAX_BYTES, _CURE), str(file))
    try:
        message = json_format.Parse(text, native.RunSummary(), ignore_unknown_fields=True)
        summary = RunSummary.parse(message.SerializeToString())
    except (json_format.ParseError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error)[:200].rstrip(".")
        raise InvalidInputError(f"{file}: not a run's summary ({reason}); {_CURE}") from None
    check_summary(summary, str(file))
    return summary


def check_summary(summary: RunSummary, field: str) -> None:
    """Whatever passes can be compared in bounded time, to a finite result."""

    def need(condition: object, name: str, rule: str) -> None:
        if not condition:
            raise InvalidInputError(f"{field}: {name} {rule}; {_CURE}")

    def need_sizes(name: str, *sizes: float, most: float = _MAX_SECONDS) -> None:
        is_fit = all(size == 0 or _SMALLEST <= size <= most for size in sizes)
        need(is_fit, name, f"must be numbers from 0 to {most:g}")

    version = summary.trimtab_run_summary
    if version > FORMAT:
        raise InvalidInputError(f"{field}: a later release saved this summary; upgrade Trimtab")
    need(version == FORMAT and summary.totals, "this", "is not a run's summary")
    totals = summary.totals or RunTotals()
    check_setup(summary.setup, f"{field}: setup")
    for name, most in (("blocks", _MAX_BLOCKS), ("phases", MAX_PHASES), ("stacks", MAX_STACKS)):
        need(len(getattr(summary, name)) <= most, name, f"must be at most {most}")
    need_sizes("totals' seconds", totals.seconds, totals.step_seconds, totals.goodput or 0)
    memory = totals.memory_peak_bytes, totals.gpu_memory_peak_bytes
    need_sizes("totals", totals.steps, totals.work_per_step, totals.ranks, *memory, most=1e30)
    if gauge := summary.gauge:
        times = gauge.mean_seconds, gauge.quiet_seconds
        need_sizes("gauge", *times, gauge.response, gauge.response_error)
        need(all(times), "gauge", "must have times above 0")
    need_sizes("shares", summary.on_core_share, summary.queued_share, most=1)
    need_sizes("blocks", *summary.blocks)
    names = {each.name for each in summary.phases}
    need(len(names) == len(summary.phases), "phases", "must have names that differ")
    for phase in summary.phases:
        need_sizes("phases' seconds", phase.seconds_per_step, phase.error)
        need_sizes("phases' counts", phase.count, phase.steps_to_first, most=LARGEST)
    texts = [totals.job, totals.run_id, totals.state, *names]
    for stack in summary.stacks:
        need(stack.phase in names, "stacks", "must each name one of the phases")
        need(len(stack.where) <= MAX_DEPTH, "stacks", f"must have at most {MAX_DEPTH} frames")
        need_sizes("stacks' seconds", stack.seconds_per_step)
        need_sizes("stacks' samples", stack.samples, stack.interpreting_samples, most=1e30)
        texts += [stack.library_call, *(t for p in stack.where for t in (p.function, p.file))]
    need(max(map(len, texts)) <= 2 * MAX_TEXT, "names", f"must be under {2 * MAX_TEXT} characters")
    if summary.blocks:
        seconds = sum(each.seconds_per_step for each in summary.phases)
        adds_up = abs(seconds - totals.step_seconds) <= seconds / 100
        need(adds_up and totals.steps, "phases", "must add up to the time of the totals' steps")
        stepping = sum(each.seconds_per_step for each in summary.phases if each.name not in PAUSES)
        need(min(stepping, *summary.blocks) >= _SHORTEST_STEP, "steps", "must take some time")
