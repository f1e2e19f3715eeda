"""A cause that the trace suggests, before it is known whether it costs enough to matter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.trace import Trace
from trimtab_protos.trimtab.collector.v1 import Cure, TimeSplit

# The least slowdown that is a finding. A fault of 15% must pass it despite measuring error.
NOTABLE = 1.10
# The same for waits for data or saves with nothing to compare with, since healthy jobs have some.
NOTABLE_STALL = 1.14
# The share of a rank's extra time that its wait for a core must explain.
CONTENDED = 0.55


class Basis(Enum):
    """What the suspect was compared with."""

    PEERS = auto()
    USUAL = auto()
    # With not having it at all, which a healthy job does not reach either.
    NOTHING = auto()


@dataclass(frozen=True)
class Suspicion:
    cause: str
    basis: Basis
    remedy: Remedy
    summary: str
    evidence: list[str]
    advice: str
    ranks: list[int] = field(default_factory=list)
    stage: int | None = None
    # The slowdown from which it is a finding, when nothing else says that the job is slow.
    notable: float = NOTABLE
    # It may cost much in a few steps and nothing in most.
    is_sporadic: bool = False
    # False if it may well be normal or chance, so that any other explanation is preferred.
    is_telling: bool = True
    location: Location = field(default_factory=Location)
    cures: list[Cure] = field(default_factory=list)


class Usual:
    """Each rank's seconds a step when the job was healthy; for a rank not seen then, the median."""

    def __init__(self, trace: Trace, splits: Sequence[TimeSplit]) -> None:
        known = {
            split.rank: (
                split.compute + split.host_contention,
                split.host_contention,
                split.data_loader,
                split.checkpoint,
                split.communication,
                split.waiting,
            )
            for split in splits
        }
        typical = np.median(list(known.values()), axis=0)
        parts = np.array([known.get(rank, typical) for rank in trace.ranks.tolist()]).T
        # Compute here includes the wait for a core, as the trace's does.
        self.compute, self.run_queue, self.loader, self.checkpoint, self.transfer, waiting = parts
        whole = self.compute + self.loader + self.checkpoint + self.transfer + waiting
        self.step_seconds = float(np.median(whole))
