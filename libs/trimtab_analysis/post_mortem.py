"""Says what ended a run. Each way to end has its file in `causes/`, and they are asked in turn."""

from trimtab_analysis.causes import (
    cancelled,
    crash,
    interrupted,
    out_of_memory,
    preempted,
    timed_out,
    token_refused,
)
from trimtab_analysis.ending import Ending, Explanation
from trimtab_analysis.profiles.found import id_of


def explain(ending: Ending) -> Explanation:
    found = (
        preempted.at_the_end(ending)
        or timed_out.at_the_end(ending)
        or cancelled.at_the_end(ending)
        or interrupted.at_the_end(ending)
        or token_refused.at_the_end(ending)
        or out_of_memory.at_the_end(ending)
        or crash.at_the_end(ending)
    )
    found.finding.id = id_of(found.finding)
    return found
