"""What is known of a run's end, and which of its processes failed first."""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import (
    Death,
    DeathPart,
    Failure,
    Finding,
    Place,
    PostMortem,
    Raised,
    Stop,
)

# A job that goes on for this long after it was told to end has survived that.
_SURVIVED_AFTER_NS = 600 * 10**9
# A death is seen a moment after its peers may have felt it.
_SLACK_NS = 10**9
# A launcher that had been silent for this long at a stop was not killed by it.
_LOST_EARLIER_NS = 60 * 10**9
_SUMMARY_CHARACTERS = 240
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class Explanation:
    finding: Finding
    failure: Failure


@dataclass(frozen=True)
class Ending:
    reports: Sequence[PostMortem]
    # Whether a launcher has yet to say how it ended.
    is_incomplete: bool = False
    # Whether any error output was kept.
    has_output: bool = False
    steps: int = 0
    gpu_peak_bytes: int = 0
    # Of the launchers that fell silent: their hosts, their one rank if they had no more, and when
    # the first of them was last heard from.
    lost_hosts: Sequence[str] = ()
    lost_ranks: Sequence[int] = ()
    lost_ns: int = 0
    # Whether they fell silent because their reports were no longer let in.
    is_token_refused: bool = False

    @cached_property
    def deaths(self) -> list[Death]:
        """The likeliest cause comes first. Clocks decide only between deaths of one kind."""
        deaths = (death for report in self.reports for death in report.deaths)
        return sorted(deaths, key=lambda each: (each.part, each.time_ns))

    @cached_property
    def victims(self) -> list[Death]:
        return self.having(DeathPart.VICTIM)

    @cached_property
    def first(self) -> Death | None:
        """The process whose own fault it was, if any was seen."""
        if faults := self.having(DeathPart.FAULT):
            return faults[0]
        # After a restart that went badly, the failure that led to it is the one to mend.
        return next(reversed(self.having(DeathPart.REPLACED)), None)

    @cached_property
    def absent(self) -> Death | None:
        """Where peers only lost touch: the one rank that had left, or that never came."""
        if not self.victims or self.lost_hosts:
            return None
        failed_ns = self.victims[0].time_ns
        left = [d for d in self.having(DeathPart.FINISHED) if d.time_ns < failed_ns + _SLACK_NS]
        stopped = self.having(DeathPart.STOPPED)
        is_alone = len({each.rank for each in stopped}) == 1 and not self.is_incomplete
        return left[0] if left else stopped[0] if is_alone else None

    @cached_property
    def stop(self) -> Stop | None:
        """The request from outside that ended the run, unless a process had failed before it."""
        latest_ns = max((each.time_ns for each in self.having(DeathPart.FAULT)), default=0)
        stops = [
            report.stop
            for report in self.reports
            if report.stop is not None and report.stop.time_ns > latest_ns - _SURVIVED_AFTER_NS
        ]
        stop = min(stops, key=lambda each: (not has_reason(each), each.time_ns), default=None)
        return stop if stop is not None and self._came_first(stop) else None

    @property
    def notice(self) -> str:
        """What the scheduler said of the stop, as a sentence of evidence."""
        stop = self.stop
        return f"{stop.sender} said: {stop.notice.rstrip('.')}." if stop and stop.notice else ""

    @property
    def time_ns(self) -> int:
        """When the run began to end."""
        found = self.stop or self.first or next(iter(self.victims), None)
        return found.time_ns if found else self.lost_ns

    @property
    def has_timed_out(self) -> bool:
        return any(_TIMED_OUT.search(said_by(each)) for each in self.victims[:1])

    @property
    def may_follow_a_hang(self) -> bool:
        """A kill or a timeout may. A job that ran into an error of its own was moving again."""
        first = self.first
        if self.stop is not None or first is None or not first.raised:
            return True
        return is_interrupt(first) or bool(_TIMED_OUT.search(said_by(first)))

    @property
    def only_rank(self) -> Death | None:
        """What befalls the whole job befalls a rank only if there is no other."""
        ranked = [each for each in self.deaths if each.rank is not None]
        return ranked[0] if len({each.rank for each in ranked}) == 1 else None

    def having(self, part: DeathPart) -> list[Death]:
        return [each for each in self.deaths if each.part == part]

    def report_of(self, death: Death) -> PostMortem:
        return next(each for each in self.reports if any(d is death for d in each.deaths))

    def stopped(
        self,
        cause: CauseName,
        *,
        summary: str,
        brief: str,
        advice: str,
        evidence: Sequence[str] = (),
    ) -> Explanation:
        """No process is at fault. A rank is named only if the request reached no other."""
        reached = [death for each in self.reports if each.stop for death in each.deaths]
        ranks = {each.rank for each in reached if each.rank is not None}
        found = self.explained(
            cause, None, summary=summary, brief=brief, advice=advice, evidence=evidence
        )
        found.finding.ranks = list(ranks) if len(ranks) == 1 else []
        found.finding.hosts = sorted({each.host for each in reached if each.host})
        return found

    def explained(
        self,
        cause: CauseName,
        death: Death | None,
        *,
        summary: str,
        brief: str,
        advice: str,
        evidence: Iterable[str] = (),
    ) -> Explanation:
        """`death` is that of the process to name, if there is one."""
        has_rank = death is not None and death.rank is not None
        finding = Finding(
            cause=cause,
            ranks=[death.rank] if death and death.rank is not None else [],
            hosts=[death.host] if death and death.host else [],
            where=list(death.where) if death else [],
            slowdown=1.0,
            summary=summary[:1].upper() + summary[1:],
            evidence=[*filter(None, evidence), *self._of_the_rest(death)],
            advice=advice,
        )
        on = f" on rank {finding.ranks[0]}" if has_rank and self.only_rank is None else ""
        return Explanation(finding, Failure(cause, brief and brief + on))

    def _came_first(self, stop: Stop) -> bool:
        """A scheduler also stops a job's other nodes when one of them has failed."""
        first = self.first
        if self.lost_ns and self.lost_ns < stop.time_ns - _LOST_EARLIER_NS:
            return False
        if first is None:
            return not self.victims or self.victims[0].time_ns > stop.time_ns - _SLACK_NS
        if first.oom_killed or first.signal not in (0, stop.signal, signal.SIGTERM, signal.SIGKILL):
            return False
        # A signal to the whole group reaches a rank as early as it does the launcher.
        has_handled_it = not (first.raised or first.signal) and self.report_of(first).stop is stop
        is_its_doing = stop.signal in (0, first.signal) or has_handled_it or is_interrupt(first)
        is_later = first.time_ns > stop.time_ns - _SLACK_NS * is_its_doing
        return is_later or first.part == DeathPart.REPLACED

    def _of_the_rest(self, named: Death | None) -> Iterable[str]:
        if self.steps:
            yield f"The run had made {self.steps:,} step{'s' * (self.steps > 1)}."
        fates = {
            DeathPart.FAULT: "failed as well, later",
            DeathPart.VICTIM: "failed only because a collective broke",
            DeathPart.STOPPED: "showed no fault before being stopped",
        }
        told = {named.rank if named else None}
        for part, fate in fates.items() if self.stop is None else ():
            ranks = {each.rank for each in self.having(part) if each.rank is not None} - told
            if ranks:
                told |= ranks
                yield f"{format_ranks(sorted(ranks)).capitalize()} {fate}."


def has_reason(stop: Stop) -> bool:
    return stop.preempted or stop.timed_out or stop.cancelled


def who(death: Death) -> str:
    """Such as "a worker of rank 1 on node-3"."""
    on = f" on {death.host}" if death.host else ""
    if death.rank is None:
        return f"the command{on}"
    return f"{'a worker of ' * death.is_worker}rank {death.rank}{on}"


def at(where: Sequence[Place]) -> str:
    if not where:
        return ""
    return f" in {where[0].function} ({where[0].file.rpartition('/')[2]}:{where[0].line})"


def quoted(raised: Raised) -> str:
    """The type and the message, on one line and without a full stop."""
    message = " ".join(raised.message.split()).rstrip(".")
    if len(message) > _SUMMARY_CHARACTERS:
        message = f"{message[:_SUMMARY_CHARACTERS].rpartition(' ')[0]} [...]"
    return f"{raised.type}: {message}" if message else raised.type


def said_by(death: Death) -> str:
    return "\n".join([*(f"{each.type}: {each.message}" for each in death.raised), death.last_words])


def is_interrupt(death: Death) -> bool:
    if death.raised:
        return any(each.type == "KeyboardInterrupt" for each in death.raised)
    return death.signal == signal.SIGINT


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
