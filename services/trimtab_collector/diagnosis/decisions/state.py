"""A run's diagnosis state: all that is known of one attempt, and the life of each diagnosis."""

import dataclasses
import math
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator

from trimtab_collector.diagnosis.decisions.checkpoints import Checkpoints
from trimtab_collector.diagnosis.decisions.lag import Lag
from trimtab_collector.diagnosis.decisions.pace import Pace
from trimtab_core.states import DiagnosisState, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

# What a diagnosis is about: a job that has been slow all along ("standing"), one that has become
# so ("change"), its checkpoints, a hang, or what only its profiles show. One of each can be active.
Subject = Literal["standing", "change", "checkpoints", "hang", "profile"]

_KEPT_DIAGNOSES = 50
_TRACE_STEPS = (9, 200)
_TRACE_SECONDS = 0.5
_TIME_TO_START_A_TRACE = timedelta(seconds=30)
_LONG_AGO = datetime.fromtimestamp(0, UTC)

_Encoded = Annotated[
    Diagnosis,
    PlainValidator(lambda given: Diagnosis.parse(given) if isinstance(given, bytes) else given),
    PlainSerializer(bytes),
]


class ActiveDiagnosis(BaseModel):
    """A diagnosis that has not been closed, with the evidence that it has gathered."""

    diagnosis: _Encoded
    # Only steps traced after this time count.
    trace_after: datetime = _LONG_AGO
    was_traced: bool = False
    # The diagnosis whose splits show the job when it was well.
    usual_id: str = ""
    # With the trigger `opening`: the findings of the first trace, which a second must confirm.
    suspects: list[bytes] = []
    # Whether those stand by themselves, should the run end first.
    is_telling: bool = False
    # With any other: the trace's findings, and until when the profiles may add to them.
    traced: list[bytes] = []
    settle_at: datetime | None = None
    # Of a hang: since when the job has been seen to move again.
    moving_since: datetime | None = None


class RunDiagnoses(BaseModel):
    """The stored document. The aliases are its keys in the database."""

    job: str
    job_uid: str
    run_id: str
    attempt: int
    started_at: datetime
    is_closed: bool = False
    rank_count: int = 0
    auto_trace: bool = True

    # The one rank whose steps are followed, and the number of its last report.
    followed_member: str = Field(default="", alias="witness")
    sequence: int = -1
    pace: Pace = Pace()
    checkpoints: Checkpoints = Checkpoints()
    lag: Lag = Lag()

    active: dict[Subject, ActiveDiagnosis] = Field(default={}, alias="inquiries")
    # The closed diagnoses, encoded.
    past: list[bytes] = []
    opening_id: str = ""
    # The version of the profiles that was last judged, and the ids of what they showed.
    profiles_judged: str = ""
    in_profiles: list[str] = []
    has_met_earlier_runs: bool = False
    # If the run is slower than those: a typical one, and how this one was first seen to differ.
    earlier_run_id: str = ""
    explained: list[str] = []
    earlier_checkpoint_seconds: float = 0.0
    # No new trace is asked for until then, and each wait is twice the one before.
    cool_until: datetime = _LONG_AGO
    cool_downs: int = 0

    # The type and data of each event that the changes since loading owe. It is not stored.
    owed_events: list[tuple[str, _Encoded]] = Field(default=[], exclude=True)

    @property
    def alarms(self) -> list[Diagnosis]:
        """The active diagnoses, less an opening trace that is under way, and harmless growth."""
        return [
            each.diagnosis
            for each in self.active.values()
            if (each.diagnosis.trigger, each.diagnosis.state)
            != (Trigger.OPENING, DiagnosisState.TRACING)
            and each.diagnosis.state != DiagnosisState.CHANGED
        ]

    def diagnoses(self) -> list[Diagnosis]:
        """Newest first."""
        found = [*map(Diagnosis.parse, self.past), *(a.diagnosis for a in self.active.values())]
        return sorted(found, key=lambda each: each.noticed_at or _LONG_AGO, reverse=True)

    def new_diagnosis(self, trigger: Trigger, now: datetime) -> Diagnosis:
        return Diagnosis(
            id=str(uuid.uuid4()),
            job=self.job,
            job_uid=self.job_uid,
            run_id=self.run_id,
            attempt=self.attempt,
            trigger=trigger,
            state=DiagnosisState.TRACING,
            usual_step_seconds=self.pace.usual,
            step_seconds=self.pace.current,
            noticed_at=now,
        )

    def open(self, subject: Subject, trigger: Trigger, now: datetime) -> ActiveDiagnosis:
        if subject in self.active:
            self.close(subject, DiagnosisState.ENDED, now)
        diagnosis = self.new_diagnosis(trigger, now)
        self.active[subject] = ActiveDiagnosis(diagnosis=diagnosis, usual_id=self.opening_id)
        return self.active[subject]

    def ask_for_trace(self, active: ActiveDiagnosis, event_type: str, now: datetime) -> None:
        diagnosis = active.diagnosis
        active.trace_after = now
        if self.auto_trace:
            fewest, most = _TRACE_STEPS
            steps = min(max(fewest, math.ceil(_TRACE_SECONDS / diagnosis.step_seconds)), most)
            pause = timedelta(seconds=4 * steps * diagnosis.step_seconds + self.pace.longest_pause)
            diagnosis.trace_steps = steps
            diagnosis.trace_until = now + _TIME_TO_START_A_TRACE + pause
        self.announce(event_type, diagnosis)

    def conclude(self, active: ActiveDiagnosis, findings: Sequence[Finding], now: datetime) -> None:
        diagnosis = active.diagnosis
        diagnosis.state = DiagnosisState.SLOW if findings else DiagnosisState.CHANGED
        diagnosis.findings, diagnosis.diagnosed_at = list(findings), now
        diagnosis.trace_until = None
        self.announce("job.diagnosed", diagnosis)

    def raise_alarm(
        self, active: ActiveDiagnosis, findings: Sequence[Finding], now: datetime
    ) -> None:
        """For a cause that is known as soon as it is noticed."""
        active.diagnosis.trace_until = None
        self.announce("job.degraded", active.diagnosis)
        self.conclude(active, findings, now)

    def close(self, subject: Subject, state: DiagnosisState, now: datetime) -> None:
        diagnosis = self.active.pop(subject).diagnosis
        if (diagnosis.state, state) == (DiagnosisState.CHANGED, DiagnosisState.ENDED):
            state = DiagnosisState.CHANGED
        diagnosis.state, diagnosis.ended_at, diagnosis.trace_until = state, now, None
        if state != DiagnosisState.HEALTHY:
            diagnosis.last_step = self.pace.last_step
        if state == DiagnosisState.RECOVERED:
            self.announce("job.recovered", diagnosis)
        self.past = [*self.past, bytes(diagnosis)][-_KEPT_DIAGNOSES:]

    def announce(self, event_type: str, diagnosis: Diagnosis) -> None:
        diagnosis.revision += 1
        self.owed_events.append((event_type, dataclasses.replace(diagnosis)))
