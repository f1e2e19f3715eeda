"""Puts a judged hang into words."""

from collections import defaultdict

from trimtab_analysis.dumps.job import Job
from trimtab_analysis.dumps.progress import SEND, Operation
from trimtab_analysis.dumps.waits import Blame, Fault, Hang
from trimtab_analysis.profiles.found import id_of
from trimtab_analysis.words import subject
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding, Place

_MOST_BLAMES = 6
_MOST_WAITS = 4
_MOST_PLACES = 5
_NO_DESCRIPTION = ("", "undefined")

_SUMMARIES = {
    Fault.ABSENT: "{who} never enqueued the operation that others wait in",
    Fault.STOPPED: "{who} stopped completing collectives that the others completed",
    Fault.NOT_STARTED: "on {who}, the device never began the collective that the others wait in",
    Fault.MISMATCH: "the collective on {who} does not match the others'",
    Fault.UNHEARD: "it waits for {who}, with no dump to say why",
    Fault.DEADLOCK: "ranks wait for each other in a circle, through {who}",
    Fault.INSIDE: "an operation has not finished on {who}, and no rank stands out",
}
_ADVICE = {
    Fault.ABSENT: "The host stopped, or took another path through the code. Read that rank's log, "
    "and take its stack with `py-spy dump` if it still lives. Then restart from a checkpoint.",
    Fault.STOPPED: "That is the mark of a GPU error. Look for a CUDA error in that rank's log and "
    "for Xid messages in its host's `dmesg`, and restart without that GPU if it has any.",
    Fault.NOT_STARTED: "An earlier kernel does not end on that GPU. Look for Xid messages in its "
    "host's `dmesg`, and run with CUDA_LAUNCH_BLOCKING=1 to see which kernel it is.",
    Fault.MISMATCH: "Every member of a group must make the same collectives, in the same order and "
    "with the same sizes and types. Look for a branch that depends on the rank or on its data.",
    Fault.UNHEARD: "A rank that has died or frozen writes no dump. Read its log and its host's "
    "`dmesg`. If its dump was only left out, give it with the others.",
    Fault.DEADLOCK: "Make every rank issue its collectives, sends and receives in the same order.",
    Fault.INSIDE: "If the job stood still when it was dumped, suspect the network or a GPU: read "
    "the ranks' logs with NCCL_DEBUG=WARN, and their hosts' `dmesg`.",
}


def finding_of(hang: Hang) -> Finding:
    job, first = hang.job, hang.blames[0]
    clauses = []
    for fault in dict.fromkeys(blame.fault for blame in hang.blames):
        ranks = sorted({r for blame in hang.blames if blame.fault is fault for r in blame.ranks})
        clauses.append(_SUMMARIES[fault].format(who=format_ranks(ranks)))
    # An operation that every member is in looks the same whether it is stuck or under way.
    doubt = ", unless it was dumped as it ran" if first.fault is Fault.INSIDE else ""
    finding = Finding(
        cause=CauseName.HANG,
        ranks=list(hang.culprits),
        slowdown=1.0,
        summary=f"The job hangs{doubt}: {'; '.join(clauses)}.",
        evidence=[_evidence(blame, job) for blame in hang.blames[:_MOST_BLAMES]],
        advice=_ADVICE[first.fault],
    )
    finding.evidence += _waiting(hang)
    if unnamed := job.missing.difference(*(blame.ranks for blame in hang.blames)):
        who = format_ranks(sorted(unnamed))
        finding.evidence.append(f"There is no dump of {who}, which may be at fault as well.")
    _locate(finding, first, job)
    finding.id = id_of(finding)
    return finding


def _evidence(blame: Blame, job: Job) -> str:
    ranks, peers, operation = blame.ranks, sorted(blame.peers), blame.operation
    what = _described(operation, job)
    wait = subject(peers, "waits", "wait") if peers else ""
    match blame.fault:
        case Fault.ABSENT:
            state = "stopped before it" if job.pending[ranks[0]] else "nothing unfinished"
            return f"{wait} in {what}. {subject(ranks, 'has', 'have')} {state}."
        case Fault.STOPPED:
            views = job.groups[operation.group].views
            return (
                f"{subject(ranks, 'has', 'have')} not completed {what}, while "
                f"{format_ranks(peers)} completed up to number {views[peers[0]].completed}."
            )
        case Fault.NOT_STARTED:
            return f"{wait} in {what}, which is enqueued but not begun on {format_ranks(ranks)}."
        case Fault.MISMATCH:
            holders = job.groups[operation.group].unfinished[operation.number]
            odd = sorted(set(ranks) - set(peers))
            return (
                f"Collective {operation.number} of {_group(operation, job)} is "
                f"{_call(holders[odd[0]])} on {format_ranks(odd)}, but "
                f"{_call(holders[peers[0]])} on {format_ranks(peers)}."
            )
        case Fault.UNHEARD:
            return f"{wait} in {what}, which needs only {format_ranks(ranks)}."
        case Fault.DEADLOCK:
            theirs = _described(job.pending[peers[0]][0], job)
            own = subject(ranks, "waits", "wait")
            return f"{own} in {what}, and {format_ranks(peers)} in {theirs}."
        case Fault.INSIDE:
            return f"{subject(ranks, 'has', 'have')} enqueued {what}, and not completed it."


def _waiting(hang: Hang) -> list[str]:
    """Where the other ranks are, by the kind of operation, since each has its own groups."""
    told = {rank for blame in hang.blames[:_MOST_BLAMES] for rank in (*blame.ranks, *blame.peers)}
    places: dict[str, list[int]] = defaultdict(list)
    for rank, pending in hang.job.pending.items():
        if pending and rank not in told and rank not in hang.culprits:
            places[pending[0].name or "a collective"].append(rank)
    largest = sorted(places.items(), key=lambda place: -len(place[1]))[:_MOST_WAITS]
    listed = "; ".join(f"{format_ranks(ranks)} in {name}" for name, ranks in largest)
    return [f"Held up in turn: {listed}."] if places else []


def _locate(finding: Finding, blame: Blame, job: Job) -> None:
    """Gives the line of the operation, and says whose stack that is."""
    operation, rank = blame.operation, blame.ranks[0]
    stack, whose = operation.stack, "the call that the others wait in"
    if blame.fault in (Fault.ABSENT, Fault.UNHEARD):
        last = job.ranks[rank].last if rank in job.ranks else None
        if last and last.stack:
            stack, whose = last.stack, f"the last call that rank {rank} made, {_call(last)}"
            if awaited := [frame for frame in operation.stack if not frame.library]:
                file, line, function = awaited[-1].file, awaited[-1].line, awaited[-1].function
                finding.evidence.append(f"The others wait at {file}:{line} in {function}.")
    else:
        whose = "that operation"
    if stack:
        finding.evidence.append(f"The stack is that of {whose}.")
        finding.stack = [f"{frame.file}:{frame.line} in {frame.function}" for frame in stack]
        own = [frame for frame in reversed(stack) if not frame.library][:_MOST_PLACES]
        finding.where = [Place(frame.function, frame.file, frame.line) for frame in own]


def _described(operation: Operation, job: Job) -> str:
    if operation.peer is None:
        name = f"{operation.name or 'collective'} number {operation.number}"
        return f"{name} of {_group(operation, job)}"
    what = "a send to" if operation.name == SEND else "a receive from"
    return f"{what} rank {operation.peer} in {_group(operation, job)}"


def _group(operation: Operation, job: Job) -> str:
    description = job.groups[operation.group].description
    return f"group {operation.group}" + f" ({description})" * (description not in _NO_DESCRIPTION)


def _call(operation: Operation) -> str:
    tensors = zip(operation.dtypes, operation.shapes[:3], strict=False)
    listed = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in tensors)
    return f"{operation.name} of {listed}" if listed else operation.name
