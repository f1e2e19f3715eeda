"""A scheduler took the job's resources away."""

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation, signal_name
from trimtab_core.states import CauseName

_UNSURE = "Slurm's reason could not be had, and `scancel` looks the same; `sacct` tells which."


def at_the_end(ending: Ending) -> Explanation | None:
    if (stop := ending.stop) is None or not stop.preempted:
        return None
    how = f" with {signal_name(stop.signal)}" if stop.signal else ""
    return ending.stopped(
        CauseName.PREEMPTED,
        summary=f"The job was preempted: {stop.sender} stopped it{how}.",
        brief="preempted",
        evidence=[f"{stop.sender} said: {stop.notice.rstrip('.')}." if stop.notice else _UNSURE],
        advice="The code is not at fault. Restart from the last checkpoint, and save one on "
        "SIGTERM so that less is lost.",
    )


CAUSE = Cause(CauseName.PREEMPTED, is_failure=True)
