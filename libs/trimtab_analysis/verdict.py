"""What a run's profiles show, and how that is weighed with what its traces showed.

A profile has seen every step, and a trace only a dozen. So where both can judge, the profile does.
Traces add what only they can see: a GPU's own times, single links, and waits that move from rank
to rank.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trimtab import signals
from trimtab_analysis.causes import CAUSES, cause_named
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, Note, id_of
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.run_time import run_time
from trimtab_core.states import CauseName
from trimtab_core.units import format_ranks, format_seconds
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, RunTime


@dataclass(frozen=True)
class Verdict:
    """The default is that of a run with no profile, which leaves everything to its traces."""

    found: Sequence[Found] = ()
    notes: Sequence[str] = ()
    time: RunTime | None = None
    goodput: float | None = None
    step_seconds: float = 0.0
    # For how long steps have been watched. 0 if that is too short to judge by.
    watched_seconds: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    hosts: Mapping[int, str] = field(default_factory=dict)
    # The causes that the profiles would have shown, were they true of the run.
    ruled_on: frozenset[str] = frozenset()
    # By cause and rank, what to say in place of a trace's finding.
    better_findings: Mapping[str, Mapping[int, Finding]] = field(default_factory=dict)

    @property
    def current(self) -> list[Finding]:
        """The findings that still hold."""
        return [each.finding for each in self.found if each.last_step is None]

    def weigh(self, traced: Sequence[Finding], *, only_current: bool = False) -> list[Finding]:
        """The profiles' findings and what stands of a trace's, in order."""
        own = [each for each in self.found if not only_current or each.last_step is None]
        kept = map(Found, self.what_stands(traced))
        return [each.finding for each in sorted([*own, *kept], key=_rank, reverse=True)]

    def what_stands(self, traced: Sequence[Finding]) -> list[Finding]:
        """The trace's findings that the profiles neither rule out nor explain better."""
        return [
            self._completed(each)
            for each in traced
            if (each.cause not in self.ruled_on or cause_named(each.cause).needs_a_trace(each))
            and not any(_explains(own, each) for own in self.found)
        ]

    def describe(self, diagnosis: Diagnosis) -> None:
        """Fill in what is true of the whole run."""
        diagnosis.time, diagnosis.goodput = self.time, self.goodput
        diagnosis.metrics = dict(self.metrics)
        diagnosis.notes = [*self.notes, *diagnosis.notes]

    def _completed(self, traced: Finding) -> Finding:
        finding = dataclasses.replace(traced)
        better = self.better_findings.get(traced.cause, {})
        if traced.ranks and all(rank in better for rank in traced.ranks):
            finding = dataclasses.replace(
                better[traced.ranks[0]],
                ranks=traced.ranks,
                slowdown=traced.slowdown,
                evidence=traced.evidence,
            )
        return _with_identity(finding, self.hosts)


def judge(profiles: Sequence[native.Profile], hosts: Mapping[int, str] | None = None) -> Verdict:
    """`profiles` are Profile messages of all the run's attempts."""
    run = Run(profiles, hosts)
    if not run.everyone:
        return Verdict(hosts=run.hosts)
    causes = CAUSES if run.ranks else []
    results = [each for cause in causes if cause.in_profiles for each in cause.in_profiles(run)]
    found = _without_side_effects(_merged([each for each in results if isinstance(each, Found)]))
    for each in found:
        _with_identity(each.finding, run.hosts)
    first = (run.ranks or run.everyone)[0]
    return Verdict(
        sorted(found, key=_rank, reverse=True),
        [*(each.sentence for each in results if isinstance(each, Note)), *_unseen(run)],
        *run_time(run),
        step_seconds=first.per_step(first.stepping, first.training),
        watched_seconds=float(first.lengths @ first.training) if run.ranks else 0.0,
        metrics=first.metrics(),
        hosts=run.hosts,
        ruled_on=frozenset(cause.name for cause in causes if _profiles_decide(cause, run)),
        better_findings={cause.name: cause.better_findings(run) for cause in causes},
    )


def _rank(found: Found) -> tuple[bool, float, float]:
    cause = cause_named(found.finding.cause)
    cost = max(found.finding.slowdown - 1, cause.least_cost)
    return cause.is_failure, found.weight * cost, cost


def _with_identity(finding: Finding, hosts: Mapping[int, str]) -> Finding:
    finding.id = id_of(finding)
    finding.hosts = sorted({hosts[rank] for rank in finding.ranks if hosts.get(rank)})
    return finding


def _explains(own: Found, traced: Finding) -> bool:
    if traced.cause in (own.finding.cause, CauseName.UNEXPLAINED):
        return True
    is_on_its_ranks = not traced.ranks or bool(set(traced.ranks) & set(own.finding.ranks))
    return cause_named(traced.cause).is_symptom and is_on_its_ranks


def _merged(found: list[Found]) -> list[Found]:
    """One cause in one function is one finding, on however many ranks it was found."""
    first: dict[str, Found] = {}
    for each in found:
        kept = first.setdefault(id_of(each.finding), each).finding
        if more := sorted({*each.finding.ranks} - {*kept.ranks}):
            kept.evidence.append(f"The same holds for {format_ranks(more)}.")
            kept.ranks = sorted([*kept.ranks, *more])
    return list(first.values())


def _without_side_effects(found: list[Found]) -> list[Found]:
    """What slows every part of a step also shows as a slow rank, machine or network."""
    kept: list[Found] = []
    for each in found:
        if not cause_named(each.finding.cause).is_vague or not any(
            other.slows_everything and {*each.finding.ranks} <= {*other.finding.ranks}
            for other in kept
        ):
            kept.append(each)
    return kept


def _unseen(run: Run) -> list[str]:
    """Notes on what could not be judged, and why."""
    first = run.everyone[0]
    if not run.ranks:
        seconds = format_seconds(float(first.lengths @ first.training))
        return [f"Too little to judge by: {first.steps.sum():,.0f} steps, in {seconds}."]
    if run.on_gpu and not any(each.signal(signals.GPU_WATCHED).any() for each in run.ranks):
        return [
            "NVML did not say how busy the GPU was, so time on the host could not be told from "
            "waits for it, and no function was judged."
        ]
    return []


def _profiles_decide(cause: Cause, run: Run) -> bool:
    return cause.profiles_decide(run) if cause.profiles_decide else cause.in_profiles is not None
