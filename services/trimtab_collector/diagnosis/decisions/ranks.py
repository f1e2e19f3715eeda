"""What is known of each rank and launcher at the moment of a review."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from trimtab_protos.native.collector import Stall, Standstill


@dataclass(frozen=True)
class Traced:
    """Steps in a row with all five switches on. The times are the collector's."""

    first: int
    last: int
    started_at: datetime
    ended_at: datetime
    received_at: datetime
    finished: bool


@dataclass(frozen=True)
class Rank:
    member_id: str
    rank: int
    role: str
    host: str
    state: str
    seen_at: datetime
    steps: int = 0
    last_step: int = 0
    stepping_seconds: float = 0.0
    traced: Traced | None = None
    # Set only if its latest report had one.
    stall: Stall | None = None
    # The step and the seconds of its latest checkpoints.
    checkpoints: Sequence[tuple[int, float]] = ()
    # The end of the pause that it was given after its latest report, if any.
    excused_until: datetime | None = None


@dataclass(frozen=True)
class Launcher:
    host: str
    state: str
    seen_at: datetime
    # Set while its node stands still.
    standstill: Standstill | None = None
    excused_until: datetime | None = None
