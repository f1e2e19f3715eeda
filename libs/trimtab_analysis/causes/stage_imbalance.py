"""One stage of a pipeline has more work than the others."""

from collections.abc import Iterator

import numpy as np

from trimtab import signals
from trimtab_analysis import arrays
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import MORE_WORK, is_in_a_pipeline
from trimtab_analysis.profiles.timeline import Timeline
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.stragglers import Stragglers
from trimtab_analysis.traces.suspicion import Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.units import format_ranks
from trimtab_protos.trimtab.collector.v1 import Finding


def is_heavier(timeline: Timeline, peer: Timeline) -> bool:
    """Whether two ranks run different parts of a model, so that neither is the other's measure."""
    own, other = (each.last(signals.PARAMETERS) for each in (timeline, peer))
    is_sharded = timeline.last(signals.SHARDED)
    return is_in_a_pipeline(timeline) or (own > MORE_WORK * other > 0 and not is_sharded)


def finding(ranks: list[int], slowdown: float, evidence: list[str]) -> Finding:
    return Finding(
        CAUSE.name,
        ranks,
        slowdown,
        evidence,
        f"Move layers from {format_ranks(ranks)} to the other stages.",
        f"{subject(ranks, 'has', 'have')} a heavier part of the model than the others, which wait.",
    )


def in_trace(trace: Trace, usual: Usual | None) -> Iterator[Suspicion]:
    """Compares the stages as they would be with no slow rank."""
    if not np.ptp(trace.stages):
        return
    stragglers = Stragglers(trace, usual)
    stage, mended = stragglers.stage, stragglers.factors(stragglers.is_slow)
    compute = trace.total(*COMPUTE, scaled=mended).mean(axis=1)
    levels = arrays.sums(stage, compute) / np.bincount(stage)
    heaviest = int(levels.argmax())
    members = trace.ranks[stage == heaviest].tolist()
    number = int(trace.stages[stage == heaviest][0])
    others = np.delete(levels, heaviest)
    is_last = heaviest == len(levels) - 1
    name = f"Stage {number}{', the last,' if is_last else ''}"
    yield Suspicion(
        CAUSE.name,
        Basis.PEERS,
        Remedy(
            trace.scaling(arrays.ratio(levels.mean(keepdims=True), levels)[stage, None], *COMPUTE)
        ),
        f"{name} has more work than the other stages of the pipeline.",
        [
            f"Stage {number} ({format_ranks(members)}) computes for {seconds(levels[heaviest])} a "
            f"step, and the other stages for {seconds(others)}.",
            "Its ranks share the excess, so no machine is at fault."
            if len(members) > 1
            else "It has one rank, so a slow machine would look the same.",
        ],
        f"Move layers from stage {number} to the others"
        + (": the last stage also has the output layer and the loss." if is_last else "."),
        stage=number,
        # With few micro-batches, filling the pipeline hides much of a plainly heavy stage.
        notable=1.05 if levels[heaviest] > 1.25 * np.median(others) else 1.08,
    )


CAUSE = Cause(
    "stage_imbalance", in_trace=in_trace, profiles_decide=lambda run: run.can_compare_ranks
)
