"""Somebody pressed Ctrl-C."""

import signal

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation, at, is_interrupt
from trimtab_core.states import CauseName


def at_the_end(ending: Ending) -> Explanation | None:
    stop, first = ending.stop, ending.first
    if not (stop.signal == signal.SIGINT if stop else first and is_interrupt(first)):
        return None
    death = ending.only_rank if stop else first
    return ending.explained(
        CauseName.INTERRUPTED,
        death,
        summary=f"The job was interrupted by SIGINT (Ctrl-C){at(death.where if death else [])}.",
        brief="interrupted",
        advice="The code is not at fault, so there is nothing to mend.",
    )


CAUSE = Cause(CauseName.INTERRUPTED, is_failure=True)
