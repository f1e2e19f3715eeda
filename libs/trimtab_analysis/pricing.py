"""Prices each suspicion by a replay without it, and keeps those that cost enough."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats
from trimtab_analysis.causes import CAUSES, cause_named, unexplained
from trimtab_analysis.traces.replay import Remedy, Replay
from trimtab_analysis.traces.suspicion import Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds
from trimtab_protos.trimtab.collector.v1 import Finding, Place, TimeSplit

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
    tests = [cause.in_trace for cause in CAUSES if cause.in_trace]
    suspicions = (each for test in tests for each in test(trace, before))
    pricing = _Pricing(trace, [each for each in suspicions if _can_be_shown(trace, each)])
    step_seconds = float(trace.total(*Kind).mean())
    if trace.gpus:
        step_seconds = float(
            np.median([gpu.time.step * bool(gpu.time.steps) for gpu in trace.gpus])
        )

    pricing.accept_notable()
    findings = []
    if expected_slowdown is not None:
        to_explain = expected_slowdown
        if before is not None and before.step_seconds > 0:
            to_explain = min(to_explain, step_seconds / before.step_seconds)
        pricing.account_for(max(to_explain, _LEAST_SLOWDOWN))
        if not pricing.accepted or not pricing.explains(to_explain):
            rest = expected_slowdown / pricing.slowdown(pricing.accepted)
            findings.append(unexplained.rest_of_slowdown(trace, before, rest))
    findings += pricing.findings()
    findings.sort(key=lambda finding: -finding.slowdown)
    return Analysis(findings, _gpu_splits(trace) or _splits(trace), step_seconds, len(trace.steps))


def _can_be_shown(trace: Trace, suspicion: Suspicion) -> bool:
    """Where ranks are missing, one that is behind those present may still wait for a slower one.

    So it is blamed only if it waits far less than the others do.
    """
    if not trace.missing_ranks or suspicion.basis is not Basis.PEERS:
        return True
    is_named = np.isin(trace.ranks, suspicion.ranks)
    if is_named.all() or not is_named.any():
        return False
    waits = trace.total(Kind.TRANSFER, Kind.WAITING, Kind.UNEXPLAINED).mean(axis=1)
    return bool(np.median(waits[is_named]) <= np.median(waits[~is_named]) / 2)


class _Pricing:
    """Chooses the suspicions that become findings. Each is known by its index in the list."""

    def __init__(self, trace: Trace, suspicions: list[Suspicion]) -> None:
        self._replay = Replay(trace)
        self._period = "the trace" if trace.gpus and not trace.gpus[0].time.steps else "a step"
        self._assumption = ", if the missing ranks keep up" if trace.missing_ranks else ""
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
        self._drop_side_effects()

    def account_for(self, slowdown: float) -> None:
        """Prefers what changed to what is merely large, and accepts one more if need be."""
        compared = set(filter(self._is_compared, self.accepted))
        if compared and self.slowdown(compared) - 1 >= _NEARLY_ALL * (slowdown - 1):
            self.accepted = compared
        if self.accepted and self.explains(slowdown):
            return
        shares = {}
        for number in self._open():
            suspicion = self._suspicions[number]
            cost = self._steady_cost(number)
            if cause_named(suspicion.cause).is_occasional:
                cost = self.slowdown({number}, self.accepted)
            needed = _FAIR_PART if self._is_compared(number) else _NEARLY_ALL
            if cost >= max(_LEAST_SLOWDOWN, 1 + needed * (slowdown - 1)):
                shares[number] = (self._is_compared(number), suspicion.is_telling, cost)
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
                f"Replayed without this, {self._period} takes {seconds(after)} instead of "
                f"{seconds(before)}{', once the other findings are mended' if others else ''}"
                f"{self._assumption}."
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
                    where=[Place(f.function, f.file, f.line) for f in suspicion.location.frames],
                    library_call=suspicion.location.library_call,
                    cures=suspicion.cures,
                )
            )
        return findings

    def _open(self) -> list[int]:
        """The suspicions whose cause has no finding yet."""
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

    def _drop_side_effects(self) -> None:
        """A rank that lacks a core, for one, is also late to load and to join a collective."""
        numbers = {self._suspicions[number].cause: number for number in self.accepted}
        at_first = frozenset(self.accepted)
        for name, number in sorted(numbers.items()):
            if (source := numbers.get(cause_named(name).side_effect_of)) is not None:
                lost = self.slowdown({source}, at_first - {source}) - 1
                if self.slowdown({number}, self.accepted - {number}) - 1 < 0.7 * lost:
                    self.accepted.remove(number)

    def _seconds(self, mended: Iterable[int]) -> Floats:
        key = frozenset(mended)
        if key not in self._replayed:
            remedy = Remedy()
            for each in (self._suspicions[number].remedy for number in sorted(key)):
                remedy = Remedy(remedy.entries * each.entries, remedy.transfers * each.transfers)
            self._replayed[key] = self._replay.step_seconds(remedy)
        return self._replayed[key]


def _splits(trace: Trace) -> list[TimeSplit]:
    compute = trace.total(*COMPUTE).mean(axis=1)
    transfer, waiting, loader, checkpoint, pause = (
        trace.total(kind).mean(axis=1)
        for kind in (Kind.TRANSFER, Kind.WAITING, Kind.LOADER, Kind.CHECKPOINT, Kind.PAUSE)
    )
    queued = np.minimum(trace.run_queue, compute)
    parts = np.array((compute - queued, transfer, waiting, loader, checkpoint, queued + pause))
    return [
        TimeSplit(rank, *row)
        for rank, row in zip(trace.ranks.tolist(), parts.T.tolist(), strict=True)
    ]


def _gpu_splits(trace: Trace) -> list[TimeSplit]:
    """Exposed communication is a transfer's, except for the share in which a peer was seen late."""
    exposed = trace.total(Kind.TRANSFER, Kind.WAITING).sum(axis=1)
    waiting = 1 - arrays.ratio(trace.total(Kind.TRANSFER).sum(axis=1), exposed)
    return [
        TimeSplit(
            gpu.time.rank,
            compute=gpu.time.compute,
            communication=gpu.time.exposed_communication * (1 - share),
            waiting=gpu.time.exposed_communication * share,
            data_loader=gpu.reasons.data_loader,
            checkpoint=gpu.reasons.checkpoint,
            gpu_idle=max(gpu.time.idle - gpu.reasons.data_loader - gpu.reasons.checkpoint, 0),
        )
        for gpu, share in zip(trace.gpus, waiting.tolist(), strict=False)
    ]
