"""Chooses the steps to analyse, from what each rank says that it has traced."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from trimtab_collector.diagnosis.decisions.ranks import Rank, Traced
from trimtab_core.states import RunState

_FEWEST_STEPS = 6
_MOST_STEPS = 200
# These keep the trace of a large job small enough to analyse in about a second.
_MOST_RANK_STEPS = 12_000
_MOST_SPANS = 200_000
_WAIT_FOR_THE_REST = timedelta(seconds=5)
# Several reports' time, since when a step was reported is only estimated.
_SLACK = timedelta(seconds=10)

Period = tuple[datetime, datetime]


@dataclass(frozen=True)
class Window:
    first: int
    last: int
    # What to add to a member's step numbers, in a job whose ranks go at their own speeds.
    shifts: dict[str, int]
    # When the batches that hold these steps were received, in order. Ranks may have been traced
    # hours apart, and what lies between must not be read.
    periods: Sequence[Period]
    ended_at: datetime

    def first_affordable(self, spans_per_step: float) -> int:
        """Where to begin if each step has so many spans, on all ranks together."""
        steps = max(_FEWEST_STEPS, int(_MOST_SPANS / max(1, spans_per_step)))
        return max(self.first, self.last - steps + 1)


def choose_window(
    ranks: Sequence[Rank], after: datetime, now: datetime, *, wanted_steps: int, patient: bool
) -> Window | None:
    """The steps traced after `after`. If `patient`, None until every rank has sent its own."""
    ready: dict[str, Traced] = {}
    for rank in ranks:
        if rank.traced and (traced := _part_after(rank.traced, after)):
            needed = wanted_steps if patient and not traced.finished else _FEWEST_STEPS
            if _count(traced) >= needed:
                ready[rank.member_id] = traced
    if not ready:
        return None
    traces = ready.values()
    if patient and any(r.state == RunState.RUNNING and r.member_id not in ready for r in ranks):
        earliest = min(traces, key=lambda each: each.started_at)
        step = (earliest.ended_at - earliest.started_at) / _count(earliest)
        if now < earliest.started_at + 3 * wanted_steps * step + _WAIT_FOR_THE_REST:
            return None
    first, last = max(each.first for each in traces), min(each.last for each in traces)
    shifts: dict[str, int] = {}
    if last - first + 1 < _FEWEST_STEPS:
        last = max(each.last for each in traces)
        shifts = {member_id: last - traced.last for member_id, traced in ready.items()}
        first = last - min(map(_count, traces)) + 1
    most = max(_FEWEST_STEPS, min(_MOST_STEPS, _MOST_RANK_STEPS // len(ready)))
    first = max(first, last - most + 1)
    periods = _merged(
        _period_of(traced, first - shifts.get(member_id, 0), last - shifts.get(member_id, 0))
        for member_id, traced in ready.items()
    )
    if not shifts:
        # The ranks made these steps together, so a gap is only an error of the estimates.
        periods = [(periods[0][0], periods[-1][1])]
    return Window(first, last, shifts, periods, max(each.ended_at for each in traces))


def _period_of(traced: Traced, first: int, last: int) -> Period:
    went_on_for = traced.ended_at - _time_of(traced, last + 2)
    return _time_of(traced, first - 2), traced.received_at - max(timedelta(), went_on_for - _SLACK)


def _merged(periods: Iterable[Period]) -> list[Period]:
    merged: list[Period] = []
    for since, until in sorted(periods):
        if merged and since <= merged[-1][1] + _SLACK:
            merged[-1] = merged[-1][0], max(merged[-1][1], until)
        else:
            merged.append((since, until))
    return merged


def _count(traced: Traced) -> int:
    return traced.last - traced.first + 1


def _time_of(traced: Traced, step: int) -> datetime:
    share = max(0, step - traced.first) / _count(traced)
    return traced.started_at + share * (traced.ended_at - traced.started_at)


def _part_after(traced: Traced, after: datetime) -> Traced | None:
    if after <= traced.started_at:
        return traced
    if after >= traced.ended_at:
        return None
    share = (after - traced.started_at) / (traced.ended_at - traced.started_at)
    first = traced.first + int(share * _count(traced)) + 1
    return replace(traced, first=first, started_at=after) if first <= traced.last else None
