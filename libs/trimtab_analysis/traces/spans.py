"""Lays nested and overlapping spans out as a trace, using no clock but each rank's own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints, Mask
from trimtab_analysis.traces.trace import COMPUTE, Exchanges, Kind, Trace

STEP, LOADER, CHECKPOINT = "step", "dataloader", "save_checkpoint"
# Enough to judge by, however long tracing was left on.
MOST_STEPS = 500
# Where spans overlap, the later one here has the time.
_KINDS = {
    "forward": Kind.FORWARD,
    "backward": Kind.BACKWARD,
    LOADER: Kind.LOADER,
    CHECKPOINT: Kind.CHECKPOINT,
    "kernel": Kind.OTHER,
}
_STEP, _COLLECTIVE, _UNKNOWN = -1, -2, -3
# The spans of sends and receives do not say who the peer is.
_POINT_TO_POINT = re.compile("send|recv|receive", re.IGNORECASE)
# Ranks whose steps take the same time to within this share are waiting for each other.
_LOCKSTEP = 0.04
_SHORTEST_STEP = 1e-7


class Label(NamedTuple):
    name: str
    is_collective: bool = False
    group: str = ""
    # Known to run beside the pass that starts it, as DDP's exchange does.
    overlaps: bool = False


@dataclass(frozen=True)
class Spans:
    """Columns. Times are seconds, on a clock that need only hold within a rank."""

    labels: Sequence[Label]
    label: Ints
    rank: Ints
    # A span between two steps belongs to the later.
    step: Ints
    start: Floats
    duration: Floats
    thread: Ints
    # By rank: times, and the running total of its training thread's wait for a core.
    run_queue: Mapping[int, tuple[Floats, Floats]] = field(default_factory=dict)
    # By rank, where a pipeline's layout is known.
    stages: Mapping[int, int] = field(default_factory=dict)

    @property
    def end(self) -> Floats:
        return self.start + self.duration

    @property
    def kind(self) -> Ints:
        kinds = [
            _COLLECTIVE if is_collective else _STEP if name == STEP else _KINDS.get(name, _UNKNOWN)
            for name, is_collective, *_ in self.labels
        ]
        return np.array(kinds, np.int64)[self.label]

    def only(self, rows: Mask | Ints) -> "Spans":
        columns = ("label", "rank", "step", "start", "duration", "thread")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})


def lay_out(spans: Spans, *, steps_are_whole: bool = False) -> Trace:
    """A step runs from the end of the one before, so that it holds the wait for its batch.

    With `steps_are_whole`, even the first step's mark is known to hold that wait.
    """
    marks = spans.only(spans.kind == _STEP)
    ranks, steps = whole_steps(marks.rank, marks.step)
    if not len(steps):
        return Trace()
    # Where the step before was not traced, the wait for this one's batch may be missing.
    follows = np.isin(steps - 1, steps)
    if not steps_are_whole and follows.sum() >= max(3, len(steps) / 2):
        steps = steps[follows]
    trace, is_ordinary = _lay_out(spans, ranks, steps)
    return trace if is_ordinary.all() else _lay_out(spans, ranks, steps[is_ordinary])[0]


def whole_steps(rank: Ints, step: Ints) -> tuple[Ints, Ints]:
    """The ranks to go by, and the steps that every one of them has."""
    once = np.unique(arrays.group_ids(rank, step), return_index=True)[1]
    ranks, counts = np.unique(rank[once], return_counts=True)
    # A rank that was hardly traced would leave the others with no step in common.
    ranks = ranks[2 * counts >= (np.median(counts) if len(counts) else 0)]
    steps, counts = np.unique(step[once][np.isin(rank[once], ranks)], return_counts=True)
    return ranks, steps[counts == len(ranks)]


def _lay_out(everything: Spans, ranks: Ints, steps: Ints) -> tuple[Trace, Mask]:
    """The trace, and which of its steps are ordinary ones."""
    shape = len(ranks), len(steps)
    size = shape[0] * shape[1]

    def lanes_of(spans: Spans, steps: Ints) -> tuple[Spans, Ints]:
        spans = spans.only(np.isin(spans.rank, ranks) & np.isin(spans.step, steps))
        rank = np.searchsorted(ranks, spans.rank)
        return spans, rank * len(steps) + np.searchsorted(steps, spans.step)

    marks = everything.only(everything.kind == _STEP)
    own, lane = lanes_of(marks, steps)
    begins, closes = arrays.largest(lane, own.start, size), arrays.largest(lane, own.end, size)
    threads = np.zeros(size, np.int64)
    threads[lane] = own.thread
    earlier, lane = lanes_of(marks, steps - 1)
    opens = arrays.largest(lane, earlier.end, size)
    follows = np.isfinite(opens) & (opens <= closes)

    spans, lane = lanes_of(everything.only(~np.isin(everything.kind, (_STEP, _UNKNOWN))), steps)
    # What another thread loads or saves holds nothing up.
    is_aside = np.isin(spans.kind, (Kind.LOADER, Kind.CHECKPOINT)) & (spans.thread != threads[lane])
    spans, lane = spans.only(~is_aside), lane[~is_aside]
    opens = np.where(follows, opens, np.minimum(begins, arrays.smallest(lane, spans.start, size)))

    # The lanes go end to end on one axis, a second apart, so that one search serves them all.
    lengths = np.maximum(closes - opens, _SHORTEST_STEP)
    edges = np.cumsum(lengths + 1) - lengths - 1
    start, end = (
        edges[lane] + np.clip(times - opens[lane], 0, lengths[lane])
        for times in (spans.start, spans.end)
    )
    order = np.argsort(start, kind="stable")
    axis = replace(spans, start=start, duration=end - start).only(order)
    lane = lane[order]
    del spans, start, end, order  # A large job's would double the memory that the rest needs.
    trace, times = _entries(axis, lane, edges, edges + lengths, edges + begins - opens)
    trace = replace(
        trace,
        ranks=ranks,
        steps=steps,
        stages=np.array([everything.stages.get(rank, 0) for rank in ranks.tolist()]),
        run_queue=_run_queue(everything, ranks, opens.reshape(shape), closes.reshape(shape)),
    )
    is_before = times < (edges + begins - opens)[trace.lane]
    is_ordinary = _ordinary_steps(trace, is_before)
    return trace if len(trace.exchanges.lane) else _with_hidden_waits(trace, is_before), is_ordinary


def _entries(
    spans: Spans, lane: Ints, opens: Floats, closes: Floats, begins: Floats
) -> tuple[Trace, Floats]:
    """The trace, and the time of each of its entries."""
    is_call = spans.kind == _COLLECTIVE
    exchanges = _exchanges(spans.only(is_call), lane[is_call], len(opens))
    awaited = _awaited(spans.only(is_call), spans.only(~is_call))
    middle, seconds, kind = _pieces(spans, awaited, exchanges.transfer, opens, closes, begins)

    rows = np.arange(len(awaited))
    times = np.concatenate((middle, spans.start[is_call], awaited))
    order = np.argsort(times, kind="stable")
    trace = Trace(
        lane=np.concatenate((np.searchsorted(opens, middle) - 1, *[exchanges.lane] * 2))[order],
        kind=np.concatenate((kind, np.repeat((Kind.POST, Kind.AWAIT), len(rows))))[order],
        seconds=np.concatenate((seconds, np.zeros(2 * len(rows))))[order],
        exchange=np.concatenate((np.full(len(kind), -1), rows, rows))[order],
        exchanges=exchanges,
    )
    return trace, times[order]


def _pieces(
    spans: Spans, awaited: Floats, transfer: Floats, opens: Floats, closes: Floats, begins: Floats
) -> tuple[Floats, Floats, Ints]:
    """Cut the axis wherever anything starts or ends: each piece's middle, seconds and kind."""
    kinds = spans.kind
    ends = spans.end[kinds == _COLLECTIVE]
    transferring = np.maximum(awaited, ends - transfer)
    blocks = awaited < ends

    cuts = (opens, closes, np.maximum(opens, begins), spans.start, spans.end, transferring[blocks])
    cut = np.unique(np.concatenate(cuts))
    middle, seconds = (cut[1:] + cut[:-1]) / 2, np.diff(cut)
    is_inside = arrays.covered(middle, opens, closes)
    middle, seconds = middle[is_inside], seconds[is_inside]
    kind = np.full(len(middle), Kind.OTHER, np.int64)
    for marked in _KINDS.values():
        rows = kinds == marked
        kind[arrays.covered(middle, spans.start[rows], spans.end[rows])] = marked
    kind[arrays.covered(middle, awaited[blocks], ends[blocks])] = Kind.WAITING
    kind[arrays.covered(middle, transferring[blocks], ends[blocks])] = Kind.TRANSFER
    return middle, seconds, kind


def _exchanges(calls: Spans, lane: Ints, lanes: int) -> Exchanges:
    """Matches collectives by their order. The shortest of a match is its transfer time."""
    names = sorted({label.name for label in calls.labels})
    index = {name: number for number, name in enumerate(names)}
    name = np.array([index[label.name] for label in calls.labels], np.int64)[calls.label]
    route = arrays.group_ids(calls.label)
    turn = arrays.ordinals(route * lanes + lane)
    is_lone = np.array([bool(_POINT_TO_POINT.search(each)) for each in names], np.bool_)[name]
    meeting = arrays.group_ids(route, calls.step, turn, np.where(is_lone, lane, -1))
    alike = np.where(is_lone, meeting.max(initial=0) + 1 + route, meeting)
    transfer = arrays.smallest(alike, calls.duration)[alike]
    return Exchanges(lane, meeting, route, name, transfer, tuple(names))


def _awaited(calls: Spans, work: Spans) -> Floats:
    """When each collective began to hold its rank up: once the rank had started all else."""
    posts, ends = calls.start, calls.end
    last_post = posts[np.maximum(np.searchsorted(posts, ends) - 1, np.arange(len(posts)))]
    # A pass that starts a collective goes on to its last one, and then waits for them all.
    passes = work.only(np.isin(work.kind, (Kind.FORWARD, Kind.BACKWARD)))
    enclosing_end = np.maximum(arrays.latest_end(posts, passes.start, passes.end), ends)
    overlaps = np.array([label.overlaps for label in calls.labels], np.bool_)[calls.label]
    overlaps |= np.isin(calls.label, calls.label[last_post > posts])
    last_of_pass = posts[np.maximum(np.searchsorted(posts, enclosing_end) - 1, 0)]
    awaited = np.where(overlaps, np.maximum(last_post, last_of_pass), posts)
    # Work that starts while a collective is under way hides it.
    later = np.searchsorted(work.start, ends) - 1
    hides = later >= np.searchsorted(work.start, posts, "right")
    awaited[hides] = np.maximum(awaited[hides], work.end[later[hides]])
    return awaited


def _run_queue(spans: Spans, ranks: Ints, opens: Floats, closes: Floats) -> Floats:
    waits = np.zeros(len(ranks))
    for index, rank in enumerate(ranks.tolist()):
        if rank in spans.run_queue:
            times, totals = spans.run_queue[rank]
            window = np.clip((opens[index], closes[index]), times[0], times[-1])
            if (watched := np.sum(window[1] - window[0])) > 0:
                before, after = np.interp(window, times, totals)
                waits[index] = np.sum(after - before) / watched
    per_step: Floats = np.clip(waits, 0, 1) * np.mean(closes - opens, axis=1)
    return per_step


def _with_hidden_waits(trace: Trace, is_before: Mask) -> Trace:
    """With no collective marked, ranks in lockstep wait for each other in the unmarked time.

    Whoever has the least of that time did not wait. The wait may be inside the backward pass.
    """
    periods = trace.total(*Kind).mean(axis=1)
    if np.ptp(periods) > _LOCKSTEP * periods.mean():
        return trace
    places = [trace.is_of(Kind.OTHER), trace.is_of(Kind.OTHER, Kind.BACKWARD)]
    totals = [trace.total(*Kind, scaled=place & ~is_before) for place in places]
    choice = int(np.argmax([np.ptp(np.median(total, axis=1)) for total in totals]))
    unmarked = totals[choice]
    kept = arrays.ratio(unmarked.min(axis=0), unmarked).ravel()[trace.lane]
    lanes = np.arange(unmarked.size)
    order = np.argsort(np.concatenate((trace.lane, lanes)), kind="stable")
    seconds = trace.seconds * np.where(places[choice] & ~is_before, kept, 1)
    return replace(
        trace,
        lane=np.concatenate((trace.lane, lanes))[order],
        kind=np.concatenate((trace.kind, np.full(len(lanes), Kind.WAITING)))[order],
        seconds=np.concatenate((seconds, (unmarked - unmarked.min(axis=0)).ravel()))[order],
        exchange=np.full(len(order), -1),
    )


def _ordinary_steps(trace: Trace, is_before: Mask) -> Mask:
    """Which steps to keep: not those after an evaluation, nor a rare long one."""
    count = len(trace.steps)
    between = trace.total(*COMPUTE, scaled=is_before).max(axis=0)
    compute = trace.total(*COMPUTE).max(axis=0)
    typical = np.median(compute)
    is_odd: Mask = between > np.median(between) + typical / 2
    is_long = ~is_odd & (compute > 2 * typical)
    if is_long.sum() <= max(1, count // 10):
        is_odd |= is_long
    return ~is_odd
