"""What a request, an automatic trace or an expiry does to a job's switches."""

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import MAX_RANK
from trimtab_core.switches import MAX_CHOSEN_RANKS, SWITCHES, switch_names
from trimtab_protos.trimtab.switch.v1 import Capture, SetSwitchesRequest, Switch, SwitchState

_MAX_SECONDS = 366 * 86400
_DIAGNOSIS = "diagnosis"
_EXPIRY = "expiry"


@dataclasses.dataclass(frozen=True)
class Change:
    by: str
    switches: Sequence[Switch] = ()
    capture: Capture | None = None
    # Set if this change begins an automatic trace for that diagnosis.
    diagnosis_id: str = ""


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


def auto_trace(state: SwitchState, diagnosis_id: str, steps: int, until: datetime) -> Change | None:
    """Turn on, for a while, each switch that is off, or is on only for some ranks or some time.

    A switch that the user limited only by steps is left alone: its count could not be restored.
    """
    if state.diagnosis_id == diagnosis_id:
        return None
    traced = [
        Switch(s.name, True, expires_at=until, steps=steps, users_setting=s.users_setting or s)
        for s in state.switches
        if not s.on or s.ranks or s.expires_at
    ]
    return Change(_DIAGNOSIS, traced, diagnosis_id=diagnosis_id) if traced else None


def end_of(switches: Sequence[Switch]) -> Change | None:
    """Turn the switches off or, after an automatic trace, back to what the user had set."""
    author = _DIAGNOSIS if all(each.users_setting is not None for each in switches) else _EXPIRY
    after = [s.users_setting or Switch(s.name) for s in switches]
    return Change(author, after) if after else None


def checked_ranks(ranks: Sequence[int]) -> list[int]:
    if len(ranks) > MAX_CHOSEN_RANKS:
        raise InvalidInputError(f"ranks: choose at most {MAX_CHOSEN_RANKS}, or none to mean all")
    if not all(0 <= rank <= MAX_RANK for rank in ranks):
        raise InvalidInputError(f"ranks: each must be from 0 to {MAX_RANK}")
    return sorted(set(ranks))
