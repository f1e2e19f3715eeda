"""The job compiles again and again. Its first compilations are start-up."""

from collections.abc import Iterator

from trimtab import signals
from trimtab_analysis.profiles.comparing import work_varies
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_of
from trimtab_analysis.profiles.timeline import Part, Timeline

# A second shape, the last batch of an epoch and evaluation each compile once in a healthy job.
_FEWEST = 5


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        if timeline.signal(signals.COMPILATIONS) @ timeline.training < _FEWEST:
            return None
        return cost_of(timeline, timeline.of(Part.COMPILATION), least=part * A_TENTH)

    for each in shared(run, cost):
        worst = each.worst
        timeline, slices = worst.timeline, worst.stretch.inside
        location = Location(run.locate(timeline, worst.rows, slices).frames)
        count = timeline.signal(signals.COMPILATIONS) @ slices
        evidence = [f"{count:,.0f} of {timeline.steps @ slices:,.0f} steps compiled something."]
        if work_varies(timeline):
            evidence.append("The inputs' shapes change from step to step.")
        is_jax = timeline.select(lambda row: any(f.library == "jax" for f in row.stack)).any()
        variable = "JAX_EXPLAIN_CACHE_MISSES=1" if is_jax else "TORCH_LOGS=recompiles"
        yield each.found(
            "compilation",
            location,
            location.lead(
                f"recompilation takes {worst.share:.0%} of the time{each.on_ranks}{each.since}."
            ),
            "Pad the inputs to a few fixed shapes, pass values that change as arrays, and compile "
            "once, outside the loop. "
            f"{variable} says what changed each time.",
            evidence=evidence,
        )
