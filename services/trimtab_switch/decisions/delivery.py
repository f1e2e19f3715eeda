"""How far a change has reached a job's ranks, and whether they have used up a switch."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from trimtab_protos.trimtab.switch.v1 import Switch, SwitchState, SwitchStatus


class Delivery(StrEnum):
    APPLIED = "applied"
    UNANSWERED = "unanswered"
    NO_RANK_CONNECTED = "no_rank_connected"


@dataclass(frozen=True)
class Follower:
    """What one of a job's ranks last told us."""

    rank: int
    world_size: int
    connected: bool
    # The revision that it follows; -1 before its first acknowledgement.
    revision: int
    finished_switches: Collection[str]


def is_spent(switch: Switch, followers: Iterable[Follower], now: datetime) -> bool:
    """Whether its time is up, or some rank has traced all its steps and none is still tracing."""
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
        return SwitchStatus(state=state, delivery=Delivery.NO_RANK_CONNECTED)
    return SwitchStatus(
        state=state,
        delivery=Delivery.APPLIED if applied == expected else Delivery.UNANSWERED,
        applied_ranks=sorted(applied),
        unanswered_ranks=sorted(expected - applied),
        connected_ranks=sorted(connected),
    )
