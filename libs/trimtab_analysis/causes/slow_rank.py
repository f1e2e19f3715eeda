"""A rank works longer than its peers. What it does, or is given, may say why."""

from collections.abc import Iterator

from trimtab_analysis.causes import host_contention, stage_imbalance, user_code, workload_imbalance
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import MORE_WORK, Difference, Steps, stragglers
from trimtab_analysis.profiles.found import Found, found_in, since
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.profiles.timeline import Part
from trimtab_analysis.traces.stragglers import Stragglers
from trimtab_analysis.traces.suspicion import Suspicion, Usual
from trimtab_analysis.traces.trace import Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding


def in_profiles(run: Run) -> Iterator[Found]:
    # On a GPU the host's times say nothing of a rank's pace, and traces judge it.
    for difference in () if run.on_gpu else sorted(stragglers(run), key=lambda d: -d.slowdown):
        if found := _explain(run, difference):
            yield found


def _with_more_work(
    slow: Steps, peer: Steps, slowdown: float, evidence: list[str]
) -> Finding | None:
    """The finding for a slow rank that has been given more to do, if it has."""
    ranks = [slow.timeline.rank]
    if stage_imbalance.is_heavier(slow.timeline, peer.timeline):
        return stage_imbalance.finding(ranks, slowdown, evidence)
    if slow.work >= MORE_WORK * peer.work > 0:
        return workload_imbalance.finding(ranks, slowdown, evidence, slow.work / peer.work)
    return None


def _explain(run: Run, difference: Difference) -> Found | None:
    slow, stretch = difference.slow, difference.stretch
    timeline, ranks = slow.timeline, [slow.timeline.rank]
    evidence = [
        f"Rank {timeline.rank} works for {seconds(slow.own)} a step, against "
        f"{seconds(difference.usual.own)} for a typical peer."
    ]
    if run.sees_waits:
        evidence.append(
            f"That peer waits {seconds(difference.usual.part(Part.COMMUNICATION))} a step: its "
            "long collectives are the effect, and not the cause."
        )
    heavier = _with_more_work(slow, difference.usual, difference.slowdown, evidence)
    is_a_stage = stage_imbalance.is_heavier(timeline, difference.usual.timeline)
    if not is_a_stage and (function := difference.function_that_stands_out()):
        return user_code.on_one_rank(run, difference, function)
    if heavier is not None:
        # Uneven work costs nothing where the ranks never wait for each other.
        return found_in(timeline, stretch, heavier, Location()) if run.sees_waits else None
    is_even = difference.work_ratio and len(difference.part_ratios()) > 1 and difference.is_even
    if difference.is_explained_by_run_queue or is_even:
        return host_contention.slowed_alike(
            difference, ranks, f"on rank {timeline.rank} than on its peers"
        )
    location = run.locate(timeline, timeline.own, stretch.inside)
    sentence = (
        f"rank {timeline.rank} takes {difference.ratio:.2f} times as long to compute as the "
        f"others{since(timeline, stretch)}."
    )
    finding = Finding(
        CAUSE.name, ranks, difference.slowdown, evidence, _advice(ranks), location.lead(sentence)
    )
    return found_in(timeline, stretch, finding, location)


def _advice(ranks: list[int]) -> str:
    return (
        f"See whether {format_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} longer inputs, "
        "more layers or other work that the rest do not. If not, look for a throttled or shared "
        "device there."
    )


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    found = Stragglers(trace, usual)
    if not (chosen := found.is_slow & ~found.lacks_a_core).any():
        return
    ranks, times = trace.ranks[chosen].tolist(), found.times_as_long(chosen)
    evidence = found.evidence(chosen)
    if trace.run_queue.any():
        evidence.append(
            f"The wait for a core, {seconds(trace.run_queue[chosen])} a step, does not explain it."
        )
    summary = (
        f"{subject(ranks, 'takes', 'take')} {times:.2f} times as long to compute as the others."
    )
    yield found.suspicion(CAUSE.name, chosen, summary, evidence, _advice(ranks))


def _ranks_with_more_work(run: Run) -> dict[int, Finding]:
    """A trace cannot tell a rank that has more to do from a slow one."""
    steps = sorted((Steps(each, each.training) for each in run.ranks), key=lambda each: each.work)
    return {
        each.timeline.rank: finding
        for each in steps
        if (finding := _with_more_work(each, steps[(len(steps) - 1) // 2], 1, [])) is not None
    }


CAUSE = Cause(
    "slow_rank",
    in_profiles,
    in_trace,
    profiles_decide=lambda run: run.can_compare_ranks,
    better_findings=_ranks_with_more_work,
    is_symptom=True,
    is_vague=True,
)
