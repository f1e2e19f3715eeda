"""The job's token stopped working, which ended the run's record and not the job."""

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation
from trimtab_core.states import CauseName


def at_the_end(ending: Ending) -> Explanation | None:
    if not ending.is_token_refused or ending.deaths:
        return None
    return ending.stopped(
        CauseName.TOKEN_REFUSED,
        summary="The job's token expired or was revoked, so the rest of this run is unrecorded.",
        brief="token refused",
        evidence=[],
        advice="The job itself may well be running on. Start its next run with a token that works.",
    )


CAUSE = Cause(CauseName.TOKEN_REFUSED, is_failure=True)
