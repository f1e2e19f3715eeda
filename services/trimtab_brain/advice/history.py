"""What is remembered of a job. The result never depends on the order or repetition of events."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from trimtab_brain.advice.sizing import REMEMBERED_RUNS
from trimtab_core.rpc.reporter import recordable_command
from trimtab_core.states import CauseName, DiagnosisState
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Resources, Run

# The causes that more CPU may cure, and what the run waited for in each.
CURED_BY_CPU: Mapping[str, str] = {
    CauseName.DATA_LOADER: "data",
    CauseName.HOST_CONTENTION: "a free core",
}

# A run that has not succeeded is taken to have reached its real work after this long.
TELLING_SECONDS = 600

_MAX_ROLES = 32
_REMEMBERED_DELETIONS = 100


@dataclass(frozen=True)
class RoleUse:
    """What one role used in a run, by its busiest launcher. A request of 0 was not stated."""

    role: str
    count: int
    seconds: float
    memory_peak_bytes: int
    cpu_mean_cores: float
    cpu_p95_cores: float
    gpu_memory_peak_bytes: int = 0
    requested_memory_bytes: int = 0
    requested_cpu_cores: float = 0.0
    oom_killed: bool = False
    memory_leak_bytes_per_hour: float = 0.0
    gpu_memory_leak_bytes_per_hour: float = 0.0

    @property
    def leaked(self) -> bool:
        return bool(self.memory_leak_bytes_per_hour or self.gpu_memory_leak_bytes_per_hour)


@dataclass(frozen=True)
class Observation:
    """One attempt of one run. Times are Unix seconds."""

    run_id: str
    attempt: int
    revision: int
    # Empty for a run that only DLRover's reports tell of.
    job_uid: str
    state: str
    started: float
    roles: Sequence[RoleUse]
    workers: int = 0
    steps_per_second: float = 0.0
    # Whether that speed is already the whole job's, and not one rank's.
    global_steps: bool = False
    # See `command_digest`.
    command: str = ""

    @property
    def seconds(self) -> float:
        return max(use.seconds for use in self.roles)

    @property
    def ended(self) -> float:
        return self.started + self.seconds

    @property
    def is_long(self) -> bool:
        return self.seconds >= TELLING_SECONDS

    def ran_other_than(self, command: str) -> bool:
        """Compares digests. If either command is not known, they are taken to be the same."""
        return bool(command and self.command) and command != self.command

    def supersedes(self, other: "Observation") -> bool:
        if self.job_uid != other.job_uid:
            # The collector measures better than a report, and a new job may reuse a run's id.
            return (bool(self.job_uid), self.started) > (bool(other.job_uid), other.started)
        # The collector's live figures for a running run move on without a new revision.
        ours, theirs = ((run.revision, run.seconds, run.command) for run in (self, other))
        return ours > theirs


Use = tuple[Observation, RoleUse]


@dataclass(frozen=True)
class Best:
    """The winner of a search. It holds pairs, since users' names may not be valid MongoDB keys."""

    experiment: str
    trial: str
    values: Sequence[tuple[str, str]]
    metrics: Sequence[tuple[str, float]]
    found: float
    assessment: str = ""


@dataclass(frozen=True)
class Shortage:
    """A diagnosis that more CPU might cure, which a run's usage alone would never show."""

    run_id: str
    attempt: int
    cause: str
    slowdown: float
    is_over: bool
    # When it was noticed, and the diagnosis's revision.
    noticed: float
    revision: int


@dataclass(frozen=True)
class History:
    # In the order of their ends.
    runs: Sequence[Observation] = ()
    best: Best | None = None
    shortage: Shortage | None = None
    deleted_uids: Sequence[str] = ()
    deleted: float = 0.0

    def with_runs(self, observations: Iterable[Observation]) -> "History":
        runs = {(run.run_id, run.attempt): run for run in self.runs}
        for run in observations:
            known = runs.get((run.run_id, run.attempt))
            if self._outlived_deletion(run) and (known is None or run.supersedes(known)):
                runs[run.run_id, run.attempt] = run
        ordered = sorted(runs.values(), key=lambda run: (run.ended, run.run_id, run.attempt))
        return replace(self, runs=tuple(ordered[-REMEMBERED_RUNS:]))

    def with_best(self, best: Best) -> "History":
        is_news = best.found > (self.best.found if self.best else self.deleted)
        return replace(self, best=best) if is_news else self

    def with_shortage(self, new: Shortage) -> "History":
        old = self.shortage
        is_news = old is None or (new.noticed, new.revision) > (old.noticed, old.revision)
        return replace(self, shortage=new) if is_news and new.noticed > self.deleted else self

    def without(self, job_uid: str, deleted: float) -> "History":
        """Forget a deleted job, and keep whatever belongs to a later one of its name."""
        if job_uid in self.deleted_uids:
            return self
        emptied = History(
            best=self.best if self.best and self.best.found > deleted else None,
            deleted_uids=(*self.deleted_uids, job_uid)[-_REMEMBERED_DELETIONS:],
            deleted=max(deleted, self.deleted),
        )
        return emptied.with_runs(self.runs)

    def runs_of(self, job_uid: str | None = None) -> list[Observation]:
        """The runs of one of the jobs that have had this name; None means the newest.

        The others were deleted, and the events that say so may be late.
        """
        if job_uid is None:
            starts = [(run.started, run.job_uid) for run in self.runs if run.job_uid]
            _, job_uid = max(starts, default=(0, ""))
        return [run for run in self.runs if run.job_uid in ("", job_uid)]

    def _outlived_deletion(self, run: Observation) -> bool:
        return run.job_uid not in self.deleted_uids if run.job_uid else run.ended > self.deleted


def observe(run: Run) -> Observation | None:
    """What is remembered of a run; None until it has reported some usage."""
    if not run.usage:
        return None
    roles = tuple(
        RoleUse(
            role=usage.role,
            count=usage.count,
            seconds=usage.seconds,
            memory_peak_bytes=usage.memory_peak_bytes,
            cpu_mean_cores=usage.cpu_mean_cores,
            cpu_p95_cores=usage.cpu_p95_cores,
            gpu_memory_peak_bytes=usage.gpu_memory_peak_bytes,
            requested_memory_bytes=(usage.requested or Resources()).memory_bytes,
            requested_cpu_cores=(usage.requested or Resources()).cpu_cores,
            oom_killed=usage.oom_killed,
            memory_leak_bytes_per_hour=usage.memory_leak_bytes_per_hour,
            gpu_memory_leak_bytes_per_hour=usage.gpu_memory_leak_bytes_per_hour,
        )
        for usage in run.usage[:_MAX_ROLES]
    )
    launchers = sum(use.count for use in roles if use.role in ("", "worker"))
    return Observation(
        run_id=run.id,
        attempt=run.attempt,
        revision=run.revision,
        job_uid=run.job_uid,
        state=run.state,
        started=(run.started_at or datetime.now(UTC)).timestamp(),
        roles=roles,
        workers=(run.progress and run.progress.ranks) or launchers,
        steps_per_second=run.progress.steps_per_second if run.progress else 0.0,
        command=command_digest(run.command),
    )


def command_digest(words: Sequence[str]) -> str:
    """A hash of a command with its secrets masked. Empty if the command is not known."""
    masked = json.dumps(recordable_command(words))
    return hashlib.sha256(masked.encode()).hexdigest()[:16] if words else ""


def shortage_in(diagnosis: Diagnosis) -> Shortage | None:
    finding = next((each for each in diagnosis.findings if each.cause in CURED_BY_CPU), None)
    if finding is None or diagnosis.noticed_at is None:
        return None
    return Shortage(
        run_id=diagnosis.run_id,
        attempt=diagnosis.attempt,
        cause=finding.cause,
        slowdown=finding.slowdown,
        is_over=diagnosis.state == DiagnosisState.RECOVERED,
        noticed=diagnosis.noticed_at.timestamp(),
        revision=diagnosis.revision,
    )


def load_observation(stored: Mapping[str, Any]) -> Observation:
    """The inverse of `dataclasses.asdict`."""
    return Observation(**{**stored, "roles": tuple(RoleUse(**use) for use in stored["roles"])})
