"""What a request does to a job's switches, and how far a change has got."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import MAX_RANK
from trimtab_core.switches import MAX_CHOSEN_RANKS, SWITCHES, switch_names
from trimtab_protos.trimtab.switch.v1 import (
    Capture,
    SetSwitchesRequest,
    Switch,
    SwitchState,
    SwitchStatus,
)

_MAX_SECONDS = 366 * 86400
_DIAGNOSIS = "diagnosis"
_EXPIRY = "expiry"


@dataclasses.dataclass(frozen=True)
class Change:
    by: str
    switches: Sequence[Switch] = ()
    capture: Capture | None = None
    # Of the diagnosis that borrows the switches with this change.
    diagnosis_id: str = ""


@dataclasses.dataclass(frozen=True)
class Follower:
    """What one of a job's ranks last told us."""

    rank: int
    world_size: int
    connected: bool
    # -1 before its first acknowledgement.
    revision: int
    finished_switches: Collection[str]


def initial_state(job: str, job_uid: str) -> SwitchState:
    return SwitchState(job=job, job_uid=job_uid, switches=[Switch(name) for name in SWITCHES])


def next_state(state: SwitchState, change: Change, now: datetime) -> SwitchState:
    revision = state.revision + 1
    changed = {new.name: dataclasses.replace(new, revision=revision) for new in change.switches}
    return dataclasses.replace(
        state,
        revision=revision,
        switches=[changed.get(switch.name, switch) for switch in state.switches],
        changed_by=change.by[:200],
        changed_at=now,
        capture=change.capture,
        diagnosis_id=change.diagnosis_id or state.diagnosis_id,
    )


def plain_switches(values: Mapping[str, bool]) -> list[Switch]:
    return [Switch(name, on) for name, on in values.items()]


def requested_switches(request: SetSwitchesRequest, now: datetime) -> list[Switch]:
    seconds, steps = request.seconds, request.steps
    if not request.on and (request.ranks or seconds is not None or steps is not None):
        raise InvalidInputError("ranks, seconds and steps: give them only when turning on")
    if seconds is not None and not 0 < seconds <= _MAX_SECONDS:
        raise InvalidInputError(f"seconds: {seconds:g} must be above 0 and at most a year")
    if steps is not None and steps < 1:
        raise InvalidInputError(f"steps: {steps} must be at least 1")
    ranks = checked_ranks(request.ranks)
    expires_at = None if seconds is None else now + timedelta(seconds=seconds)
    return [
        Switch(name, request.on, ranks, expires_at, steps or 0)
        for name in switch_names(request.switches)
    ]


def borrow(state: SwitchState, diagnosis_id: str, steps: int, until: datetime) -> Change | None:
    """Turn on, for a while, the switches that may not stay on for every rank by themselves.

    One whose only limit is the user's steps is left alone, since its count could not be given back.
    """
    if state.diagnosis_id == diagnosis_id:
        return None
    borrowed = [
        Switch(s.name, True, expires_at=until, steps=steps, users_setting=_users(s))
        for s in state.switches
        if not s.on or s.ranks or s.expires_at
    ]
    return Change(_DIAGNOSIS, borrowed, diagnosis_id=diagnosis_id) if borrowed else None


def end_of(switches: Sequence[Switch]) -> Change | None:
    """Each goes off or, if it was borrowed, back to what the user had set."""
    author = _DIAGNOSIS if all(each.users_setting is not None for each in switches) else _EXPIRY
    after = [Switch(s.name) if s.users_setting is None else s.users_setting for s in switches]
    return Change(author, after) if after else None


def checked_ranks(ranks: Sequence[int]) -> list[int]:
    if len(ranks) > MAX_CHOSEN_RANKS:
        raise InvalidInputError(f"ranks: choose at most {MAX_CHOSEN_RANKS}, or none to mean all")
    if not all(0 <= rank <= MAX_RANK for rank in ranks):
        raise InvalidInputError(f"ranks: each must be from 0 to {MAX_RANK}")
    return sorted(set(ranks))


def _users(switch: Switch) -> Switch:
    return switch if switch.users_setting is None else switch.users_setting


def next_expiry(state: SwitchState) -> datetime | None:
    return min((s.expires_at for s in state.switches if s.expires_at is not None), default=None)


def is_spent(switch: Switch, followers: Iterable[Follower], now: datetime) -> bool:
    """Out of time, or out of steps: some rank has traced them all, and none is still at it."""
    if switch.expires_at is not None and switch.expires_at <= now:
        return True
    ranks = set(switch.ranks)
    chosen = [each for each in followers if not ranks or each.rank in ranks]

    def has_finished(each: Follower) -> bool:
        return each.revision >= switch.revision and switch.name in each.finished_switches

    return (
        switch.steps > 0
        and any(map(has_finished, chosen))
        and all(has_finished(each) for each in chosen if each.connected)
    )


def status_of(
    state: SwitchState, followers: Iterable[Follower], chosen: Collection[int] = ()
) -> SwitchStatus:
    """`chosen` are the ranks that the caller cares about; empty means all of the run's."""
    present = [each for each in followers if each.connected]
    connected = {each.rank for each in present}
    world_size = max((each.world_size for each in present), default=0)
    expected = set(chosen) or connected.union(range(world_size))
    applied = expected & {each.rank for each in present if each.revision >= state.revision}
    if not connected:
        return SwitchStatus(state=state, delivery="no_rank_connected")
    return SwitchStatus(
        state=state,
        delivery="applied" if applied == expected else "unanswered",
        applied_ranks=sorted(applied),
        unanswered_ranks=sorted(expected - applied),
        connected_ranks=sorted(connected),
    )
