"""One finished run of the job, as the decisions see it, and the end that they come to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab_experiments.states import Ending
from trimtab_protos.trimtab.optimizer.v1 import Observations, SpeedupResult

# A value for each setting that differs from the job's own. The baseline has none.
Changes = Mapping[str, str]


@dataclass(frozen=True)
class Run:
    changes: Changes
    # In seconds from the start of the search.
    ended_at: float
    # If this is set, the rest is unknown.
    failure: Ending | None = None
    # From the start of the command to its end.
    seconds: float = 0
    throughput: float = 0
    # See `Metric.MARGIN`.
    margin: float = 0
    steps: int = 0
    loss: float | None = None
    memory_bytes: int = 0
    seen: Observations = field(default_factory=Observations)
    # Whether it failed only for lack of time, which says nothing against its changes.
    was_cut_off: bool = False


class Conclusion(NamedTuple):
    ending: Ending
    # None if the unchanged job could not be measured.
    result: SpeedupResult | None = None
