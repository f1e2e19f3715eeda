"""When a diagnosis opens, and when its run has recovered. See docs/diagnosis.md."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from trimtab_analysis import Verdict
from trimtab_collector.diagnosis.decisions import conclusions
from trimtab_collector.diagnosis.decisions.pace import LEAST_SLOWDOWN
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_collector.diagnosis.decisions.sightings import is_silent
from trimtab_collector.diagnosis.decisions.state import RunDiagnoses, Subject
from trimtab_core.states import DiagnosisState, RunState, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis

_LONGEST_COOL_DOWN = timedelta(hours=1)
_BLOCKS_BEFORE_A_SECOND_OPENING = 2
_BLOCKS_BEFORE_EARLIER_RUNS = 3


def begin(state: RunDiagnoses, now: datetime) -> None:
    """Opens the diagnosis of a run's first steps, which ranks trace without being asked."""
    if state.auto_trace:
        state.open("standing", Trigger.OPENING, now)


def after_steps(state: RunDiagnoses, cool_down: timedelta, now: datetime) -> None:
    pace = state.pace
    subjects: tuple[Subject, ...] = ("standing", "change")
    for subject in subjects:
        if (active := state.active.get(subject)) and _has_recovered(state, active.diagnosis):
            state.close(subject, DiagnosisState.RECOVERED, now)
    opening = state.active.get("standing")
    if (
        opening
        and opening.suspects
        and not opening.diagnosis.trace_steps
        and len(pace.first_blocks) >= _BLOCKS_BEFORE_A_SECOND_OPENING
    ):
        opening.diagnosis.step_seconds = pace.current
        state.ask_for_trace(opening, "job.profiling", now)
    slowdown = pace.slowdown()
    if slowdown and pace.more_work_explains(slowdown):
        pace.forget_usual()
    elif slowdown and _is_news(state, slowdown.level, now):
        trigger = Trigger.CREEPING if slowdown.is_creeping else Trigger.SUDDEN
        active = state.open("change", trigger, now)
        active.diagnosis.first_step = slowdown.first_step
        active.diagnosis.step_seconds = slowdown.level
        _look_into(state, "change", cool_down, now)


def after_ranks(
    state: RunDiagnoses, ranks: Sequence[Rank], cool_down: timedelta, now: datetime
) -> None:
    state.rank_count = len({rank.rank for rank in ranks})
    heard = [rank for rank in ranks if rank.state == RunState.RUNNING and not is_silent(rank, now)]
    if heard and all(rank.member_id != state.followed_member for rank in heard):
        state.followed_member = ""
    state.lag.look(ranks)
    change = state.active.get("change")
    if change is None and state.lag.is_lasting and now >= state.cool_until:
        active = state.open("change", Trigger.LAGGING, now)
        active.diagnosis.first_step = state.pace.last_step
        active.diagnosis.usual_step_seconds = state.lag.peers
        active.diagnosis.step_seconds = state.lag.slowest
        _look_into(state, "change", cool_down, now)
    reported = min((rank.last_step for rank in heard or ranks if rank.steps), default=0)
    state.checkpoints.add(ranks, reported)
    finding = state.checkpoints.finding(state.pace.usual, state.earlier_checkpoint_seconds)
    if finding is None:
        if "checkpoints" in state.active:
            state.close("checkpoints", DiagnosisState.RECOVERED, now)
    elif "checkpoints" not in state.active:
        active = state.open("checkpoints", Trigger.CHECKPOINTS, now)
        active.diagnosis.first_step = state.checkpoints.first_slow_step
        active.diagnosis.step_seconds = state.pace.usual * finding.slowdown
        state.raise_alarm(active, [finding], now)


def is_ready_for_earlier_runs(state: RunDiagnoses) -> bool:
    blocks = len(state.pace.first_blocks)
    return not state.has_met_earlier_runs and blocks >= _BLOCKS_BEFORE_EARLIER_RUNS


def compare_with(
    state: RunDiagnoses, earlier: Sequence[RunDiagnoses], cool_down: timedelta, now: datetime
) -> None:
    """`earlier` are runs of the same job with as many ranks, newest first."""
    state.has_met_earlier_runs = True
    saves = sorted(filter(None, (each.checkpoints.usual for each in earlier)))
    state.earlier_checkpoint_seconds = saves[len(saves) // 2] if saves else 0.0
    usual = state.pace.level_of_earlier_runs([each.pace for each in earlier])
    standing = state.active.get("standing")
    if usual is None or (standing and standing.diagnosis.state == DiagnosisState.SLOW):
        return
    # The opening has raised no alarm, and the new diagnosis's trace will show the same and more.
    state.active.pop("standing", None)
    active = state.open("standing", Trigger.EARLIER_RUNS, now)
    active.diagnosis.usual_step_seconds = usual
    typical = min(earlier, key=lambda each: abs(each.pace.usual - usual))
    active.usual_id, state.earlier_run_id = typical.opening_id, typical.run_id
    _look_into(state, "standing", cool_down, now)


def _is_news(state: RunDiagnoses, level: float, now: datetime) -> bool:
    known = state.active.get("change")
    if now < state.cool_until or (known and known.diagnosis.state == DiagnosisState.TRACING):
        return False
    if known is None or level > conclusions.WORSE * known.diagnosis.step_seconds:
        return True
    # A trace that an outage or a long pause kept from coming is worth another try.
    return state.auto_trace and not known.was_traced


def _look_into(state: RunDiagnoses, subject: Subject, cool_down: timedelta, now: datetime) -> None:
    """Announces the slowdown, asks for a trace, and starts the cool-down."""
    active = state.active[subject]
    state.ask_for_trace(active, "job.degraded", now)
    if now > state.cool_until + _LONGEST_COOL_DOWN:
        state.cool_downs = 0
    wait = min(cool_down * 2 ** min(state.cool_downs, 16), _LONGEST_COOL_DOWN)
    diagnosis = active.diagnosis
    tracing = timedelta(seconds=diagnosis.trace_steps * diagnosis.step_seconds)
    state.cool_until, state.cool_downs = now + tracing + wait, state.cool_downs + 1
    if not state.auto_trace and state.profiles_judged:
        active.settle_at = now + conclusions.WAIT_FOR_PROFILES
    elif not state.auto_trace:
        conclusions.without_trace(state, subject, now, Verdict())


def _has_recovered(state: RunDiagnoses, diagnosis: Diagnosis) -> bool:
    if diagnosis.state not in (DiagnosisState.SLOW, DiagnosisState.CHANGED):
        return False
    if diagnosis.trigger == Trigger.LAGGING:
        return not state.lag.behind
    usual = diagnosis.usual_step_seconds
    margin = max(usual * LEAST_SLOWDOWN / 2, (diagnosis.step_seconds - usual) / 4)
    return state.pace.has_stayed_below(usual + margin, diagnosis.first_step)
