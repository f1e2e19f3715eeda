"""The states of experiments and trials, and the conditions that record the way there."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from trimtab_optimizer.engine.plan import Ending
from trimtab_protos.trimtab.optimizer.v1 import Condition, Experiment, Trial

PENDING = "pending"
RUNNING = "running"
PAUSED = "paused"
STOPPING = "stopping"
SUCCEEDED = "succeeded"
FAILED = "failed"
KILLED = "killed"
STOPPED = "stopped"

# The reason of a trial that ended only because its experiment did. It runs again on a resume.
INTERRUPTED = "Interrupted"
# The condition of an experiment that has outlived its resource in the cluster.
RESOURCE_DELETED = "ResourceDeleted"

_PASSING = ("Pending", "Running", "Paused", "Restarting")
_FINAL = ("Completed", "Succeeded", "Failed", "Killed")


def trial_name(experiment: Experiment, number: int) -> str:
    """Replicas agree on it, so only one of them can ever store a given trial."""
    if experiment.kind == "Trial":
        return experiment.name
    digest = hashlib.sha256(f"{experiment.uid}/{number}".encode()).hexdigest()
    return f"{experiment.name}-{digest[:8]}"


def new_trial(experiment: Experiment, number: int, values: dict[str, str], runs: int) -> Trial:
    trial = Trial(
        name=trial_name(experiment, number),
        experiment=experiment.name,
        number=number,
        values=values,
        planned_runs=runs,
        created_at=datetime.now(UTC),
    )
    set_condition(trial, "Created", "The trial is created")
    enter(trial, PENDING, "Waiting for room, or for the service to be ready")
    return trial


def is_under_way(trial: Trial) -> bool:
    """True also for a trial that has succeeded and is being measured again."""
    if trial.state == SUCCEEDED:
        return len(trial.runs) < trial.planned_runs
    return trial.state in (PENDING, RUNNING)


def typical_failure(failed: Sequence[Trial]) -> Trial:
    """The first of those that have the commonest reason."""
    reason = Counter(trial.reason for trial in failed).most_common(1)[0][0]
    return next(trial for trial in failed if trial.reason == reason)


def enter(subject: Experiment | Trial, state: str, message: str) -> None:
    """Move to a state that is not an ending."""
    subject.state, subject.reason, subject.message, subject.ended_at = state, "", "", None
    _clear(subject, (*_PASSING, *_FINAL), but=state.capitalize())
    set_condition(subject, state.capitalize(), message)


def end(subject: Experiment | Trial, ending: Ending) -> None:
    subject.state, subject.reason, subject.message = ending
    subject.ended_at = datetime.now(UTC)
    _clear(subject, (*_PASSING, *_FINAL))
    if isinstance(subject, Experiment):
        set_condition(subject, "Completed", ending.message, ending.reason)
    condition = "Killed" if ending.state == STOPPED else ending.state.capitalize()
    set_condition(subject, condition, ending.message, ending.reason)


def set_condition(subject: Experiment | Trial, kind: str, message: str, reason: str = "") -> None:
    _replace(subject, Condition(type=kind, status=True, reason=reason, message=message))


def holds(subject: Experiment | Trial, kind: str) -> bool:
    return any(condition.type == kind and condition.status for condition in subject.conditions)


def is_kept(experiment: Experiment) -> bool:
    return holds(experiment, RESOURCE_DELETED)


def _clear(subject: Experiment | Trial, kinds: tuple[str, ...], but: str = "") -> None:
    for condition in subject.conditions:
        if condition.status and condition.type in kinds and condition.type != but:
            _replace(subject, Condition(type=condition.type, message=condition.message))


def _replace(subject: Experiment | Trial, condition: Condition) -> None:
    condition.changed_at = datetime.now(UTC)
    others = [other for other in subject.conditions if other.type != condition.type]
    subject.conditions = [*others, condition]
