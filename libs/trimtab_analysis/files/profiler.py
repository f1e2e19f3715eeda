"""Reduces one rank's torch.profiler trace to what is needed to judge it beside the others."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.files.kineto import Gatherer
from trimtab_analysis.files.recording import Span
from trimtab_analysis.gpu.activities import Activities, Events, Role
from trimtab_analysis.gpu.split import Split, split
from trimtab_analysis.gpu.steps import MARKING, OPTIMIZER, PHASES, Steps, find_steps, with_work
from trimtab_analysis.traces.spans import STEP, Label
from trimtab_core.errors import InvalidInputError

_AUTOGRAD = re.compile("^autograd::engine::evaluate_function")
_COLLECTIVE = re.compile("^(c10d|gloo|mpi|ucc):")
_KERNEL_LAUNCH = re.compile("LaunchKernel")
# A few launches have no kernel in any trace, as while a CUDA graph is being recorded.
_MOST_LOST = 0.1


@dataclass(frozen=True)
class RankTrace:
    file: Path
    # As the trace itself or the file's name gives it.
    rank: int | None
    world_size: int | None
    # The GPU's model and the host's name; empty if the trace does not give them.
    model: str
    host: str
    processes: frozenset[str]
    steps: Steps
    # When the steps or else the GPU's work began and ended, in seconds by the host's clock.
    period: tuple[float, float]
    # One of these two is set: the first if the trace holds the work of a GPU.
    split: Split | None
    spans: list[Span]
    # What is wrong with the trace itself, as a sentence with no subject.
    flaws: list[str]

    @property
    def has_collectives(self) -> bool:
        if self.split is None:
            return any(span.label.is_collective for span in self.spans)
        time = self.split.gpu.time
        return time.exposed_communication + time.overlapped_communication > 0

    @property
    def step_seconds(self) -> dict[int, float]:
        """By the step's number, on the GPU if there is one."""
        timed = self.split if self.split and self.steps else self.steps
        return dict(zip(timed.numbers.tolist(), np.diff(timed.bounds).tolist(), strict=True))

    @property
    def marks(self) -> list[tuple[int, Span]]:
        ends = self.steps.bounds[1:]
        columns = self.steps.numbers, np.minimum(self.steps.marked_from, ends), ends
        rows = zip(*(each.tolist() for each in columns), strict=True)
        return [(number, Span(Label(STEP), start, end)) for number, start, end in rows]


def reduce(file: Path, gathered: Gatherer, about: dict[str, Any]) -> RankTrace:
    """`about` is what the file holds beside its events."""
    activities = gathered.finish()
    steps, flaws = find_steps(activities), []
    model = ", ".join(sorted({str(each.get("name", "")) for each in _devices(about)}))
    on_gpu = None
    is_kernel = activities.device.where(lambda each: each.role in (Role.KERNEL, Role.COLLECTIVE))
    if is_kernel.any() and ((whole := with_work(activities, steps)) or not steps):
        if len(whole) < len(steps):
            flaws.append(f"has the GPU's work for only {len(whole)} of its {len(steps)} steps")
        if (lost := _lost_share(activities)) > _MOST_LOST:
            flaws.append(f"lacks the kernels of {lost:.0%} of its launches, so idle time is unsure")
            activities = replace(activities, launch=np.full_like(activities.launch, -1))
        steps, on_gpu = whole, split(activities, whole, model)
    elif not steps:
        raise InvalidInputError(
            f"{file}: marks no steps and has no GPU work; give the profiler a schedule, and call "
            "its step() after each batch"
        )
    elif model:
        flaws.append("has no GPU work, so its times are the host's; add ProfilerActivity.CUDA")
    clock = activities.origin + float(about.get("baseTimeNanoseconds", 0)) / 1e9
    bounds = on_gpu.bounds if on_gpu and not steps else steps.bounds
    return RankTrace(
        file,
        *_rank_and_world_size(file, about),
        model=model,
        host=str(about.get("host_name", "")),
        processes=frozenset(gathered.processes),
        steps=steps,
        period=(clock + bounds[0], clock + bounds[-1]),
        split=on_gpu,
        spans=[] if on_gpu else _host_spans(activities.host, steps),
        flaws=flaws,
    )


def _devices(about: dict[str, Any]) -> list[dict[str, Any]]:
    return about.get("deviceProperties") or about.get("computeProperties") or []


def _rank_and_world_size(file: Path, about: dict[str, Any]) -> tuple[int | None, int | None]:
    given = about.get("distributedInfo") or {}
    rank, world_size = (int(given.get(key, -1)) for key in ("rank", "world_size"))
    if max(rank, world_size) >= 2**31:
        raise InvalidInputError(f"{file}: distributedInfo has a rank or world_size out of range")
    if rank < 0 and (named := re.search(r"(?:rank|worker)[-_]?(\d{1,9})", file.name.lower())):
        rank = int(named[1])
    return rank if rank >= 0 else None, world_size if world_size > 0 else None


def _lost_share(activities: Activities) -> float:
    """Of the kernel launches between the first and the last that ran, the share with no kernel."""
    calls = activities.calls
    launches = calls.correlation[calls.where(lambda each: _KERNEL_LAUNCH.search(each.name))]
    worked = np.append(np.sort(activities.device.correlation), np.uint32(0))
    ran = np.trim_zeros(worked[np.searchsorted(worked[:-1], launches)] == launches)
    return 1 - float(ran.mean()) if len(ran) else 0.0


def _host_spans(host: Events, steps: Steps) -> list[Span]:
    """The passes, waits for data, saves and collectives of a job that runs on the CPU."""
    marked = []
    for name, pattern in PHASES.items():
        events = host.named(pattern, *MARKING)
        events = events.only(events.where(lambda each: each.track in steps.threads))
        times = zip(events.start.tolist(), events.end.tolist(), strict=True)
        marked += [Span(Label(name), start, end) for start, end in times]
    # Autograd marks each node. A pass is a run of them with no other phase in between.
    breaks = steps.bounds, host.named(OPTIMIZER, *MARKING).start, [span.start for span in marked]
    nodes = host.named(_AUTOGRAD, Role.OPERATOR)
    run = arrays.group_ids(np.searchsorted(np.sort(np.concatenate(breaks)), nodes.start, "right"))
    starts, ends = arrays.smallest(run, nodes.start), arrays.largest(run, nodes.end)
    backward = [Span(Label("backward"), *times) for times in np.transpose((starts, ends)).tolist()]
    spans = *marked, *backward, *_collectives(host.named(_COLLECTIVE, *MARKING), starts, ends)
    return [span for span in spans if span.start >= steps.bounds[0]]


def _collectives(events: Events, starts: arrays.Floats, ends: arrays.Floats) -> Iterator[Span]:
    """Each runs from the call that queued it to the end of gloo's work on another thread.

    `starts` and `ends` are those of the backward passes.
    """
    queued: dict[str, deque[float]] = defaultdict(deque)
    for whole, begun, end in zip(events.names, events.start, events.end, strict=True):
        backend, _, name = whole.replace("::", ":").partition(":")
        key = re.sub(r"base|coalesced|intotensor", "", name.replace("_", ""))
        if backend == "c10d":
            queued[key].append(begun)
        else:
            start = queued[key].popleft() if queued[key] else begun
            index = np.searchsorted(starts, start, "right") - 1
            overlaps = bool(index >= 0 and start < ends[index])
            yield Span(Label(name, is_collective=True, overlaps=overlaps), start, end)
