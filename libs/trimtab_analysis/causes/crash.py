"""An exception, a signal or a failing exit ended the run. It takes what no other ending has."""

import re
import signal

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation, at, quoted, signal_name, who
from trimtab_core.states import CauseName
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, Stop

_IN_NATIVE_CODE = (
    "Native code failed. Check what that line hands to it, and that the job's compiled packages "
    "were built for each other."
)
_FROM_OUTSIDE = "Find what sent the signal: a person, a scheduler, or a guard of the host's memory."
_ADVICE_BY_SIGNAL: dict[int, str] = {
    signal.SIGSEGV: _IN_NATIVE_CODE,
    signal.SIGABRT: _IN_NATIVE_CODE,
    signal.SIGFPE: _IN_NATIVE_CODE,
    signal.SIGILL: "A compiled package uses instructions that this processor lacks.",
    signal.SIGBUS: "A mapped file was cut short, or /dev/shm is full. In a container, give it "
    "more with --shm-size.",
    signal.SIGPIPE: "Whatever was reading its output has gone.",
    signal.SIGXCPU: "It used up its CPU time; see `ulimit -t`.",
}
_BRIEF_CHARACTERS = 60
_FROM_A_WORKER = re.compile(r"Caught \w+ in |-- Process \d+ terminated")
# These say nothing by themselves: they carry a worker's exception, or one of JAX's stacks.
_WRAPPER = re.compile(rf"\A(\w+: ({_FROM_A_WORKER.pattern})|\w*StackTrace)")


def at_the_end(ending: Ending) -> Explanation:
    if ending.stop is not None:
        return _stopped(ending, ending.stop)
    if ending.first is not None:
        return _raised(ending, ending.first) if ending.first.raised else _died(ending, ending.first)
    if ending.absent is not None:
        return _absent(ending, ending.absent)
    if ending.lost_hosts:
        return _lost(ending)
    if ending.victims:
        return _without_a_culprit(ending, ending.victims[0])
    return ending.explained(
        CauseName.CRASH,
        None,
        summary="The run ended, and none of its processes said how.",
        brief="",
        advice="Ask its scheduler, which may have cancelled or deleted it.",
    )


def _raised(ending: Ending, death: Death) -> Explanation:
    """Of a chain, the exception nearest to the user's line is named, as a library last put it."""
    chain = [each for each in death.raised if not _WRAPPER.search(quoted(each))] or death.raised
    origin = next((each for each in chain if each.where[:1] == death.where[:1]), chain[-1])
    position = chain.index(origin)
    outer = [each for each in chain[:position] if quoted(each) != quoted(origin)]
    evidence = [f"Behind it was {quoted(each)}." for each in chain[position + 1 :][-1:]]
    evidence += [f"It led to {quoted(each)}{at(each.where)}." for each in reversed(outer)]
    if any(_FROM_A_WORKER.search(each.message) for each in death.raised):
        evidence.append("It was raised in a worker, which passed it on.")
    led_to = f" That led to {quoted(outer[0])}." if outer else ""
    return ending.explained(
        CauseName.CRASH,
        death,
        summary=f"{who(death)} crashed{at(death.where)} with {quoted(origin)}.{led_to}",
        brief=origin.type[:_BRIEF_CHARACTERS],
        evidence=[*evidence, _earlier(death), _restarted(ending, death)],
        advice=f"Mend {'that line' if death.where else 'what the error names'}.{_logs(ending)}",
    )


def _died(ending: Ending, death: Death) -> Explanation:
    evidence = [_earlier(death), _restarted(ending, death)]
    if death.last_words:
        evidence.insert(0, f"Its last words: {death.last_words}")
    # A shell gives this status when a signal has killed the program that it ran.
    by_shell = (death.exit_code or 0) - 128 if death.rank is None else 0
    if number := death.signal or (by_shell if 0 < by_shell < signal.SIGRTMIN else 0):
        brief = signal_name(number)
        fate = f"was killed by {brief} ({(signal.strsignal(number) or 'unknown').lower()})"
        fate = fate.removesuffix(" (killed)").removesuffix(" (terminated)")
        advice = _ADVICE_BY_SIGNAL.get(number, _FROM_OUTSIDE)
        if number == signal.SIGKILL:
            evidence.append("Nothing showed that the kernel did it for lack of memory.")
    elif death.exit_code is not None:
        fate, brief, advice = f"exited with status {death.exit_code}", "", "See why it gave up."
    else:
        fate, brief, advice = "ended without a word, as after SIGKILL", "killed", _FROM_OUTSIDE
    return ending.explained(
        CauseName.CRASH,
        death,
        summary=f"{who(death)} {fate}{at(death.where)}.",
        brief=brief or ("exit" if death.rank is not None and ending.only_rank is None else ""),
        evidence=evidence,
        advice=advice + _logs(ending),
    )


def _stopped(ending: Ending, stop: Stop) -> Explanation:
    name = signal_name(stop.signal) if stop.signal else "a signal"
    if stop.notice:
        why = f": {stop.notice}"
    else:
        why = ", as at a preemption or a time limit" * (stop.signal == signal.SIGTERM)
        why += ", as when its terminal closes" * (stop.signal == signal.SIGHUP)
    return ending.stopped(
        CauseName.CRASH,
        summary=f"The job was stopped from outside by {name}{why}.",
        brief=name,
        evidence=[f"The signal came from {stop.sender}." if stop.sender else ""],
        advice="The code is not at fault. Restart from the last checkpoint.",
    )


def _absent(ending: Ending, death: Death) -> Explanation:
    victim = ending.victims[0]
    if death.part == DeathPart.FINISHED:
        fate, brief = "exited with status 0 while its peers still needed it", "early exit"
        advice = "Have every rank make the same collectives: give each as many batches."
    elif ending.has_timed_out:
        fate, brief = "never reached a collective, and its peers timed out", "timeout"
        advice = "Find what kept that rank, or raise the process group's timeout."
    else:
        fate, brief = "dropped out of a collective, and was then stopped", "broken collective"
        advice = f"See why it dropped out.{_logs(ending)}"
    return ending.explained(
        CauseName.CRASH,
        death,
        summary=f"{who(death)} {fate}.",
        brief=brief,
        evidence=[_waited(victim)],
        advice=advice,
    )


def _lost(ending: Ending) -> Explanation:
    hosts = list(ending.lost_hosts)
    on = f" on {', '.join(hosts[:3])}{' and more' * (len(hosts) > 3)}"
    found = ending.explained(
        CauseName.CRASH,
        None,
        summary=f"The job stopped reporting{on}, and never said how it ended.",
        brief="",
        evidence=[
            "That is so after SIGKILL of the launcher, or the loss of a host or of its network.",
            *map(_waited, ending.victims[:1]),
        ],
        advice="Ask the scheduler, or read that host's kernel log. If the job is only cut off, "
        "its run goes on when it reports again.",
    )
    found.finding.hosts, found.finding.ranks = hosts, list(ending.lost_ranks)
    return found


def _without_a_culprit(ending: Ending, victim: Death) -> Explanation:
    what = "timed out" if ending.has_timed_out else "broke"
    unseen = "Some nodes have not ended yet" if ending.is_incomplete else "No rank had a fault"
    is_shared = ending.is_incomplete or bool(ending.having(DeathPart.STOPPED))
    return ending.explained(
        CauseName.CRASH,
        None if is_shared else victim,
        summary=f"A collective {what} for {who(victim)}{at(victim.where)}. {unseen}, so the cause "
        "was not seen.",
        brief=f"a collective {what}",
        evidence=[_waited(victim)],
        advice="Ask again once every node has ended."
        if ending.is_incomplete
        else "Look at the network, and at any node that does not run under `trimtab run`.",
    )


def _logs(ending: Ending) -> str:
    return " `trimtab logs` has the end of the job's error output." * ending.has_output


def _waited(victim: Death) -> str:
    said = quoted(victim.raised[-1]) if victim.raised else victim.last_words
    return f"The first to notice was {who(victim)}{at(victim.where)}: {said}."


def _earlier(death: Death) -> str:
    earlier = death.earlier
    return f"Before that, it had met {quoted(earlier)}{at(earlier.where)}." if earlier else ""


def _restarted(ending: Ending, death: Death) -> str:
    if death.part == DeathPart.REPLACED:
        return "The command went on after that, and did not recover."
    if not (replaced := ending.having(DeathPart.REPLACED)):
        return ""
    first = replaced[0]
    how = f" with {quoted(first.raised[0])}" if first.raised else ""
    return f"Earlier, {who(first)} had failed{at(first.where)}{how}, and the command went on."


CAUSE = Cause(CauseName.CRASH, is_failure=True)
