"""Python's garbage collector stops the job."""

from collections.abc import Iterator

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import Found, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_on_host
from trimtab_analysis.profiles.timeline import Part, Timeline
from trimtab_protos.trimtab.collector.v1 import Cure


def in_profiles(run: Run) -> Iterator[Found]:
    def cost(timeline: Timeline, part: float) -> Cost | None:
        return cost_on_host(timeline, timeline.of(Part.COLLECTION), least=part * A_TENTH)

    for each in shared(run, cost):
        location = each.location
        summary = location.lead(f"garbage collection takes {each.share_of_time}.")
        advice = (
            "Call gc.freeze() once the data and the model are loaded, and raise the thresholds "
            "with gc.set_threshold(). Keep large collections in arrays, and not as small objects."
        )
        if location.library_call.endswith("collect"):
            advice = "Do not call gc.collect() in the loop. Tensors are freed without it."
        yield each.found(CAUSE.name, location, summary, advice, cures=[Cure("gc_freeze", "true")])


CAUSE = Cause("garbage_collection", in_profiles)
