"""Somebody had the scheduler end the job, as with `scancel`."""

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation
from trimtab_core.states import CauseName


def at_the_end(ending: Ending) -> Explanation | None:
    if (stop := ending.stop) is None or not stop.cancelled:
        return None
    return ending.stopped(
        CauseName.CANCELLED,
        summary=f"The job was cancelled through {stop.sender or 'its scheduler'}.",
        brief="cancelled",
        evidence=[ending.notice],
        advice="The code is not at fault, so there is nothing to mend.",
    )


CAUSE = Cause(CauseName.CANCELLED, is_failure=True)
