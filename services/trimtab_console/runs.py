"""Runs as the rows of a table."""

from datetime import UTC, datetime
from typing import NamedTuple

from trimtab_core.messages import NativeMessage
from trimtab_protos.trimtab.collector.v1 import Progress, Run


class RunRow(NamedTuple):
    """As the message RunRow."""

    job: str
    id: str
    latest: bool
    state: str
    started_at: datetime | None
    ended_at: datetime | None
    exit_code: int | None
    steps: int
    steps_per_second: float
    memory_peak_bytes: int

    @classmethod
    def of_message(cls, row: NativeMessage) -> "RunRow":
        return cls(
            row.job,
            row.id,
            row.latest,
            row.state,
            row.started_at.ToDatetime(UTC),
            row.ended_at.ToDatetime(UTC) if row.HasField("ended_at") else None,
            row.exit_code if row.HasField("exit_code") else None,
            row.steps,
            row.steps_per_second,
            row.memory_peak_bytes,
        )

    @classmethod
    def of_run(cls, run: Run, *, latest: bool) -> "RunRow":
        progress = run.progress or Progress()
        return cls(
            run.job,
            run.id,
            latest,
            run.state,
            run.started_at,
            run.ended_at,
            run.exit_code,
            progress.steps,
            progress.steps_per_second,
            max((role.memory_peak_bytes for role in run.usage), default=0),
        )


class RunRows(NamedTuple):
    rows: list[RunRow]
    next_page_token: str = ""
