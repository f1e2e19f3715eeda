"""What a run's profiles show, and how that is weighed with what its traces showed.

A profile has seen every step, and a trace only a dozen. So where both can judge, the profile does.
Traces add what only they can see: a GPU's own times, single links, and waits that move from rank
to rank.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trimtab import signals
from trimtab_analysis.causes import IN_PROFILES, slow_rank
from trimtab_analysis.profiles.comparing import Steps, work_varies
from trimtab_analysis.profiles.found import Found, Note, id_of
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.run_time import run_time
from trimtab_analysis.profiles.stretches import A_TENTH
from trimtab_analysis.profiles.timeline import Part
from trimtab_core.units import format_ranks, format_seconds
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, RunTime

# These say only that ranks differ. A profile's finding on those ranks says why.
_SYMPTOMS = ("slow_rank", "host_contention", "workload_imbalance", "communication", "unexplained")
_ONLY_IN_PROFILES = frozenset(
    {
        "user_code",
        "evaluation",
        "checkpoint",
        "compilation",
        "garbage_collection",
        "debug_mode",
        "unexplained",
    }
)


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
    # Causes of which the profiles would have shown a trace's finding, were it true of the run.
    ruled_on: frozenset[str] = frozenset()
    # For each rank that has more to do than its peers, what to say in place of `slow_rank`.
    with_more_work: Mapping[int, Finding] = field(default_factory=dict)

    @property
    def current(self) -> list[Finding]:
        """Those that are not over."""
        return [each.finding for each in self.found if each.last_step is None]

    def weigh(self, traced: Sequence[Finding], *, only_current: bool = False) -> list[Finding]:
        """The profiles' findings and what stands of a trace's, in order."""
        own = [each for each in self.found if not only_current or each.last_step is None]
        kept = map(Found, self.what_stands(traced))
        return [each.finding for each in sorted([*own, *kept], key=_rank, reverse=True)]

    def what_stands(self, traced: Sequence[Finding]) -> list[Finding]:
        """Those that the profiles neither rule out nor say better."""
        return [
            self._completed(each)
            for each in traced
            if (each.cause not in self.ruled_on or _is_of_one_link(each))
            and not any(_explains(own, each) for own in self.found)
        ]

    def describe(self, diagnosis: Diagnosis) -> None:
        """Fill in what is true of the whole run."""
        diagnosis.time, diagnosis.goodput = self.time, self.goodput
        diagnosis.metrics = dict(self.metrics)
        diagnosis.notes = [*self.notes, *diagnosis.notes]

    def _completed(self, traced: Finding) -> Finding:
        finding = dataclasses.replace(traced)
        heavy = [self.with_more_work.get(rank) for rank in traced.ranks]
        if traced.cause == "slow_rank" and heavy and heavy[0] is not None and all(heavy):
            finding = dataclasses.replace(
                heavy[0], ranks=traced.ranks, slowdown=traced.slowdown, evidence=traced.evidence
            )
        return _with_identity(finding, self.hosts)


def judge(profiles: Sequence[native.Profile], hosts: Mapping[int, str] | None = None) -> Verdict:
    """`profiles` are Profile messages of all the run's attempts."""
    run = Run(profiles, hosts)
    if not run.everyone:
        return Verdict(hosts=run.hosts)
    results = [each for test in IN_PROFILES for each in test(run)] if run.ranks else []
    found = _without_echoes(_merged([each for each in results if isinstance(each, Found)]))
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
        ruled_on=_ruled_on(run),
        with_more_work=_with_more_work(run),
    )


def _is_of_one_link(traced: Finding) -> bool:
    return traced.cause == "communication" and bool(traced.ranks)


def _rank(found: Found) -> tuple[bool, float, float]:
    finding = found.finding
    # Most of what a debug mode costs cannot be measured, and it is the easiest to mend.
    cost = max(finding.slowdown - 1, 2 * A_TENTH if finding.cause == "debug_mode" else 0)
    return finding.cause == "hang", found.weight * cost, cost


def _with_identity(finding: Finding, hosts: Mapping[int, str]) -> Finding:
    finding.id = id_of(finding)
    finding.hosts = sorted({hosts[rank] for rank in finding.ranks if hosts.get(rank)})
    return finding


def _explains(own: Found, traced: Finding) -> bool:
    if traced.cause in (own.finding.cause, "unexplained"):
        return True
    is_on_its_ranks = not traced.ranks or bool(set(traced.ranks) & set(own.finding.ranks))
    return traced.cause in _SYMPTOMS and is_on_its_ranks


def _merged(found: list[Found]) -> list[Found]:
    """One cause in one function is one finding, on however many ranks it was found."""
    first: dict[str, Found] = {}
    for each in found:
        kept = first.setdefault(id_of(each.finding), each).finding
        if more := sorted({*each.finding.ranks} - {*kept.ranks}):
            kept.evidence.append(f"The same holds for {format_ranks(more)}.")
            kept.ranks = sorted([*kept.ranks, *more])
    return list(first.values())


def _without_echoes(found: list[Found]) -> list[Found]:
    """What slows every part of a step also shows as a slow rank, machine or network."""
    kept: list[Found] = []
    for each in found:
        is_vague = each.finding.cause in _SYMPTOMS and each.finding.cause != "workload_imbalance"
        if not is_vague or not any(
            other.slows_everything and {*each.finding.ranks} <= {*other.finding.ranks}
            for other in kept
        ):
            kept.append(each)
    return kept


def _unseen(run: Run) -> list[str]:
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


def _ruled_on(run: Run) -> frozenset[str]:
    if not run.ranks:
        return frozenset()
    if run.on_gpu:
        return _ONLY_IN_PROFILES
    causes = {*_ONLY_IN_PROFILES, "data_loader", "host_contention"}
    if run.sees_waits and len(run.ranks) > 1:
        causes |= {"slow_rank", "stage_imbalance", "communication"}
        steps = [Steps(each, each.training) for each in run.ranks]
        all_wait = all(each.part(Part.COMMUNICATION) > A_TENTH * each.seconds for each in steps)
        may_vary = any(not each.work or work_varies(each.timeline) for each in steps)
        if not (all_wait and may_vary):
            causes.add("workload_imbalance")
    return frozenset(causes)


def _with_more_work(run: Run) -> dict[int, Finding]:
    steps = sorted((Steps(each, each.training) for each in run.ranks), key=lambda each: each.work)
    found = {
        each.timeline.rank: slow_rank.with_more_work(each, steps[(len(steps) - 1) // 2], 1, [])
        for each in steps
    }
    return {rank: finding for rank, finding in found.items() if finding is not None}
