"""Divides what a run held on one host among the causes, so that each hour has exactly one.

The time is cut wherever anything changes. In each slice the causes take their shares in a fixed
order, and what is left was useful.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from trimtab_collector.fleet.decisions.activity import Activity, Period, shortest_idle_spell

# As in advice, a job needs a quarter more cores than it stays within 95% of the time.
_HEADROOM = 1.25
_IDLE_CORES = 0.05
_LOOKS_TO_CALL_A_GPU_UNUSED = 5


class Cause(IntEnum):
    """The numbers are stored."""

    USEFUL = 0
    UNMEASURED = 1
    IDLE = 2
    SLOW = 3
    HUNG = 4
    FAILED = 5
    TOO_LARGE = 6

    @property
    def label(self) -> str:
        return self.name.lower()


WASTE = (Cause.IDLE, Cause.SLOW, Cause.HUNG, Cause.FAILED, Cause.TOO_LARGE)


class Holder(NamedTuple):
    """A launcher, a pod, or a rank that has no launcher."""

    start: float
    end: float
    # What it asked for. 0 means that it did not say.
    cores: float = 0.0
    gpus: float = 0.0
    # None if it was never measured.
    cpu_seconds: float | None = None
    p95_cores: float = 0.0
    peak_cores: float = 0.0
    # If it failed while the run went on without it: from when its work was lost.
    lost_from: float | None = None

    @property
    def needed_cores(self) -> float:
        if self.cpu_seconds is None:
            return self.cores
        return min(self.cores, max(1.0, _HEADROOM * self.p95_cores))


class Spell(NamedTuple):
    """A time for which the whole run was slow or hung, or did work that was then lost."""

    cause: Cause
    start: float
    end: float
    # How much of what it held was wasted.
    share: float = 1.0
    summary: str = ""
    advice: str = ""


@dataclass(frozen=True)
class Stay:
    """A run on one host."""

    holders: Sequence[Holder]
    activity: Activity
    has_steps: bool = False
    # How many GPUs it is taken to have had open, if it is only known that it had some.
    unseen_gpus: float = 0.0
    # Whether a GPU that it opened would certainly have been seen.
    shows_gpus: bool = False


class Entry(NamedTuple):
    """Seconds of one GPU or one core, spread evenly from `start` to `end`."""

    cause: Cause
    start: float
    end: float
    gpus: float
    used_gpus: float
    cores: float
    used_cores: float


@dataclass(slots=True)
class _Slice:
    start: float
    end: float
    holders: int = 0
    lost_holders: int = 0
    unmeasured_holders: int = 0
    asked_cores: float = 0.0
    needed_cores: float = 0.0
    asked_gpus: float = 0.0
    used_cores: float = 0.0
    open_gpus: float = 0.0
    busy_gpus: float | None = None
    # The length of the idle spell that it lies in, and of the time with no GPU open.
    idle_for: float = 0.0
    closed_for: float = 0.0
    hung: float = 0.0
    failed: float = 0.0
    slow: float = 0.0


def entries_of(stay: Stay, spells: Sequence[Spell], idle_after: float, most: int) -> list[Entry]:
    """`most` is how many stretches of time to keep apart."""
    slices = _slices(stay, spells, idle_after)
    activity = stay.activity
    can_tell = stay.shows_gpus or any(period.gpus for period in activity.periods)
    is_sure = can_tell and activity.looks >= _LOOKS_TO_CALL_A_GPU_UNUSED
    entries = []
    at_once = -(-len(slices) // most) or 1
    for first in range(0, len(slices), at_once):
        group = slices[first : first + at_once]
        sums: dict[Cause, list[float]] = {}
        for each in group:
            seconds = each.end - each.start
            gpus = max(each.asked_gpus, each.open_gpus)
            cores = max(each.asked_cores or 1.0, each.used_cores)
            # Without a request, the job holds only what it uses.
            needed_cores = max(each.needed_cores or cores, each.used_cores)
            busy = each.busy_gpus
            is_closed = bool(is_sure and activity.worked and each.closed_for >= idle_after)
            for column, held, needed, used, idle_for in (
                (
                    0,
                    gpus,
                    len(activity.worked) if is_sure else gpus,
                    0.0 if busy is None and can_tell and not each.open_gpus else busy,
                    each.closed_for if is_closed else each.idle_for,
                ),
                (
                    2,
                    cores,
                    needed_cores,
                    None if each.unmeasured_holders == each.holders else each.used_cores,
                    each.idle_for,
                ),
            ):
                for cause, part, used_part in _shares(
                    each, held, needed, used, idle_for, idle_after
                ):
                    row = sums.setdefault(cause, [0.0] * 4)
                    row[column] += part * seconds
                    row[column + 1] += used_part * seconds
        entries += [
            Entry(cause, group[0].start, group[-1].end, *row) for cause, row in sums.items()
        ]
    return entries


def _shares(
    of: _Slice, held: float, needed: float, used: float | None, idle_for: float, idle_after: float
) -> Iterator[tuple[Cause, float, float]]:
    """Each cause's part of what is held of one resource, and of what is used."""
    if not held:
        return
    busy = min(used or 0.0, held)
    failed = of.failed or of.lost_holders / of.holders
    # A short run that sleeps and then crashes has failed, more than it has been idle.
    if of.hung or idle_for >= idle_after or (idle_for and not failed):
        yield Cause.HUNG if of.hung else Cause.IDLE, held, busy
        return
    needed = min(held, max(needed, busy))
    rest = Cause.UNMEASURED if used is None else Cause.USEFUL
    for cause, share, whole, busy_there in (
        (Cause.FAILED, failed, held, busy),
        (Cause.TOO_LARGE, 1 - failed, held - needed, 0.0),
        (Cause.SLOW, (1 - failed) * of.slow, needed, busy),
        (rest, (1 - failed) * (1 - of.slow), needed, busy),
    ):
        if share * whole > 0:
            yield cause, share * whole, share * busy_there


def _slices(stay: Stay, spells: Sequence[Spell], idle_after: float) -> list[_Slice]:
    holders = stay.holders
    first, last = min(each.start for each in holders), max(each.end for each in holders)
    periods, idle = _periods(stay, first, last), _idle_spells(stay, first, last, idle_after)
    spans: list[Holder | Period | Spell] = [*holders, *periods, *spells]
    times = {time for each in spans for time in (each.start, each.end)}
    times.update(time for spell in idle for time in spell)
    times.update(each.lost_from for each in holders if each.lost_from is not None)
    edges = sorted(time for time in times if first <= time <= last)
    slices = [_Slice(start, end) for start, end in pairwise(edges)]

    def within(start: float, end: float) -> list[_Slice]:
        return slices[bisect_left(edges, start) : bisect_left(edges, end)]

    for holder in holders:
        for each in within(holder.start, holder.end):
            each.holders += 1
            each.lost_holders += holder.lost_from is not None and each.start >= holder.lost_from
            each.unmeasured_holders += holder.cpu_seconds is None
            each.asked_cores += holder.cores
            each.needed_cores += holder.needed_cores
            each.asked_gpus += holder.gpus
    for spell in spells:
        for each in within(spell.start, spell.end):
            setattr(each, spell.cause.label, max(getattr(each, spell.cause.label), spell.share))
    for start, end in idle:
        for each in within(start, end):
            each.idle_for = end - start
    for period in periods:
        _spread(period, [each for each in within(period.start, period.end) if each.holders])
    held = [each for each in slices if each.holders]
    _scale_cores(held, holders)
    return held


def _periods(stay: Stay, first: float, last: float) -> list[Period]:
    """The first and the last are stretched to the ends of the stay."""
    periods = [*stay.activity.periods] or [Period(first, last, 1.0, 0.0, None)]
    if stay.unseen_gpus and not any(period.gpus for period in periods):
        periods = [period._replace(gpus=stay.unseen_gpus) for period in periods]
    periods[0] = periods[0]._replace(start=min(first, periods[0].start))
    periods[-1] = periods[-1]._replace(end=max(last, periods[-1].end))
    return periods


def _idle_spells(
    stay: Stay, first: float, last: float, idle_after: float
) -> list[tuple[float, float]]:
    has_worked = stay.has_steps or stay.activity.worked or stay.unseen_gpus
    if not has_worked and all(
        each.cpu_seconds is not None
        and each.cpu_seconds < _IDLE_CORES * (each.end - each.start)
        and each.p95_cores < _IDLE_CORES
        for each in stay.holders
    ):
        return [(first, last)]
    shortest = shortest_idle_spell(last - first, idle_after)
    return [(start, end) for start, end in stay.activity.idle if end - start >= shortest]


def _spread(period: Period, slices: Sequence[_Slice]) -> None:
    """What a period used, it used while it was not idle."""
    whole = sum(each.end - each.start for each in slices)
    working = sum(each.end - each.start for each in slices if not each.idle_for)
    for each in slices:
        weight = 0.0 if each.idle_for else whole / working
        each.open_gpus, each.closed_for = period.gpus, 0.0 if period.gpus else whole
        each.busy_gpus = None if period.gpus_busy is None else period.gpus_busy * weight
        each.used_cores = max(period.cores, _IDLE_CORES) * weight


def _scale_cores(slices: Sequence[_Slice], holders: Sequence[Holder]) -> None:
    """Looks say when cores were used, and the holders' own totals say exactly how much."""
    total = sum(each.cpu_seconds or 0.0 for each in holders)
    idle = sum(each.end - each.start for each in slices if each.idle_for)
    working = sum(each.end - each.start for each in slices if not each.idle_for)
    peak = max(1.0, sum(each.peak_cores for each in holders))
    while_idle = max(0.0, total - peak * working) if idle else 0.0
    seen = sum(each.used_cores * (each.end - each.start) for each in slices)
    for each in slices:
        if each.idle_for:
            each.used_cores = while_idle / idle
        else:
            each.used_cores *= (total - while_idle) / seen
