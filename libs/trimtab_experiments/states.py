"""The states of experiments and trials, why they end, and the conditions that record each change.

The messages hold these as text, which compares equal to the members of the enums.
"""

import hashlib
import secrets
import uuid
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum, auto
from typing import NamedTuple

from trimtab_protos.trimtab.optimizer import v1 as api


class State(StrEnum):
    """Only a trial is pending or killed. Only an experiment is paused, stopping or stopped."""

    PENDING = auto()
    RUNNING = auto()
    PAUSED = auto()
    STOPPING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    KILLED = auto()
    STOPPED = auto()


class Reason(StrEnum):
    # Why an experiment ended or paused.
    GOAL_REACHED = "GoalReached"
    SPACE_SPENT = "SpaceSpent"
    BUDGET_SPENT = "BudgetSpent"
    TIME_LIMIT = "TimeLimit"
    TOO_MANY_FAILURES = "TooManyFailures"
    NOTHING_MEETS_LIMITS = "NothingMeetsLimits"
    NO_TRIAL_SUCCEEDED = "NoTrialSucceeded"
    ALL_JOBS_SUCCEEDED = "AllJobsSucceeded"
    JOBS_FAILED = "JobsFailed"
    STOPPED = "Stopped"
    SECRETS_MISSING = "SecretsMissing"
    INTERNAL_ERROR = "InternalError"
    SPEEDUP_PROVED = "SpeedupProved"
    NOTHING_PROVED = "NothingProved"
    BASELINE_FAILED = "BaselineFailed"
    # Why a trial ended. An interrupted one ended with its experiment, and runs again on a resume.
    COMPLETED = "Completed"
    INTERRUPTED = "Interrupted"
    EARLY_STOPPED = "EarlyStopped"
    METRIC_MISSING = "MetricMissing"
    METRIC_INVALID = "MetricInvalid"
    UNITS_DIFFER = "UnitsDiffer"
    NO_RESULT = "NoResult"
    RUN_INVALID = "RunInvalid"
    OUTDATED = "Outdated"
    # What a runner reports, in Kubernetes' words where it has them.
    ERROR = "Error"
    START_ERROR = "StartError"
    OOM_KILLED = "OOMKilled"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    PROGRESS_DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
    SERVICE_CRASHED = "ServiceCrashed"
    CRASH_LOOP_BACK_OFF = "CrashLoopBackOff"
    ERR_IMAGE_PULL = "ErrImagePull"
    IMAGE_PULL_BACK_OFF = "ImagePullBackOff"
    UNSCHEDULABLE = "Unschedulable"
    FAILED_CREATE = "FailedCreate"
    EVICTED = "Evicted"
    DELETED = "Deleted"
    ENGINE_ERROR = "EngineError"
    PROFILE_NOT_APPLIED = "ProfileNotApplied"
    CALLER_LOST = "CallerLost"


class ConditionType(StrEnum):
    CREATED = "Created"
    PENDING = "Pending"
    RUNNING = "Running"
    PAUSED = "Paused"
    RESTARTING = "Restarting"
    COMPLETED = "Completed"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    KILLED = "Killed"
    RESOURCE_DELETED = "ResourceDeleted"


class Stage(StrEnum):
    """What a run after the search is for. A run of the search itself has no stage."""

    RUNOFF = auto()
    FINAL = auto()


class Ending(NamedTuple):
    state: State
    # A `Reason`, or the word with which Kubernetes failed a pod.
    reason: str
    message: str


# A change of state clears every condition but these.
_LASTING = (ConditionType.CREATED, ConditionType.RESOURCE_DELETED)


def new_experiment(name: str, kind: str, job: str, spec: api.ExperimentSpec) -> api.Experiment:
    if spec.seed is None:
        # Every stored experiment has a seed, so that it can be run again.
        spec.seed = secrets.randbelow(2**31)
    experiment = api.Experiment(
        name=name,
        uid=str(uuid.uuid4()),
        kind=kind,
        job=job,
        spec=spec,
        created_at=datetime.now(UTC),
        counts=api.TrialCounts(),
    )
    set_condition(experiment, ConditionType.CREATED, "The experiment is created")
    enter(experiment, State.RUNNING, "The experiment is running")
    return experiment


def trial_name(experiment: api.Experiment, number: int) -> str:
    """Every replica derives the same name, so only one of them can store a given trial."""
    if experiment.kind == "Trial":
        return experiment.name
    digest = hashlib.sha256(f"{experiment.uid}/{number}".encode()).hexdigest()
    return f"{experiment.name}-{digest[:8]}"


def new_trial(
    experiment: api.Experiment, number: int, values: dict[str, str], runs: int
) -> api.Trial:
    trial = api.Trial(
        name=trial_name(experiment, number),
        experiment=experiment.name,
        number=number,
        values=values,
        planned_runs=runs,
        created_at=datetime.now(UTC),
    )
    set_condition(trial, ConditionType.CREATED, "The trial is created")
    enter(trial, State.PENDING, "Waiting for room, or for the service to be ready")
    return trial


def is_under_way(trial: api.Trial) -> bool:
    """True also for a trial that has succeeded and is being measured again."""
    if trial.state == State.SUCCEEDED:
        return len(trial.runs) < trial.planned_runs
    return trial.state in (State.PENDING, State.RUNNING)


def counts_of(trials: Sequence[api.Trial]) -> api.TrialCounts:
    return api.TrialCounts(**Counter(trial.state for trial in trials))


def typical_failure(failed: Sequence[api.Trial]) -> api.Trial:
    """The first trial that failed for the commonest reason."""
    reason = Counter(trial.reason for trial in failed).most_common(1)[0][0]
    return next(trial for trial in failed if trial.reason == reason)


def enter(subject: api.Experiment | api.Trial, state: State, message: str) -> None:
    """Move to a state that is not an ending."""
    subject.state, subject.reason, subject.message, subject.ended_at = state, "", "", None
    _clear_conditions(subject)
    set_condition(subject, ConditionType[state.name], message)


def end(subject: api.Experiment | api.Trial, ending: Ending) -> None:
    subject.state, subject.reason, subject.message = ending
    subject.ended_at = datetime.now(UTC)
    _clear_conditions(subject)
    if isinstance(subject, api.Experiment):
        set_condition(subject, ConditionType.COMPLETED, ending.message, ending.reason)
    state = State.KILLED if ending.state == State.STOPPED else ending.state
    set_condition(subject, ConditionType(state.capitalize()), ending.message, ending.reason)


def set_condition(
    subject: api.Experiment | api.Trial, kind: ConditionType, message: str, reason: str = ""
) -> None:
    _replace(subject, api.Condition(type=kind, status=True, reason=reason, message=message))


def holds(subject: api.Experiment | api.Trial, kind: ConditionType) -> bool:
    return any(condition.type == kind and condition.status for condition in subject.conditions)


def is_retained(experiment: api.Experiment) -> bool:
    """Whether its resource has been deleted from the cluster, and only its results remain."""
    return holds(experiment, ConditionType.RESOURCE_DELETED)


def _clear_conditions(subject: api.Experiment | api.Trial) -> None:
    for condition in subject.conditions:
        if condition.status and condition.type not in _LASTING:
            _replace(subject, api.Condition(type=condition.type, message=condition.message))


def _replace(subject: api.Experiment | api.Trial, condition: api.Condition) -> None:
    condition.changed_at = datetime.now(UTC)
    others = [other for other in subject.conditions if other.type != condition.type]
    subject.conditions = [*others, condition]
