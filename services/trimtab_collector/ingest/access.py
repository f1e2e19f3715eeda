"""Keeps a trainer to its own namespaces, though runs and members go by ids that name none."""

from trimtab_collector.jobs.members import UNKNOWN_MEMBER, Membership
from trimtab_collector.jobs.registry import Registry
from trimtab_core.errors import AlreadyExistsError, NotFoundError, UnauthenticatedError
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Identity, caller
from trimtab_runtime.telemetry import describe_span


def own(member: Membership) -> Membership:
    """Another team's member is answered like one that does not exist."""
    if not caller().reaches(member.job):
        raise NotFoundError(UNKNOWN_MEMBER)
    describe_span(job=member.job, run_id=member.run_id)
    return member


async def check_joiner(
    who: Identity, request: api.JoinRequest, member: api.Member, registry: Registry
) -> None:
    if who.reaches_all and not who.is_retired:
        return
    known = await registry.members.find(member.id)
    if known and not who.reaches(known.job):
        raise AlreadyExistsError("member.id: it is taken; give a random one")
    run = await registry.catalog.runs.find_one({"_id": request.run_id})
    if run and not who.reaches(run["job"]):
        raise AlreadyExistsError(
            f"run_id: {request.run_id} is taken; give {request.job} another TRIMTAB_RUN_ID"
        )
    # Ranks are restarted within a run, and must be able to join it again.
    if who.is_retired and not (known or (run and run["state"] == RunState.RUNNING)):
        raise UnauthenticatedError(
            f"the token {who.name} has been rotated; start new runs with the new one"
        )
