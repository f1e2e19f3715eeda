"""Lays the GPUs of a job's ranks out as one trace, using no clock but each rank's own."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints, Mask
from trimtab_analysis.gpu.intervals import Intervals
from trimtab_analysis.gpu.split import Split
from trimtab_analysis.traces.spans import whole_steps
from trimtab_analysis.traces.trace import Exchanges, Kind, Trace

# A collective with less than this share of it exposed held nothing up.
_HIDDEN = 0.01


class _Calls(NamedTuple):
    """A row for each rank's part in a collective, by lane and then by start."""

    lane: Ints
    # Shared by the collectives of one name in one process group.
    route: Ints
    start: Floats
    end: Floats


def lay_out(by_rank: Mapping[int, Split]) -> Trace:
    ranks, steps = whole_steps(
        np.concatenate([np.full(len(each.numbers), rank) for rank, each in by_rank.items()]),
        np.concatenate([each.numbers for each in by_rank.values()]),
    )
    if not len(steps):
        return Trace()
    splits = [by_rank[rank] for rank in ranks.tolist()]
    routes: dict[tuple[str, str], int] = {}
    own = [_calls(each, n * len(steps), steps, routes) for n, each in enumerate(splits)]
    calls = _Calls(*map(np.concatenate, zip(*own, strict=True)))
    is_matched = _is_matched(calls, len(steps))
    calls = _Calls._make(column[is_matched] for column in calls)
    exchanges = _exchanges(calls, len(steps), [name for name, _ in routes])
    parts = [_entries(each, n, steps, calls, exchanges.transfer) for n, each in enumerate(splits)]
    lane, kind, seconds, exchange = map(np.concatenate, zip(*parts, strict=True))
    if not splits[0].gpu.time.steps:
        # Ranks with no steps were traced for different times, and only their shares compare.
        lengths = arrays.sums(lane, seconds, len(ranks))
        seconds *= arrays.ratio(np.median(lengths, keepdims=True), lengths)[lane]
    return Trace(
        ranks=ranks,
        steps=steps,
        stages=np.zeros(len(ranks), np.int64),
        lane=lane,
        kind=kind,
        seconds=seconds,
        exchange=exchange,
        exchanges=exchanges,
        run_queue=np.zeros(len(ranks)),
        gpus=[
            replace(each.gpu, time=replace(each.gpu.time, rank=rank))
            for rank, each in zip(ranks.tolist(), splits, strict=True)
        ],
    )


def _calls(split: Split, first: int, steps: Ints, routes: dict[tuple[str, str], int]) -> _Calls:
    """One rank's collectives. `first` is its first lane, and new routes are added to `routes`."""
    events, number = split.collectives, split.numbers[split.launched_in]
    used, index = np.unique(events.activity, return_inverse=True)
    named = [(_operation(events.activities[n].name), events.activities[n].group) for n in used]
    route = np.array([routes.setdefault(each, len(routes)) for each in named], np.int64)[index]
    limits = split.bounds[split.launched_in], split.bounds[split.launched_in + 1]
    start, end = (np.clip(times, *limits) for times in (events.start, events.end))
    rows = np.flatnonzero(np.isin(number, steps))
    rows = rows[np.argsort(number[rows], kind="stable")]
    return _Calls(first + np.searchsorted(steps, number[rows]), route[rows], start[rows], end[rows])


def _operation(kernel: str) -> str:
    """Such as AllReduce for ncclDevKernel_AllReduce_Sum_f32_RING_LL."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    found = re.search(r"Kernel_([A-Za-z]+)", name)
    return found[1] if found else re.split("[<(]", name)[0]


def _is_matched(calls: _Calls, steps: int) -> Mask:
    """Collectives are matched by their order, which takes peers that have as many in the step."""
    turn = arrays.group_ids(calls.route, calls.lane % steps)
    own = arrays.group_ids(turn, calls.lane)
    counts = np.bincount(own)[own].astype(np.float64)
    is_even = arrays.largest(turn, counts) == arrays.smallest(turn, counts)
    is_matched: Mask = is_even[turn] & (np.bincount(turn)[turn] > counts)
    return is_matched


def _exchanges(calls: _Calls, steps: int, names: list[str]) -> Exchanges:
    """The shortest part of a meeting waited for no peer, so it is the transfer's time."""
    own = arrays.group_ids(calls.route, calls.lane)
    meeting = arrays.group_ids(calls.route, calls.lane % steps, arrays.ordinals(own))
    transfer = arrays.smallest(meeting, calls.end - calls.start)[meeting]
    # Routes of one name are compared for speed. Those that are used at different rates, such as a
    # tensor-parallel group's and a data-parallel one's, carry different things and are kept apart.
    route = arrays.group_ids(calls.route)
    rate = arrays.largest(route, np.bincount(own)[own].astype(np.float64)).astype(np.int64)
    name = arrays.group_ids(np.unique(names, return_inverse=True)[1][calls.route], rate[route])
    examples = calls.route[np.unique(name, return_index=True)[1]]
    return Exchanges(calls.lane, meeting, route, name, transfer, tuple(names[n] for n in examples))


def _entries(
    split: Split, index: int, steps: Ints, calls: _Calls, transfer: Floats
) -> tuple[Ints, Ints, Floats, Ints]:
    """The lane, kind, seconds and exchange of one rank's entries, in order."""
    rows = np.flatnonzero(calls.lane // len(steps) == index)
    lane, start, end = calls.lane[rows], calls.start[rows], calls.end[rows]
    cuts = np.unique(np.concatenate((split.bounds, start, end)))
    number = split.numbers[np.searchsorted(split.bounds, cuts[:-1], "right") - 1]
    is_kept = np.isin(number, steps)
    begins, ends = cuts[:-1][is_kept], cuts[1:][is_kept]
    lanes = index * len(steps) + np.searchsorted(steps, number[is_kept])

    def seconds(kind: Kind, since: Floats, until: Floats) -> Floats:
        before, after = (np.interp(at, split.times, split.seconds[kind]) for at in (since, until))
        return np.maximum(after - before, 0)

    # Exposed time under no matched collective is what it is: no replay can work it out anew.
    exposed = seconds(Kind.WAITING, begins, ends)
    is_replayed = arrays.covered((begins + ends) / 2, start, end)
    transfers_from = np.maximum(end - transfer[rows], start)
    moving = exposed * _share_within(begins, ends, transfers_from, end) * is_replayed
    is_hidden = seconds(Kind.WAITING, start, end) < _HIDDEN * (end - start)
    work = [kind for kind in split.seconds if kind is not Kind.WAITING]
    # Each part has the lane, time, kind, seconds and exchange of some entries.
    parts: list[tuple[ArrayLike, ...]] = [
        (lane, start, Kind.POST, 0.0, rows),
        (lane, np.where(is_hidden, np.inf, end), Kind.AWAIT, 0.0, rows),
        *((lanes, begins, kind, seconds(kind, begins, ends), -1) for kind in work),
        (lanes, begins, Kind.WAITING, exposed * is_replayed - moving, -1),
        (lanes, begins, Kind.TRANSFER, moving, -1),
        (lanes, begins, Kind.UNEXPLAINED, exposed * ~is_replayed, -1),
    ]
    columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    lane, time, kind, lengths, exchange = map(np.concatenate, columns)
    order = np.lexsort((time, lane))
    order = order[((lengths > 0) | (exchange >= 0))[order]]
    return lane[order], kind[order], lengths[order], exchange[order]


def _share_within(begins: Floats, ends: Floats, starts: Floats, stops: Floats) -> Floats:
    """The share of each piece that lies in any of the intervals from `starts` to `stops`."""
    within = Intervals.merged(starts, stops)
    inside = within.seconds_before(ends) - within.seconds_before(begins)
    return np.clip(inside / (ends - begins), 0, 1)
