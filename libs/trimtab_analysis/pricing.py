"""Prices each suspicion by a replay without it, and keeps those that cost enough."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats
from trimtab_analysis.causes import IN_TRACE
from trimtab_analysis.traces.replay import Remedy, Replay
from trimtab_analysis.traces.suspicion import Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds
from trimtab_protos.trimtab.collector.v1 import Finding, TimeSplit

# The share of a known slowdown that findings must explain.
_FAIR_PART = 0.35
# A part that was not seen to grow must be about large enough to hold the whole slowdown.
_NEARLY_ALL = 0.75
_LEAST_SLOWDOWN = 1.04


@dataclass(frozen=True)
class Analysis:
    # Largest first.
    findings: list[Finding] = field(default_factory=list)
    splits: list[TimeSplit] = field(default_factory=list)
    step_seconds: float = 0.0
    # How many whole steps it rests on.
    steps: int = 0


def analyse(
    trace: Trace, *, usual: Sequence[TimeSplit] = (), expected_slowdown: float | None = None
) -> Analysis:
    """Find why the traced steps are slow, if they are.

    `usual` is the splits of a healthy trace of the same job. `expected_slowdown` is what step times
    have shown; with it there is always a finding, if only `unexplained`.
    """
    if not trace.seconds.any():
        return Analysis()
    before = Usual(trace, usual) if usual else None
    inquiry = _Inquiry(trace, [each for find in IN_TRACE for each in find(trace, before)])
    step_seconds = float(trace.total(*Kind).mean())

    inquiry.accept_notable()
    findings = []
    if expected_slowdown is not None:
        to_explain = expected_slowdown
        if before is not None and before.step_seconds > 0:
            to_explain = min(to_explain, step_seconds / before.step_seconds)
        inquiry.account_for(max(to_explain, _LEAST_SLOWDOWN))
        if not inquiry.accepted or not inquiry.explains(to_explain):
            rest = expected_slowdown / inquiry.slowdown(inquiry.accepted)
            findings.append(_unexplained(trace, before, rest))
    findings += inquiry.findings()
    findings.sort(key=lambda finding: -finding.slowdown)
    return Analysis(findings, _splits(trace), step_seconds, len(trace.steps))


class _Inquiry:
    """Suspicions are named by their place in the list."""

    def __init__(self, trace: Trace, suspicions: list[Suspicion]) -> None:
        self._replay = Replay(trace)
        self._suspicions = suspicions
        self._replayed: dict[frozenset[int], Floats] = {}
        self.accepted: set[int] = set()

    def accept_notable(self) -> None:
        while True:
            costs = {n: self._steady_cost(n) for n in self._open()}
            notable = [n for n, cost in costs.items() if cost >= self._suspicions[n].notable]
            if not notable:
                break
            # What stands out is a better answer than what is merely large.
            self.accepted.add(max(notable, key=lambda n: (self._is_compared(n), costs[n])))
        self._drop_echoes()

    def account_for(self, slowdown: float) -> None:
        """Keep to what has changed, and if that is too little, lower the bar for one more."""
        compared = set(filter(self._is_compared, self.accepted))
        if compared and self.slowdown(compared) - 1 >= _NEARLY_ALL * (slowdown - 1):
            self.accepted = compared
        if self.accepted and self.explains(slowdown):
            return
        shares = {}
        for number in self._open():
            suspicion = self._suspicions[number]
            cost = self._steady_cost(number)
            if suspicion.cause == "checkpoint":
                cost = self.slowdown({number}, self.accepted)
            needed = _FAIR_PART if self._is_compared(number) else _NEARLY_ALL
            if cost >= max(_LEAST_SLOWDOWN, 1 + needed * (slowdown - 1)):
                # Every healthy job communicates, and one checkpoint may be chance.
                is_telling = suspicion.cause != "checkpoint" and (
                    suspicion.cause != "communication" or self._is_compared(number)
                )
                shares[number] = (self._is_compared(number), is_telling, cost)
        if shares:
            self.accepted.add(max(shares, key=shares.__getitem__))

    def explains(self, slowdown: float) -> bool:
        return self.slowdown(self.accepted) - 1 >= _FAIR_PART * (slowdown - 1)

    def slowdown(self, of: Iterable[int], mended: Iterable[int] = ()) -> float:
        before, after = self._seconds(mended), self._seconds({*mended, *of})
        return float(before.sum() / after.sum()) if after.any() else 1.0

    def findings(self) -> list[Finding]:
        """Each is priced with the others mended, since the slower of two faults hides the other."""
        findings = []
        for number in sorted(self.accepted):
            suspicion, others = self._suspicions[number], self.accepted - {number}
            before, after = self._seconds(others).mean(), self._seconds(self.accepted).mean()
            replayed = (
                f"Replayed without this, a step takes {seconds(after)} instead of {seconds(before)}"
                f"{', once the other findings are mended' if others else ''}."
            )
            findings.append(
                Finding(
                    cause=suspicion.cause,
                    ranks=suspicion.ranks,
                    slowdown=round(self.slowdown({number}, others), 3),
                    evidence=[*suspicion.evidence, replayed],
                    advice=suspicion.advice,
                    summary=suspicion.summary,
                    stage=suspicion.stage,
                )
            )
        return findings

    def _open(self) -> list[int]:
        """Those whose cause has no finding yet."""
        named = {self._suspicions[number].cause for number in self.accepted}
        return [n for n, each in enumerate(self._suspicions) if each.cause not in named]

    def _is_compared(self, number: int) -> bool:
        return self._suspicions[number].basis is not Basis.NOTHING

    def _steady_cost(self, number: int) -> float:
        """The slowdown, leaving out what one odd step could cause and what other ranks hide."""
        suspicion = self._suspicions[number]
        hiding = {
            other
            for other, each in enumerate(self._suspicions)
            if each.ranks and each.basis is not Basis.NOTHING and each.cause != suspicion.cause
        }
        costs = []
        for mended in (self.accepted, self.accepted | hiding):
            before, after = self._seconds(mended), self._seconds({*mended, number})
            kept = np.argsort(before - after)[: max(1, len(before) - 1)]
            cost = float(before[kept].sum() / after[kept].sum()) if after[kept].any() else 1.0
            if not suspicion.is_sporadic:
                cost = min(cost, float(np.median(arrays.ratio(before, after))))
            costs.append(cost)
        return max(costs)

    def _drop_echoes(self) -> None:
        """A rank that lacks a core is also late to load, and to answer within a collective."""
        causes = {self._suspicions[number].cause: number for number in self.accepted}
        if (source := causes.get("host_contention")) is None:
            return
        lost = self.slowdown({source}, self.accepted - {source}) - 1
        for cause in ("communication", "data_loader", "workload_imbalance"):
            echo = causes.get(cause)
            if echo is not None and self.slowdown({echo}, self.accepted - {echo}) - 1 < 0.7 * lost:
                self.accepted.remove(echo)

    def _seconds(self, mended: Iterable[int]) -> Floats:
        key = frozenset(mended)
        if key not in self._replayed:
            remedies = (self._suspicions[number].remedy for number in sorted(key))
            remedy = functools.reduce(operator.and_, remedies, Remedy())
            self._replayed[key] = self._replay.step_seconds(remedy)
        return self._replayed[key]


def _unexplained(trace: Trace, usual: Usual | None, slowdown: float) -> Finding:
    compute, step = np.median(trace.total(*COMPUTE), axis=1), trace.total(*Kind).mean()
    evidence = [
        f"A traced step takes {seconds(step)}, of which a typical rank computes for "
        f"{seconds(compute)}."
    ]
    if usual is not None:
        evidence.append(
            f"When the job was healthy, those were {seconds(usual.step_seconds)} and "
            f"{seconds(usual.compute)}."
        )
    evidence.append("No rank, loader, checkpoint or transfer stands out enough to account for it.")
    return Finding(
        cause="unexplained",
        slowdown=round(slowdown, 3),
        summary="The job is slower than it was, and the trace does not show why.",
        evidence=evidence,
        advice="Look for what changed on every rank at once, such as longer inputs, a new phase "
        "of training or a power limit. `trimtab trace capture` shows the time of each operator.",
    )


def _splits(trace: Trace) -> list[TimeSplit]:
    compute, transfer, waiting, loader, checkpoint, pause = (
        trace.total(*kinds).mean(axis=1)
        for kinds in (
            COMPUTE,
            [Kind.TRANSFER],
            [Kind.WAITING],
            [Kind.LOADER],
            [Kind.CHECKPOINT],
            [Kind.PAUSE],
        )
    )
    queued = np.minimum(trace.run_queue, compute)
    parts = np.array((compute - queued, transfer, waiting, loader, checkpoint, queued + pause))
    return [
        TimeSplit(rank, *row)
        for rank, row in zip(trace.ranks.tolist(), parts.T.tolist(), strict=True)
    ]
