"""Where the GPUs' time goes in profiler traces, in the terminal."""

from collections.abc import Iterable, Sequence

from trimtab_cli.output import print_table, say
from trimtab_core.units import format_seconds
from trimtab_present.wording import counted
from trimtab_protos.trimtab.collector.v1 import GpuTime, IdleReasons

_RANKS_SHOWN = 16
_NAMES_SHOWN = 5
_LONGEST_NAME = 80
# A part with a smaller share of the step would be shown as 0%.
_LEAST_SHARE = 0.005
_REASONS = {
    "data_loader": "the host waits for the loader",
    "checkpoint": "the host saves a checkpoint",
    "launches": "the host has not launched the next work",
    "copies": "the host is in a copy",
    "synchronization": "the host waited for the device, and had nothing queued",
    "queued": "the next work is launched, and waits on the device",
    "unknown": "unknown: the trace has no launch for the next work",
}


def print_gpu_time(times: Sequence[GpuTime], blamed: set[int]) -> None:
    """Gives every rank's split, and the details of the one at fault or else the idlest."""
    ordered = sorted(times, key=lambda each: (each.rank not in blamed, -each.idle))
    first = ordered[0]
    period = f"a step, over {counted(first.steps, 'step')}" if first.steps else "the whole trace"
    say(f"GPU time in {period}{f' ({first.device})' if first.device else ''}:", "dim")
    print_table(
        (
            ">RANK",
            ">STEP" if first.steps else ">TIME",
            ">COMPUTE",
            ">EXPOSED COMMUNICATION",
            ">IDLE",
        ),
        (
            (
                str(each.rank),
                _time(each.step),
                *(
                    f"{_time(part)} ({_share(part, each)})"
                    for part in (each.compute, each.exposed_communication, each.idle)
                ),
            )
            for each in sorted(ordered[:_RANKS_SHOWN], key=lambda each: each.rank)
        ),
    )
    if len(times) > _RANKS_SHOWN:
        say(f"and {counted(len(times) - _RANKS_SHOWN, 'more rank')}; --json has them all", "dim")
    if first.overlapped_communication > _LEAST_SHARE * first.step:
        hidden = _time(first.overlapped_communication)
        say(f"Compute hides another {hidden} of communication, which costs nothing.", "dim")
    on_rank = f" ON RANK {first.rank}" if len(times) > 1 else ""
    reasons = first.idle_reasons or IdleReasons()
    for heading, rows in (
        ("WHY THE GPU IDLES", [(why, getattr(reasons, name)) for name, why in _REASONS.items()]),
        ("THE HOST IN THE GAPS", [(each.name, each.seconds) for each in first.host_operations]),
        (
            "YOUR FUNCTIONS IN THE GAPS",
            [(each.name, each.seconds) for each in first.host_functions],
        ),
    ):
        _print_parts(
            heading + on_rank, [r for r in rows if r[1] > _LEAST_SHARE * first.step], first
        )
    kernels = ((each.name, each.seconds) for each in first.top_kernels)
    _print_parts(f"TOP KERNELS{on_rank}", kernels, first)


def _print_parts(heading: str, parts: Iterable[tuple[str, float]], of: GpuTime) -> None:
    if longest := sorted(parts, key=lambda part: -part[1])[:_NAMES_SHOWN]:
        say()
        print_table(
            (">TIME", ">SHARE", heading),
            ((_time(seconds), _share(seconds, of), _cut(name)) for name, seconds in longest),
        )


def _time(seconds: float) -> str:
    return format_seconds(round(seconds, 6))


def _share(seconds: float, of: GpuTime) -> str:
    return f"{seconds / of.step:.0%}" if of.step else "-"


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
