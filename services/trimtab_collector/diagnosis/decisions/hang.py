"""Tells a hang from a long pause, and finds the rank that the others are waiting for."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_core.states import CauseName, RunState
from trimtab_core.units import format_ranks, format_seconds
from trimtab_protos.native.collector import Stall
from trimtab_protos.trimtab.collector.v1 import Finding

# A rank reports every 2 to 8 s.
_SILENT_SECONDS = 15.0
# How much longer a job may take while something in it is seen to work, as in an evaluation.
_PATIENCE_WHILE_BUSY = 10
_NOT_EXITED = (RunState.RUNNING, RunState.LOST)


def find_hang(
    ranks: Sequence[Rank], now: datetime, *, patience: float, step_seconds: float
) -> Finding | None:
    """`patience` is for how many seconds the job may stand still."""
    alive = [rank for rank in ranks if rank.state in _NOT_EXITED and rank.steps]
    silent = [rank for rank in alive if is_silent(rank, now)]
    stalled = [(rank, rank.stall) for rank in alive if rank.stall and not is_silent(rank, now)]
    is_stepping = len(silent) + len(stalled) < len(alive)
    if is_stepping:
        silent = []  # The job does without them, or they have only lost their way to us.
    if not silent and not stalled:
        return None
    seconds = min([*(stall.seconds for _, stall in stalled), *(_silence(r, now) for r in silent)])
    is_awaited = any(stall.in_collective for _, stall in stalled)
    exited = [rank for rank in ranks if rank.state not in _NOT_EXITED]
    gone = [rank for rank in exited if is_awaited or rank.state != RunState.SUCCEEDED]
    is_busy = (
        is_stepping
        # After its peers have finished, a rank may well be writing out the results.
        or (not gone and any(rank.state == RunState.SUCCEEDED for rank in ranks))
        or any(stall.in_checkpoint or stall.still_seconds < patience for _, stall in stalled)
    )
    if seconds < patience * (_PATIENCE_WHILE_BUSY if is_busy else 1):
        return None
    finding = _among_absent(gone, silent) if gone or silent else _among_stalled(stalled)
    finding.slowdown = seconds / step_seconds if step_seconds else 1.0
    where = " there, though other ranks go on" if is_stepping else ""
    finding.evidence.insert(0, f"For {format_seconds(seconds)}, no step has ended{where}.")
    at_fault = set(finding.ranks)
    if waiting := [(rank, stall) for rank, stall in stalled if rank.rank not in at_fault]:
        who = _named(rank.rank for rank, _ in waiting)
        finding.evidence.append(f"Waiting: {who}, {_where(waiting[0][1])}.")
    return finding


def is_silent(rank: Rank, now: datetime) -> bool:
    return rank.state in _NOT_EXITED and _silence(rank, now) > _SILENT_SECONDS


def _among_absent(gone: Sequence[Rank], silent: Sequence[Rank]) -> Finding:
    ranks = gone or silent
    who = _named(rank.rank for rank in ranks)
    what = "exited" if gone else "stopped reporting"
    return Finding(
        cause=CauseName.HANG,
        ranks=sorted({rank.rank for rank in ranks}),
        summary=f"The job hangs: {who} {what}.",
        evidence=[f"Rank {ranks[0].rank} was on {ranks[0].host}. There is no stack to be had."],
        advice="Read that rank's log, and restart the job from its last checkpoint."
        if gone
        else "The process is dead, frozen, cut off, or holding Python's interpreter lock. "
        "Look at its host; `py-spy dump` shows where a living one is.",
    )


def _among_stalled(stalled: Sequence[tuple[Rank, Stall]]) -> Finding:
    culprits = _awaited(stalled)
    stall = culprits[0][1]
    who = _named(rank.rank for rank, _ in culprits)
    evidence = [f"Rank {culprits[0][0].rank}, on {culprits[0][0].host}, is {_where(stall)}."]
    if (most := max(other.collectives for _, other in stalled)) > stall.collectives:
        evidence.append(f"It has begun {stall.collectives} collectives, and the others {most}.")
    if len(culprits) < len(stalled):
        summary = f"The job hangs in step {stall.step}: {who} never reached the collective."
        advice = "The stack shows what holds it up. Mend that, and restart from a checkpoint."
    else:
        summary = f"The job hangs in step {stall.step}, on {who}."
        advice = (
            "No rank stands out, so look at what the stack waits for: network, storage, a lock."
        )
    return Finding(
        cause=CauseName.HANG,
        ranks=sorted({rank.rank for rank, _ in culprits}),
        summary=summary,
        evidence=evidence,
        advice=advice,
        stack=list(stall.stack),
    )


def _awaited(stalled: Sequence[tuple[Rank, Stall]]) -> Sequence[tuple[Rank, Stall]]:
    outside = [each for each in stalled if not each[1].in_collective] or stalled
    fewest = min(stall.collectives for _, stall in outside)
    behind = [each for each in outside if each[1].collectives == fewest]
    if len(behind) < len(stalled):
        return behind
    # Nothing marks the collectives, so go by the few that are not where the many are.
    places: dict[tuple[str, ...], list[tuple[Rank, Stall]]] = {}
    for rank, stall in stalled:
        places.setdefault(tuple(stall.stack), []).append((rank, stall))
    rarest = min(map(len, places.values()))
    return [each for group in places.values() if len(group) == rarest for each in group]


def _named(ranks: Iterable[int]) -> str:
    return format_ranks(sorted(set(ranks)))


def _where(stall: Stall) -> str:
    return f"at {stall.stack[-1]}" if stall.stack else f"in step {stall.step}"


def _silence(rank: Rank, now: datetime) -> float:
    return (now - rank.seen_at).total_seconds()
