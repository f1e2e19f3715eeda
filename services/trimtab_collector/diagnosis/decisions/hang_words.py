"""Puts a live hang into words, which claim only what was seen."""

from collections.abc import Iterable, Sequence

from trimtab_analysis.dumps import findings as of_dumps
from trimtab_analysis.profiles.found import id_of
from trimtab_analysis.words import subject
from trimtab_collector.diagnosis.decisions.culprits import Culprits
from trimtab_collector.diagnosis.decisions.sightings import Scene, Sighting
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks, format_seconds
from trimtab_protos.native.collector import Frame
from trimtab_protos.trimtab.collector.v1 import Finding, PeerWait, Place, ThreadState

_MOST_PLACES = 5
_MOST_HOSTS_NAMED = 3
_STACK_ADVICE = "The stack shows what holds it up. Mend that, and restart from a checkpoint."
_STEPS_ONLY_ADVICE = "Look at that process and its log, and restart from a checkpoint."
_FAILURE_ADVICE = (
    "Start with that failure. A thread that is no daemon keeps a crashed Python from exiting, and "
    "a `multiprocessing.Pool` waits for ever for a worker that was killed."
)
_COMPUTING_ADVICE = (
    "One long call looks the same from outside. If this line should not take so long, look at "
    "its input, and restart from a checkpoint."
)
# For each state: what one rank does, what several do, and the advice.
_STATES: dict[int, tuple[str, str, str]] = {
    ThreadState.UNKNOWN: ("stands still", "stand still", _STACK_ADVICE),
    ThreadState.BLOCKED: (
        "is blocked",
        "are blocked",
        "Find what should have released it, and give the wait a timeout.",
    ),
    ThreadState.AWAITING: (
        "is kept waiting",
        "are kept waiting",
        "Look at the thread, program, disk or server that it waits for, and set a timeout.",
    ),
    ThreadState.SLEEPING: ("sleeps", "sleep", _STACK_ADVICE),
    ThreadState.POLLING: (
        "polls in vain",
        "poll in vain",
        "Find what should have made the loop's condition change, and give the loop a timeout.",
    ),
    ThreadState.SPINNING: ("spins in an endless loop", "spin in an endless loop", _STACK_ADVICE),
    ThreadState.RUNNING: ("is busy on one line", "are busy on one line", _COMPUTING_ADVICE),
    ThreadState.COMPUTING: ("is busy on one line", "are busy on one line", _COMPUTING_ADVICE),
    ThreadState.STOPPED: (
        "is stopped by a signal",
        "are stopped by a signal",
        "Find out who stopped it. `kill -CONT` on that process lets it go on.",
    ),
}
_WAITS: dict[int, str] = {
    PeerWait.NONE: "for a collective to finish",
    PeerWait.RENDEZVOUS: "in rendezvous",
    PeerWait.COLLECTIVE: "in a collective",
}
_PEER_ADVICE: dict[int, str] = {
    PeerWait.RENDEZVOUS: "Check that every node was started, with the same address, port and "
    "world size, and that each can reach that port.",
    PeerWait.COLLECTIVE: "Every rank must make the same collectives in the same order, so look for "
    "a branch that depends on the rank or its data. If there is none, suspect the network.",
}


def finding_of(scene: Scene, culprits: Culprits, last_step: int | None, seconds: float) -> Finding:
    """`seconds` is the one of the scene's times by which it counts as a hang."""
    finding = _of_still(culprits.still) if culprits.still else _of_absent(culprits)
    if culprits.still and all(each.shows_only_steps for each in culprits.still):
        unseen = "step"
    elif seconds <= scene.seconds:
        unseen = "step, new line or I/O"
    elif seconds <= scene.line_seconds:
        unseen = "step or new line"
    else:
        unseen = "step, batch, pass or collective"
    where = " there" if scene.others_go_on else ""
    lasted = format_seconds(round(seconds))
    finding.evidence.insert(0, f"For {lasted}, no {unseen} has been seen{where}.")
    finding.cause, finding.ranks = CauseName.HANG, culprits.ranks
    when = "before its first step" if last_step is None else f"after step {last_step:,}"
    meanwhile = ", while other ranks go on" if scene.others_go_on else ""
    if waiting := culprits.waiting:
        who = subject(_numbers(waiting), "waits", "wait").lower()
        meanwhile = f", while {who} {_WAITS.get(waiting[0].peer_wait, '')}"
        if stack := waiting[0].stack:
            finding.evidence.append(f"Waiting: {_named(waiting)}, at {_text(_innermost(stack))}.")
    finding.summary = f"The job hangs {when}: {finding.summary}{meanwhile}."
    if failed := next((each for each in culprits.still if each.view.failure), None):
        finding.summary += f" Rank {failed.rank} {failed.view.failure}."
        finding.advice = _FAILURE_ADVICE
    if culprits.recorded is not None:
        recorded = of_dumps.finding_of(culprits.recorded)
        finding.evidence += [f"Flight Recorder: {each}" for each in recorded.evidence]
        if culprits.has_unfinished(finding.ranks[0]):
            finding.advice = recorded.advice
    finding.id = id_of(finding)
    return finding


def _of_still(still: Sequence[Sighting]) -> Finding:
    first = min(still, key=lambda each: not each.stack)
    view, hosts = first.view, sorted({each.host for each in still})
    alike = [each for each in still if _gist(each) == _gist(first)]
    one, several, advice = _STATES.get(first.state, _STATES[ThreadState.UNKNOWN])
    if first.shows_only_steps:
        one, several, advice = "makes no more steps", "make no more steps", _STEPS_ONLY_ADVICE
    elif first.peer_wait in _PEER_ADVICE and first.state != ThreadState.STOPPED:
        one, several = (f"{verb} {_WAITS[first.peer_wait]}" for verb in ("waits", "wait"))
        advice = _PEER_ADVICE[first.peer_wait]
    who = f"{_named(alike)}{_on(each.host for each in alike)}"
    if view.thread:
        who = f"{view.thread if view.thread.startswith('thread') else f'a {view.thread}'} of {who}"
    summary = f"{who} {one if view.thread or len(_numbers(alike)) == 1 else several}"
    evidence = list(_details(first))
    if first.stack:
        place = _innermost(first.stack)
        summary += f" in {place.function} ({place.file.rpartition('/')[2]}:{place.line})"
    for other in [each for each in still if each not in alike and each.stack][:_MOST_PLACES]:
        evidence.append(f"Rank {other.rank} is at {_text(_innermost(other.stack))}.")
    own = [frame for frame in reversed(first.stack) if not frame.library][:_MOST_PLACES]
    return Finding(
        summary=summary,
        evidence=evidence,
        advice=advice,
        hosts=hosts,
        stack=list(first.stall.stack if first.stall and not view.stack else map(_text, view.stack)),
        where=[Place(frame.function, frame.file, frame.line) for frame in own],
        library_call=_library_call(first.stack),
    )


def _details(sighting: Sighting) -> Iterable[str]:
    view = sighting.view
    if view.pid:
        channel = f" The kernel has it in {view.wait_channel}." if view.wait_channel else ""
        yield f"The process is {view.pid}, on {sighting.host}.{channel}"
    if view.holds_gil:
        yield "It holds the interpreter lock, so no other thread of that process can run Python."
    if sighting.state == ThreadState.SLEEPING and view.wakes_in_seconds >= 1:
        yield f"It is due to wake in {format_seconds(view.wakes_in_seconds)}."
    for frame in view.other_threads:
        yield f"Another thread of rank {view.rank} stands at {_text(frame)}."
    if view.unseen:
        what = "Its loader workers and other threads were" if sighting.stack else "Its stack was"
        yield f"{what} not seen, because {view.unseen}."
    elif sighting.shows_only_steps:
        yield "It still reports, but only its steps, so a long evaluation would look the same."
    elif not view.pid:
        yield "No launcher sees this rank, so its loader workers and other threads were not seen."


def _of_absent(culprits: Culprits) -> Finding:
    absent, waiting = [*culprits.exited, *culprits.silent], culprits.waiting
    hosts = sorted({each.host for each in absent})
    who = f"{format_ranks(culprits.ranks)}{_on(hosts)}"
    if culprits.exited:
        summary = f"{who} exited"
        advice = "Read that rank's log, and restart the job from its last checkpoint."
    elif culprits.silent:
        summary = f"{who} stopped reporting"
        advice = "The process is dead, frozen or cut off. Look at its host."
    else:
        summary = f"{who} {'is' if len(culprits.ranks) == 1 else 'are'} missing"
        advice = _PEER_ADVICE[PeerWait.RENDEZVOUS]
    evidence = [f"No launcher sees a process of {format_ranks(culprits.ranks)}."]
    finding = _of_still(waiting[:1]) if waiting else Finding()
    if finding.stack:
        evidence.append(f"The stack is that of rank {waiting[0].rank}, which waits.")
    finding.summary, finding.advice, finding.hosts = summary, advice, hosts
    finding.evidence = evidence
    return finding


def _gist(sighting: Sighting) -> tuple[object, ...]:
    view = sighting.view
    return sighting.state, view.thread, _text(_innermost(sighting.stack)) if sighting.stack else ""


def _innermost(stack: Sequence[Frame]) -> Frame:
    """The user's innermost frame, if there is one."""
    return next((frame for frame in reversed(stack) if not frame.library), stack[-1])


def _library_call(stack: Sequence[Frame]) -> str:
    own = [index for index, frame in enumerate(stack) if not frame.library]
    called = stack[own[-1] + 1 :] if own else ()
    return called[0].name if called else ""


def _text(frame: Frame) -> str:
    return f"{frame.file}:{frame.line} in {frame.function}"


def _numbers(still: Iterable[Sighting]) -> list[int]:
    return sorted({each.rank for each in still})


def _named(still: Iterable[Sighting]) -> str:
    return format_ranks(_numbers(still))


def _on(hosts: Iterable[str]) -> str:
    names = sorted(set(filter(None, hosts)))
    return f" on {', '.join(names)}" if 0 < len(names) <= _MOST_HOSTS_NAMED else ""
