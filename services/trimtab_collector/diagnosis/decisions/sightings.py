"""Puts together what launchers and probes see of a job, if all of it stands still."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from trimtab_collector.diagnosis.decisions.ranks import Launcher, Rank
from trimtab_collector.jobs.heartbeat import SILENT_AFTER
from trimtab_core.frame_text import parse_frame
from trimtab_core.states import RunState
from trimtab_protos.native.collector import Frame, Stall, StillRank
from trimtab_protos.trimtab.collector.v1 import PeerWait

_NOT_EXITED = (RunState.RUNNING, RunState.LOST)


@dataclass(frozen=True)
class Sighting:
    """A rank that stands still."""

    view: StillRank
    host: str
    # What its probe says, if that still answers.
    stall: Stall | None = None

    @property
    def rank(self) -> int:
        return self.view.rank

    @property
    def state(self) -> int:
        return self.view.state

    @property
    def shows_only_steps(self) -> bool:
        """Whether neither a launcher nor a probe says what the rank is doing."""
        return self.stall is not None and self.stall.is_inferred and not self.view.pid

    @cached_property
    def stack(self) -> Sequence[Frame]:
        """The probe's stands in where the launcher has none."""
        if self.view.stack or self.stall is None:
            return self.view.stack
        return [Frame(**parse_frame(each)._asdict()) for each in self.stall.stack]

    @property
    def peer_wait(self) -> int:
        """DDP waits within the backward pass, where only the probe can tell."""
        is_marked = self.stall is not None and self.stall.in_collective
        return self.view.peer_wait or (PeerWait.COLLECTIVE if is_marked else PeerWait.NONE)


@dataclass(frozen=True)
class Scene:
    # For how long all of this has been so.
    seconds: float
    still: Sequence[Sighting]
    # Ranks that have made steps and are seen no more: they have exited, or nobody hears of them.
    exited: Sequence[Rank] = ()
    silent: Sequence[Rank] = ()
    others_go_on: bool = False
    # The same as `seconds`, but a loop that only repeats one line does not count as moving.
    line_seconds: float = 0.0
    # If no launcher sees the job: for how long no probe has seen a sign of work.
    workless_seconds: float = 0.0


def is_silent(member: Rank | Launcher, now: datetime) -> bool:
    overdue = now - (member.excused_until or member.seen_at)
    return member.state in _NOT_EXITED and overdue > SILENT_AFTER


def is_out_of_sight(launchers: Sequence[Launcher], now: datetime) -> bool:
    """Whether the job was suspended with its launchers, as by Ctrl-Z, or is cut off as a whole."""
    return bool(launchers) and not _heard(launchers, now)


def scene_of(ranks: Sequence[Rank], launchers: Sequence[Launcher], now: datetime) -> Scene | None:
    """None while the job gets further."""
    heard = _heard(launchers, now)
    alive = [rank for rank in ranks if rank.state in _NOT_EXITED and rank.steps]
    stalls = {(r.host, r.rank): r.stall for r in alive if r.stall and not is_silent(r, now)}
    from_within = [Sighting(StillRank(rank=r), host, stall) for (host, r), stall in stalls.items()]
    if any(not (rank.stall or is_silent(rank, now)) for rank in alive):
        # Ranks that do not depend on each other may hang one by one.
        longest = max((stall.still_seconds for stall in stalls.values()), default=0.0)
        stuck = [s for s in from_within if s.stall and s.stall.still_seconds > longest / 2]
        return Scene(longest, stuck, others_go_on=True) if stuck else None
    standstills = [(each.host, each.standstill) for each in heard if each.standstill is not None]
    if any(not (each.seconds or each.line_seconds) for _, each in standstills):
        return None
    from_outside = [
        Sighting(view, host, stalls.get((host, view.rank)))
        for host, standstill in standstills
        for view in standstill.ranks
    ]
    seen = {(each.host, each.rank) for each in from_outside}
    still = from_outside + [each for each in from_within if (each.host, each.rank) not in seen]
    unseen = [rank for rank in ranks if rank.steps and (rank.host, rank.rank) not in seen]
    exited = [rank for rank in unseen if rank.state not in _NOT_EXITED]
    silent = [rank for rank in unseen if is_silent(rank, now)]
    if not still and (standstills or not silent):
        return None
    absences = [
        *(_silence(rank, now) for rank in silent),
        # A rank's exit is movement too, which its launcher's last report may not have known.
        *(_silence(rank, now) for rank in ranks if rank.state not in _NOT_EXITED),
    ]
    probed = [each.stall for each in still if each.stall and not each.state]
    workless = [each.seconds - each.worked_seconds for each in probed]
    bounds = [*absences, *(each.still_seconds for each in probed)]
    return Scene(
        min([*bounds, *(each.seconds for _, each in standstills)]),
        sorted(still, key=lambda each: each.rank),
        exited,
        silent,
        line_seconds=min([*bounds, *(each.line_seconds for _, each in standstills)]),
        workless_seconds=0.0 if standstills else min([*absences, *workless]),
    )


def _heard(launchers: Sequence[Launcher], now: datetime) -> list[Launcher]:
    return [each for each in launchers if each.state in _NOT_EXITED and not is_silent(each, now)]


def _silence(member: Rank | Launcher, now: datetime) -> float:
    return (now - member.seen_at).total_seconds()
