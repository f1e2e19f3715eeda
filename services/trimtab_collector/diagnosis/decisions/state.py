"""All that is known of one attempt of a run, and the life of each inquiry into it."""

import dataclasses
import math
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, PlainSerializer, PlainValidator, PrivateAttr

from trimtab_collector.diagnosis.decisions.checkpoints import Checkpoints
from trimtab_collector.diagnosis.decisions.lag import Lag
from trimtab_collector.diagnosis.decisions.pace import Pace
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

TRACING = "tracing"
SLOW = "slow"
HEALTHY = "healthy"
RECOVERED = "recovered"
ENDED = "ended"
# Steps have grown, and nothing is at fault.
CHANGED = "changed"

# What an inquiry is about: a job that has been slow all along, one that has become so, its
# checkpoints, a hang, or what its profiles show besides. At most one of each is open.
Subject = Literal["standing", "change", "checkpoints", "hang", "profile"]

_KEPT_DIAGNOSES = 50
_TRACE_STEPS = (9, 200)
_TRACE_SECONDS = 0.5
_TIME_TO_START_A_TRACE = timedelta(seconds=30)
_LONG_AGO = datetime.fromtimestamp(0, UTC)


class Inquiry(BaseModel):
    diagnosis: Annotated[
        Diagnosis,
        PlainValidator(lambda given: Diagnosis.parse(given) if isinstance(given, bytes) else given),
        PlainSerializer(bytes),
    ]
    # Only steps traced after this time count.
    trace_after: datetime = _LONG_AGO
    was_traced: bool = False
    # The diagnosis whose splits show the job when it was well.
    usual_id: str = ""
    # Of an opening: what its first trace showed, which a second must confirm.
    suspects: list[bytes] = []
    # Whether those stand by themselves, should the run end first.
    is_telling: bool = False
    # Of any other inquiry: what its trace showed, and until when the profiles may add to that.
    traced: list[bytes] = []
    settle_at: datetime | None = None


class Case(BaseModel):
    job: str
    job_uid: str
    run_id: str
    attempt: int
    started_at: datetime
    is_closed: bool = False
    rank_count: int = 0
    auto_trace: bool = True

    # The one rank whose steps are followed, and its last report.
    witness: str = ""
    sequence: int = -1
    pace: Pace = Pace()
    checkpoints: Checkpoints = Checkpoints()
    lag: Lag = Lag()

    inquiries: dict[Subject, Inquiry] = {}
    past: list[bytes] = []
    opening_id: str = ""
    # The version of the profiles that was last judged, and the ids of what they showed.
    profiles_judged: str = ""
    in_profiles: list[str] = []
    has_met_earlier_runs: bool = False
    earlier_checkpoint_seconds: float = 0.0
    # No new trace is asked for until then, and each wait is twice the one before.
    cool_until: datetime = _LONG_AGO
    cool_downs: int = 0

    _owed: list[tuple[str, Diagnosis]] = PrivateAttr(default_factory=list)

    @property
    def owed_events(self) -> Sequence[tuple[str, Diagnosis]]:
        """The type and data of each event that the changes since loading owe."""
        return self._owed

    @property
    def alarms(self) -> list[Diagnosis]:
        """The open inquiries, less an opening that has shown nothing yet, and harmless growth."""
        return [
            each.diagnosis
            for each in self.inquiries.values()
            if (each.diagnosis.trigger, each.diagnosis.state) != ("opening", TRACING)
            and each.diagnosis.state != CHANGED
        ]

    def diagnoses(self) -> list[Diagnosis]:
        """Newest first."""
        found = [*map(Diagnosis.parse, self.past), *(i.diagnosis for i in self.inquiries.values())]
        return sorted(found, key=lambda each: each.noticed_at or _LONG_AGO, reverse=True)

    def new_diagnosis(self, trigger: str, now: datetime) -> Diagnosis:
        return Diagnosis(
            id=str(uuid.uuid4()),
            job=self.job,
            job_uid=self.job_uid,
            run_id=self.run_id,
            attempt=self.attempt,
            trigger=trigger,
            state=TRACING,
            usual_step_seconds=self.pace.usual,
            step_seconds=self.pace.current,
            noticed_at=now,
        )

    def open(self, subject: Subject, trigger: str, now: datetime) -> Inquiry:
        if subject in self.inquiries:
            self.close(subject, ENDED, now)
        inquiry = Inquiry(diagnosis=self.new_diagnosis(trigger, now), usual_id=self.opening_id)
        self.inquiries[subject] = inquiry
        return inquiry

    def ask_for_trace(self, inquiry: Inquiry, event_type: str, now: datetime) -> None:
        diagnosis = inquiry.diagnosis
        inquiry.trace_after = now
        if self.auto_trace:
            fewest, most = _TRACE_STEPS
            steps = min(max(fewest, math.ceil(_TRACE_SECONDS / diagnosis.step_seconds)), most)
            pause = timedelta(seconds=4 * steps * diagnosis.step_seconds + self.pace.longest_pause)
            diagnosis.trace_steps = steps
            diagnosis.trace_until = now + _TIME_TO_START_A_TRACE + pause
        self.announce(event_type, diagnosis)

    def conclude(self, inquiry: Inquiry, findings: Sequence[Finding], now: datetime) -> None:
        diagnosis = inquiry.diagnosis
        diagnosis.state = SLOW if findings else CHANGED
        diagnosis.findings, diagnosis.diagnosed_at = list(findings), now
        diagnosis.trace_until = None
        self.announce("job.diagnosed", diagnosis)

    def raise_alarm(self, inquiry: Inquiry, findings: Sequence[Finding], now: datetime) -> None:
        """For a cause that is known as soon as it is noticed."""
        inquiry.diagnosis.trace_until = None
        self.announce("job.degraded", inquiry.diagnosis)
        self.conclude(inquiry, findings, now)

    def close(self, subject: Subject, state: str, now: datetime) -> None:
        diagnosis = self.inquiries.pop(subject).diagnosis
        if (diagnosis.state, state) == (CHANGED, ENDED):
            state = CHANGED
        diagnosis.state, diagnosis.ended_at, diagnosis.trace_until = state, now, None
        if state != HEALTHY:
            diagnosis.last_step = self.pace.last_step
        if state == RECOVERED:
            self.announce("job.recovered", diagnosis)
        self.past = [*self.past, bytes(diagnosis)][-_KEPT_DIAGNOSES:]

    def announce(self, event_type: str, diagnosis: Diagnosis) -> None:
        diagnosis.revision += 1
        self._owed.append((event_type, dataclasses.replace(diagnosis)))
