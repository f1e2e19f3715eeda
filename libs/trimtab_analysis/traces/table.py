"""Lays a table of a pipeline's operations out as a trace.

It goes by each rank's order and durations. The time between operations is left out of a replay,
since in real tables it is mostly a wait that was not recorded.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints, Mask
from trimtab_analysis.traces.spans import whole_steps
from trimtab_analysis.traces.trace import Exchanges, Kind, Trace


class _Peers(IntEnum):
    NONE = 0
    NEXT_STAGE = 1
    PREVIOUS_STAGE = 2
    OWN_STAGE = 3
    OWN_PIPELINE = 4
    # The ranks of its tensor-parallel group, of which tables hold one.
    UNRECORDED = 5


# The first pattern that an operation's type matches says what it is.
_TYPES = (
    (r"forward.?send|backward.?recv", Kind.TRANSFER, _Peers.NEXT_STAGE),
    (r"forward.?recv|backward.?send", Kind.TRANSFER, _Peers.PREVIOUS_STAGE),
    (r"checkpoint|ckpt|save", Kind.CHECKPOINT, _Peers.NONE),
    (r"embedding.*reduce|clip", Kind.TRANSFER, _Peers.OWN_PIPELINE),
    (r"layernorm.*reduce", Kind.TRANSFER, _Peers.UNRECORDED),
    (r"reduce|gather|scatter|all.?to.?all|broadcast|barrier", Kind.TRANSFER, _Peers.OWN_STAGE),
    (r"forward", Kind.FORWARD, _Peers.NONE),
    (r"backward", Kind.BACKWARD, _Peers.NONE),
    (r"data|load|batch|input", Kind.LOADER, _Peers.NONE),
    (r"\bgc\b|garbage|pause", Kind.PAUSE, _Peers.NONE),
    (r"", Kind.OTHER, _Peers.NONE),
)
# Clocks that agree do so to within this share of a step.
_CLOCK_ERROR = 1e-3


@dataclass(frozen=True)
class Table:
    """Columns, a row for each operation on a rank. Where one was not given, it is all -1."""

    names: Sequence[str]
    name: Ints
    rank: Ints
    stage: Ints
    replica: Ints
    step: Ints
    start: Floats
    duration: Floats
    micro_batch: Ints
    # The part of the model, where a stage has several.
    chunk: Ints

    @property
    def end(self) -> Floats:
        return self.start + self.duration

    def only(self, rows: Mask | Ints) -> "Table":
        columns = (column.name for column in fields(self) if column.name != "names")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def is_named(self, pattern: str) -> Mask:
        return np.array([bool(re.search(pattern, name)) for name in self.names])[self.name]

    def meanings(self) -> tuple[Ints, Ints]:
        """Each row's Kind and _Peers."""
        types = [next(row[1:] for row in _TYPES if re.search(row[0], name)) for name in self.names]
        kind, peers = np.array(types, np.int64)[self.name].T
        return kind, peers


def lay_out(table: Table) -> Trace:
    ranks, steps = whole_steps(table.rank, table.step)
    table = table.only(np.isin(table.rank, ranks) & np.isin(table.step, steps))
    if not len(steps):
        return Trace()
    lane = np.searchsorted(ranks, table.rank) * len(steps) + np.searchsorted(steps, table.step)
    order = np.lexsort((table.name, table.end, table.start, lane))
    table, lane = table.only(order), lane[order]
    is_real = ~_idle_transfers(table, lane)
    table, lane = table.only(is_real), lane[is_real]

    first = np.searchsorted(lane, np.arange(len(ranks)) * len(steps))
    stages = np.maximum(table.stage[first], 0)
    # Ranks that share a replica and a stage are told apart by their order.
    twin = arrays.ordinals(arrays.group_ids(table.replica[first], stages))
    rank = lane // len(steps)
    table = replace(
        table,
        stage=arrays.group_ids(stages)[rank],
        replica=arrays.group_ids(table.replica[first], twin)[rank],
    )
    return replace(
        _entries(table, lane, len(steps)),
        ranks=ranks,
        steps=steps,
        stages=stages,
        run_queue=np.zeros(len(ranks)),
    )


def _idle_transfers(table: Table, lane: Ints) -> Mask:
    """Marks the sends and receives with no peer, which an interleaved schedule records too."""
    is_idle = np.zeros(len(lane), np.bool_)
    kind, last = table.meanings()[0], table.chunk.max()
    if last <= table.stage.max():
        return is_idle
    for pattern, of, peerless in (
        ("forward.?recv", Kind.FORWARD, 0),
        ("forward.?send", Kind.FORWARD, last),
        ("backward.?recv", Kind.BACKWARD, last),
        ("backward.?send", Kind.BACKWARD, 0),
    ):
        rows, passes = np.flatnonzero(table.is_named(pattern)), np.flatnonzero(kind == of)
        size = int(lane.max()) + 1
        counts, of_passes = (np.bincount(lane[each], minlength=size) for each in (rows, passes))
        missing = (of_passes - counts)[lane[rows]]
        with_peer = np.bincount(lane[passes], table.chunk[passes] != peerless, size)
        is_padded = (missing >= 0) & (counts > with_peer)[lane[rows]]
        served = np.searchsorted(lane[passes], lane[rows]) + arrays.ordinals(lane[rows])
        served += missing * pattern.endswith("recv")
        is_idle[rows[is_padded]] = table.chunk[passes[served[is_padded]]] == peerless
    return is_idle


def _exchanges(calls: Table, lane: Ints, call: Ints) -> tuple[Exchanges, Mask]:
    """The exchanges, and which of them their rank waits for."""
    peers = calls.meanings()[1]
    is_link = peers <= _Peers.PREVIOUS_STAGE
    names = [re.sub(r".?(send|recv)$", " send and receive", name) for name in calls.names]
    distinct = sorted(set(names))
    name = np.array([distinct.index(each) for each in names])[calls.name]
    stages = calls.stage.max(initial=0) + 1
    stage = np.where(peers == _Peers.PREVIOUS_STAGE, (calls.stage - 1) % stages, calls.stage)
    route = arrays.group_ids(
        name,
        np.where(peers == _Peers.OWN_PIPELINE, -1, stage),
        np.where(peers == _Peers.OWN_STAGE, -1, calls.replica),
    )
    meeting = arrays.group_ids(
        route, calls.step, arrays.ordinals(lane * len(calls.names) + calls.name)
    )

    # A send and a receive that are made as one call end when both peers have come.
    arrived = arrays.largest(meeting, calls.start)[meeting]
    since_arrival = calls.end - arrays.largest(call, arrived)[call]
    is_early = since_arrival < -_CLOCK_ERROR * np.ptp(calls.end)
    is_send = is_link & calls.is_named("send")
    is_awaited = np.ones(len(lane), np.bool_)
    if is_early[~is_send].sum() > 0.01 * len(lane):
        # The clocks disagree, as some things end before a peer has begun.
        transfer = arrays.smallest(meeting, calls.duration)[meeting]
    else:
        transfer = np.clip(since_arrival, 0, calls.duration)
        if is_early[is_send].sum() > 0.01 * is_send.sum():
            is_awaited = ~is_send
    transfer[is_link & (np.bincount(meeting)[meeting] == 1)] = 0
    return Exchanges(lane, meeting, route, name, transfer, tuple(distinct)), is_awaited


def _entries(table: Table, lane: Ints, steps: int) -> Trace:
    kind, peers = table.meanings()
    row = np.arange(len(lane))
    follows = np.append(False, lane[1:] == lane[:-1])
    is_link = (peers == _Peers.NEXT_STAGE) | (peers == _Peers.PREVIOUS_STAGE)
    is_fused = follows & is_link & np.roll(is_link, 1) & (table.start == np.roll(table.start, 1))
    call = np.maximum.accumulate(np.where(is_fused, 0, row))

    # The lanes go end to end on one axis, so that one search serves them all.
    start = table.start - arrays.smallest(lane, table.start)[lane]
    start += lane * ((start + table.duration).max() + 1)
    end = start + table.duration
    gap = np.maximum(start - np.roll(np.maximum.accumulate(end), 1), 0) * follows
    is_pass = kind <= Kind.BACKWARD
    like = arrays.group_ids(lane // steps, kind, arrays.ordinals(lane * len(Kind) + kind))
    pause = np.maximum(gap - arrays.low_medians(like, gap)[like], 0) * is_pass

    calls, work = row[kind == Kind.TRANSFER], row[kind != Kind.TRANSFER]
    exchanges, is_awaited = Exchanges(), np.zeros(0, np.bool_)
    if len(calls):
        exchanges, is_awaited = _exchanges(table.only(calls), lane[calls], call[calls])
    # A collective that is made in parts may run beside the passes, until the first after its end.
    repeated = table.name[arrays.ordinals(lane * len(table.names) + table.name) > 0]
    last_within = np.searchsorted(start, end[calls] - table.duration[calls] / 100) - 1
    passes_before = np.cumsum(is_pass)
    overlaps = (
        (peers[calls] == _Peers.OWN_STAGE)
        & np.isin(table.name[calls], repeated)
        & (passes_before[last_within] > passes_before[calls])
    )
    blocked, transfer = (
        np.maximum(arrays.largest(call[calls], times * ~overlaps, len(row)), 0)
        for times in (table.duration[calls], exchanges.transfer)
    )
    exchange, heads = np.arange(len(calls)), np.unique(call[calls])
    awaited_at = np.where(overlaps, call[last_within], call[calls])

    # Each part has the rows at which it goes, in this order, and its kind, seconds and exchange.
    busy = arrays.sums(lane, gap + blocked + table.duration * (kind != Kind.TRANSFER))
    idle = (busy.reshape(-1, steps).max(axis=0) - busy.reshape(-1, steps)).ravel()
    parts = [
        np.broadcast_arrays(*part)
        for part in (
            (row, Kind.WAITING, gap - pause, -1),
            (row[pause > 0], Kind.PAUSE, pause[pause > 0], -1),
            (work, kind[work], table.duration[work], -1),
            (call[calls], Kind.POST, 0.0, exchange),
            (heads, Kind.WAITING, (blocked - transfer)[heads], -1),
            (heads, Kind.TRANSFER, transfer[heads], -1),
            (awaited_at[is_awaited], Kind.AWAIT, 0.0, exchange[is_awaited]),
            (row[~np.roll(follows, -1)], Kind.WAITING, idle, -1),
        )
    ]
    place, kinds, seconds, exchange = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(place, kind="stable")
    turn = arrays.ordinals(lane * len(Kind) + kind)
    micro_batch = np.where(table.micro_batch >= 0, table.micro_batch, turn)
    return Trace(
        lane=lane[place[order]],
        kind=kinds[order],
        seconds=seconds[order],
        exchange=exchange[order],
        exchanges=exchanges,
        micro_batch=micro_batch[place[order]],
    )
