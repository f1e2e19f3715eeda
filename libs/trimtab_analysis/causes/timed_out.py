"""The job reached the time limit that its scheduler had given it."""

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation
from trimtab_core.states import CauseName


def at_the_end(ending: Ending) -> Explanation | None:
    if (stop := ending.stop) is None or not stop.timed_out:
        return None
    cure = "Ask for more time."
    if stop.sender == "Slurm":
        cure = (
            "Raise `sbatch --time`, or save a checkpoint on the warning that "
            "`sbatch --signal=USR1@120` sends, and go on from it in another job."
        )
    elif stop.sender == "Kubernetes":
        cure = "Raise `activeDeadlineSeconds`, or save a checkpoint on SIGTERM and go on from it."
    return ending.stopped(
        CauseName.TIMED_OUT,
        summary=f"The job reached its time limit, and {stop.sender or 'its scheduler'} stopped it.",
        brief="time limit",
        evidence=[ending.notice],
        advice=f"It did not crash. {cure}",
    )


CAUSE = Cause(CauseName.TIMED_OUT, is_failure=True)
