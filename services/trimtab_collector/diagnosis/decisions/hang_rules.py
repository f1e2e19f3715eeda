"""Decides when a standstill is a hang, when it is beyond doubt, and when it is over.

docs/hangs.md gives the times that follow from these factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import inf

from trimtab_collector.diagnosis.decisions.culprits import Culprits, find_awaited
from trimtab_collector.diagnosis.decisions.hang_words import finding_of
from trimtab_collector.diagnosis.decisions.ranks import Launcher, Rank
from trimtab_collector.diagnosis.decisions.sightings import (
    Scene,
    Sighting,
    is_out_of_sight,
    is_silent,
    scene_of,
)
from trimtab_collector.diagnosis.decisions.state import RunDiagnoses
from trimtab_core.states import DiagnosisState, RunState, Trigger
from trimtab_protos.trimtab.collector.v1 import Finding, PeerWait, ThreadState

# These are multiples of the setting `hang_after_seconds`.
_IN_DOUBT = 2
_LONGEST_NAP = 5
_BUSY = 10
_KILL_MARGIN = 2
_KILL_IN_DOUBT = 20

_STEPS_BEFORE_A_HANG = 10
_FEWEST_STEPS_BEFORE_A_HANG = 3
_NOTICING_SECONDS = 30.0
# A job that has stood still for less than this may only have been seen twice in one place.
_MOVING_SECONDS = 1.5
# By then each probe has sent its dumps.
_SECONDS_BEFORE_A_KILL = 12.0
# A job that is being killed moves too, so movement without a step must last this long.
_MOVES_BEFORE_IT_IS_OVER = timedelta(seconds=8)
# A rank whose step is overdue reports every 2 s.
_GONE_AFTER = timedelta(seconds=6)
_ON_A_CORE = (ThreadState.RUNNING, ThreadState.COMPUTING)


@dataclass(frozen=True)
class Patience:
    """What a job's own past says of how long it may stand still, in seconds."""

    hang_after: float
    step_seconds: float = 0.0
    longest_pause: float = 0.0

    @property
    def usual(self) -> float:
        steps = _STEPS_BEFORE_A_HANG * self.step_seconds
        return max(self.hang_after, steps, 2 * self.longest_pause)

    def times(self, factor: float) -> float:
        return max(factor * self.hang_after, _FEWEST_STEPS_BEFORE_A_HANG * self.step_seconds)


@dataclass(frozen=True)
class Look:
    """What one review has seen."""

    finding: Finding | None = None
    is_moving: bool = False
    # Profiles are not judged meanwhile, as they would show the standstill as a slowdown.
    is_still: bool = False
    # The ranks that were blamed have since been ended, which does not undo what was seen of them.
    has_lost_culprits: bool = False


def look_for_hang(
    state: RunDiagnoses,
    ranks: Sequence[Rank],
    launchers: Sequence[Launcher],
    hang_after: timedelta,
    now: datetime,
) -> Look:
    """Changes nothing. It may read a dump of each rank, which takes a while."""
    if is_out_of_sight(launchers, now):
        return Look()
    scene = scene_of(ranks, launchers, now)
    is_lost = _has_lost_culprits(state, ranks, scene, now)
    if scene is None:
        # The probes notice a standstill some seconds before the launchers do.
        stalls = [rank.stall for rank in ranks if rank.stall and not is_silent(rank, now)]
        is_still = all(each.seconds / 2 < each.still_seconds < _NOTICING_SECONDS for each in stalls)
        return Look(is_moving=True, is_still=bool(stalls) and is_still, has_lost_culprits=is_lost)
    step_seconds = state.pace.current or max(
        (rank.stepping_seconds / rank.steps for rank in ranks if rank.steps), default=0.0
    )
    patience = Patience(hang_after.total_seconds(), step_seconds, state.pace.longest_pause)
    last_step = max((rank.last_step for rank in ranks if rank.steps), default=None)
    finding = find_hang(scene, patience, last_step)
    is_awaited = any(each.peer_wait for each in scene.still)
    is_held = bool(finding or (scene.line_seconds and is_awaited))
    is_still = is_held or scene.seconds >= _MOVING_SECONDS
    return Look(finding, not is_still, is_still and not scene.others_go_on, is_lost)


def find_hang(scene: Scene, patience: Patience, last_step: int | None) -> Finding | None:
    """`last_step` is None before the job's first."""
    if max(scene.seconds, scene.line_seconds, scene.workless_seconds) < patience.hang_after:
        return None
    culprits = find_awaited(scene)
    has_stepped = last_step is not None
    wait = _before_a_report(scene, culprits, patience, has_stepped=has_stepped)
    clocks = (
        (scene.seconds, wait),
        (scene.line_seconds, _before_a_loops_report(culprits, patience, has_stepped=has_stepped)),
        (scene.workless_seconds, _BUSY * patience.usual),
    )
    seconds = next((lasted for lasted, allowed in clocks if lasted >= allowed), None)
    if seconds is None:
        return None
    finding = finding_of(scene, culprits, last_step, seconds)
    finding.slowdown = seconds / patience.step_seconds if patience.step_seconds else 1.0
    margin = max(wait, patience.usual) + _KILL_MARGIN * patience.hang_after
    kill_at = max(margin, _before_a_kill(scene, culprits, patience), _SECONDS_BEFORE_A_KILL)
    finding.is_conclusive = scene.seconds >= kill_at
    return finding


def after_look(
    state: RunDiagnoses, look: Look, launchers: Sequence[Launcher], now: datetime
) -> None:
    """Raises, revises or withdraws the run's hang."""
    active, finding = state.active.get("hang"), look.finding
    if active is None:
        if finding is not None:
            active = state.open("hang", Trigger.HANG, now)
            active.diagnosis.first_step = state.pace.last_step + 1
            state.raise_alarm(active, [finding], now)
        return
    diagnosis, known = active.diagnosis, active.diagnosis.findings[0]
    # Once a node has been ended, the rest wait for that one, which is not what went wrong.
    is_ending = any(each.state == RunState.FAILED for each in launchers)
    is_settled = is_ending or look.has_lost_culprits
    active.moving_since = (active.moving_since or now) if look.is_moving else None
    has_moved_on = now - (active.moving_since or now) >= _MOVES_BEFORE_IT_IS_OVER
    if finding is None:
        if state.pace.last_step >= diagnosis.first_step or (has_moved_on and not is_settled):
            state.close("hang", DiagnosisState.RECOVERED, now)
        elif not is_ending:
            known.is_conclusive = False
    elif is_settled:
        known.is_conclusive |= finding.is_conclusive
    elif finding.ranks == known.ranks:
        diagnosis.findings = [finding]
    else:
        state.conclude(active, [finding], now)


def _has_lost_culprits(
    state: RunDiagnoses, ranks: Sequence[Rank], scene: Scene | None, now: datetime
) -> bool:
    if "hang" not in state.active:
        return False
    gone = {
        r.rank for r in ranks if r.state != RunState.SUCCEEDED and now - r.seen_at > _GONE_AFTER
    }
    in_sight = {each.rank for each in scene.still if each.view.pid} if scene else set()
    return gone - in_sight >= set(state.active["hang"].diagnosis.findings[0].ranks)


def _before_a_report(
    scene: Scene, culprits: Culprits, patience: Patience, *, has_stepped: bool
) -> float:
    """The likeliest of the culprits to be stuck decides."""
    if scene.others_go_on:
        return _BUSY * patience.usual
    in_doubt = patience.times(_IN_DOUBT)
    plain = min(patience.usual, in_doubt) if has_stepped else in_doubt

    def of(culprit: Sighting) -> float:
        view = culprit.view
        if culprit.shows_only_steps:
            # Its evaluations look like hangs, so only its own past can tell them apart.
            return patience.usual
        # A slow start may sleep and retry until its data or a server is there.
        nap = patience.times(_LONGEST_NAP if has_stepped else _BUSY)
        match culprit.state:
            case ThreadState.SLEEPING if scene.seconds + view.wakes_in_seconds <= nap:
                return in_doubt if culprits.waiting else nap
            case ThreadState.POLLING if not (culprits.waiting or has_stepped):
                return nap
            case ThreadState.RUNNING if view.holds_gil or culprits.waiting or has_stepped:
                return in_doubt
            case ThreadState.COMPUTING if culprits.waiting or culprits.has_unfinished(view.rank):
                return in_doubt
            case ThreadState.RUNNING | ThreadState.COMPUTING:
                return patience.times(_BUSY)
            case ThreadState.UNKNOWN if culprit.stall and culprit.stall.in_checkpoint:
                return in_doubt if culprits.waiting else patience.times(_BUSY)
            case ThreadState.UNKNOWN if scene.exited and not culprits.waiting:
                # After its peers have finished, a rank may well be writing out the results.
                return patience.times(_BUSY)
            case ThreadState.AWAITING | ThreadState.POLLING if not culprits.waiting:
                return in_doubt
        return plain

    return min(map(of, culprits.still), default=plain)


def _before_a_loops_report(culprits: Culprits, patience: Patience, *, has_stepped: bool) -> float:
    """For a loop that turns on the spot. If nobody waits for it, only one that naps is suspect."""
    if culprits.are_awaited:
        return patience.times(_IN_DOUBT)
    naps = any(each.state in (ThreadState.SLEEPING, ThreadState.POLLING) for each in culprits.still)
    return max(patience.times(_BUSY), patience.usual) if naps and has_stepped else inf


def _before_a_kill(scene: Scene, culprits: Culprits, patience: Patience) -> float:
    """A wait that may yet end gets longer, and work that nobody waits for is left alone."""
    in_doubt = _KILL_IN_DOUBT * patience.hang_after
    if scene.others_go_on or not (culprits.still or culprits.waiting):
        return inf
    if culprits.missing:
        # In a collective they have been there, and may be at work on a node that has no launcher.
        is_meeting = all(each.peer_wait == PeerWait.RENDEZVOUS for each in culprits.waiting)
        return in_doubt if is_meeting else inf

    def of(culprit: Sighting) -> float:
        view = culprit.view
        if culprit.peer_wait == PeerWait.RENDEZVOUS and culprit.state != ThreadState.STOPPED:
            return in_doubt
        if culprit.state in (*_ON_A_CORE, ThreadState.UNKNOWN):
            return in_doubt if culprits.waiting or culprits.has_unfinished(view.rank) else inf
        if culprit.state == ThreadState.STOPPED:
            # Whoever has stopped the whole job means to continue it.
            return 0.0 if view.thread or len(culprits.still) < len(scene.still) else inf
        if culprit.state == ThreadState.SLEEPING:
            return 0.0 if view.wakes_in_seconds > _BUSY * patience.hang_after else in_doubt
        return in_doubt if culprit.state in (ThreadState.AWAITING, ThreadState.POLLING) else 0.0

    return max(map(of, culprits.still), default=in_doubt if culprits.silent else 0.0)
