"""Python's collector of cycles stops the job."""

from collections.abc import Iterator

from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_on_host
from trimtab_analysis.profiles.timeline import Part, Timeline
from trimtab_protos.trimtab.collector.v1 import Cure


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        return cost_on_host(timeline, timeline.of(Part.COLLECTION), least=part * A_TENTH)

    for each in shared(run, cost):
        worst = each.worst
        location = run.locate(worst.timeline, worst.rows, worst.stretch.inside)
        sentence = (
            f"garbage collection takes {worst.share:.0%} of the time{each.on_ranks}{each.since}."
        )
        advice = (
            "Call gc.freeze() once the data and the model are loaded, and raise the thresholds "
            "with gc.set_threshold(). Keep large collections in arrays, and not as small objects."
        )
        if location.library_call.endswith("collect"):
            advice = "Do not call gc.collect() in the loop. Tensors are freed without it."
        yield each.found(
            "garbage_collection",
            location,
            location.lead(sentence),
            advice,
            cures=[Cure("gc_freeze", "true")],
        )
