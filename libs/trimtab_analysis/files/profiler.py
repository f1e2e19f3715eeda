"""Finds steps, passes, waits for data and collectives among one rank's torch.profiler events."""

import bisect
import itertools
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from trimtab_analysis.files.recording import Span
from trimtab_analysis.traces.spans import CHECKPOINT, LOADER, STEP, Label

_STEP_MARK = "ProfilerStep#"
_AUTOGRAD = "autograd::engine::evaluate_function"
_OPTIMIZER = "Optimizer.step#"
# The names that PyTorch gives, and those that people give with `record_function`.
_ANNOTATIONS = {
    LOADER: re.compile(r"enumerate\(DataLoader\)|^\W*data[-_ ]?load", re.IGNORECASE),
    "forward": re.compile(r"DataParallel\.forward$|^\W*forward\W*$", re.IGNORECASE),
    CHECKPOINT: re.compile(r"^\W*(save[-_ ]?)?checkpoint([-_ ]?save)?\W*$", re.IGNORECASE),
}


class _Event(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    thread: Any
    about: dict[str, Any]


def steps_and_spans(raw: list[dict[str, Any]]) -> tuple[list[tuple[int, Span]], list[Span]]:
    events = [
        _Event(
            event["ts"] / 1e6,
            (event["ts"] + event["dur"]) / 1e6,
            event["name"],
            event.get("cat", "").lower(),
            event.get("tid"),
            event.get("args", {}),
        )
        for event in raw
        if event.get("ph") == "X" and event["dur"] >= 0
    ]
    events.sort(key=lambda event: event.start)
    host = [event for event in events if not event.category.startswith(("gpu_", "kernel"))]
    marked = list(_annotated(host))
    kernels = [event for event in events if event.category == "kernel"]
    if not kernels:
        backward = list(_backward_passes(host, marked))
        return _steps(host), [*marked, *backward, *_host_collectives(host, backward)]
    # The host runs ahead of a GPU, so its passes and collectives say little.
    on_device = [event for event in events if event.category == "gpu_user_annotation"]
    stalls = [span for span in marked if span.label.name != "forward"]
    return _steps(on_device) or _steps(host), [*stalls, *map(_kernel, kernels)]


def _steps(events: list[_Event]) -> list[tuple[int, Span]]:
    bounds: dict[int, tuple[float, float]] = {}
    for event in events:
        if event.name.startswith(_STEP_MARK):
            number = int(event.name.removeprefix(_STEP_MARK))
            # A GPU has the mark once for each stream.
            start, end = bounds.get(number, (event.start, event.end))
            bounds[number] = start, max(end, event.end)
    if len(bounds) < 2:
        optimizers = [event for event in events if event.name.startswith(_OPTIMIZER)]
        ends = [event.end for event in optimizers if event.name == optimizers[-1].name]
        bounds = dict(enumerate(itertools.pairwise(ends), 1)) or bounds
    steps = [(number, Span(Label(STEP), *bounds[number])) for number in sorted(bounds)]
    lengths = [span.end - span.start for _, span in steps]
    # The last call of step() opens a step that the end of profiling closes at once.
    return steps[:-1] if lengths[1:] and lengths[-1] < statistics.median(lengths) / 4 else steps


def _annotated(events: list[_Event]) -> Iterator[Span]:
    stepping = {event.thread for event in events if event.name.startswith((_STEP_MARK, _OPTIMIZER))}
    for event in events:
        if event.thread in stepping and not event.name.startswith("aten::"):
            for name, pattern in _ANNOTATIONS.items():
                if pattern.search(event.name):
                    yield Span(Label(name), event.start, event.end)


def _backward_passes(events: list[_Event], marked: list[Span]) -> Iterator[Span]:
    """Autograd marks each node. A pass is a run of them with no other phase in between."""
    breaks = [event.start for event in events if event.name.startswith((_STEP_MARK, _OPTIMIZER))]
    breaks = sorted(breaks + [span.start for span in marked])
    nodes = (event for event in events if event.name.startswith(_AUTOGRAD))
    for _, run in itertools.groupby(nodes, lambda node: bisect.bisect(breaks, node.start)):
        starts, ends, *_ = zip(*run, strict=True)
        yield Span(Label("backward"), starts[0], max(ends))


def _host_collectives(events: list[_Event], backward: list[Span]) -> Iterator[Span]:
    """Each runs from the call that queued it to the end of gloo's work on another thread."""
    queued: dict[str, deque[float]] = defaultdict(deque)
    starts = [span.start for span in backward]
    for event in events:
        backend, _, name = event.name.replace("::", ":").partition(":")
        key = re.sub(r"_|base|coalesced|intotensor", "", name.replace("_", ""))
        if backend == "c10d":
            queued[key].append(event.start)
        elif backend in ("gloo", "mpi", "ucc"):
            start = queued[key].popleft() if queued[key] else event.start
            index = bisect.bisect(starts, start) - 1
            overlaps = index >= 0 and start < backward[index].end
            yield Span(Label(name, is_collective=True, overlaps=overlaps), start, event.end)


def _kernel(event: _Event) -> Span:
    if not event.name.lower().startswith(("nccl", "rccl")):
        return Span(Label("kernel"), event.start, event.end)
    name = event.about.get("Collective name") or re.sub(r"^.*?Kernel_|[_(].*", "", event.name)
    label = Label(str(name), True, str(event.about.get("Process Group Name", "")))
    return Span(label, event.start, event.end)
