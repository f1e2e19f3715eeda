"""Keeps DLRover's callers, and what its jobs learn from, within their teams.

A master names its job only by a uuid, and often reports before anything says the job's name. A
record is therefore in the namespace of its name or, until it has one, in that of its first caller.
"""

from trimtab_brain.compat.dlrover.decisions.record import NAME_SOURCES, Record
from trimtab_brain.compat.dlrover.decisions.reports import Change
from trimtab_core.errors import AlreadyExistsError
from trimtab_core.names import DEFAULT_NAMESPACE
from trimtab_runtime.access import Identity


def new_record(who: Identity, run_id: str) -> Record:
    return Record({"_id": run_id, "namespace": namespace_of(who)})


def namespace_of(who: Identity) -> str:
    own = who.namespaces or who.own
    return min(own) if own and DEFAULT_NAMESPACE not in own else DEFAULT_NAMESPACE


def require_own(who: Identity, record: Record, field: str) -> None:
    if not who.reaches(record.subject):
        raise AlreadyExistsError(
            f"{field}: {record.id} is in a team's namespace; send one of that team's tokens"
        )


def check_report(who: Identity, run_id: str, known: Record | None, change: Change) -> None:
    """Refuse a report about another team's job, or one that would give its job to another team."""
    names = [name for source in NAME_SOURCES if (name := change.replace.get(f"kin.{source}"))]
    for name in names:
        who.require(name, "job_meta")
    if known or not names:
        require_own(who, known or new_record(who, run_id), "job_meta.uuid")


def peers_of(record: Record, stranger: Identity) -> Identity:
    """Whose jobs this one may learn from: its team's, or those outside every team's namespace."""
    if stranger.reaches(record.subject):
        return stranger
    return Identity("", None, frozenset([record.subject.partition("/")[0]]))
