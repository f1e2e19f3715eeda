"""The job compiles again and again. Its first compilations are start-up."""

from collections.abc import Iterator

import numpy as np

from trimtab import signals
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.comparing import MORE_WORK, Steps, work_varies
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_of
from trimtab_analysis.profiles.timeline import Part, Timeline
from trimtab_core import phases

# A second shape, the last batch of an epoch and evaluation each compile once in a healthy job.
_FEWEST = 5
_FEWEST_IF_SPREAD_OUT = 3


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        is_often = timeline.signal(signals.COMPILATIONS) @ timeline.training >= _FEWEST
        if not (is_often or _keeps_coming(timeline)):
            return None
        return cost_of(timeline, timeline.of(Part.COMPILATION), least=part * A_TENTH)

    for each in shared(run, cost):
        timeline, slices = each.worst.timeline, each.worst.stretch.inside
        location = Location(each.location.frames)
        count = timeline.signal(signals.COMPILATIONS) @ slices
        evidence = [f"{count:,.0f} of {timeline.steps @ slices:,.0f} steps compiled something."]
        if work_varies(timeline):
            evidence.append("The inputs' shapes change from step to step.")
        is_jax = timeline.select(lambda row: any(f.library == "jax" for f in row.stack)).any()
        variable = "JAX_EXPLAIN_CACHE_MISSES=1" if is_jax else "TORCH_LOGS=recompiles"
        yield each.found(
            CAUSE.name,
            location,
            location.lead(f"recompilation takes {each.share_of_time}."),
            "Pad the inputs to a few fixed shapes, pass values that change as arrays, and compile "
            "once, outside the loop. "
            f"{variable} says what changed each time.",
            evidence=evidence,
        )


def _keeps_coming(timeline: Timeline) -> bool:
    """Whether compilations go on into the run's second half, though the inputs have not grown."""
    rows = timeline.of(Part.COMPILATION) & timeline.select(
        lambda row: phases.EVALUATION not in row.phases
    )
    compiles = timeline.training * (timeline.total(rows) > A_TENTH * timeline.lengths)
    late = timeline.training * (np.cumsum(timeline.training) > timeline.training.sum() / 2)
    has_grown = (
        Steps(timeline, late).work > MORE_WORK * Steps(timeline, timeline.training - late).work
    )
    return bool(compiles.sum() >= _FEWEST_IF_SPREAD_OUT and compiles @ late and not has_grown)


CAUSE = Cause("compilation", in_profiles)
