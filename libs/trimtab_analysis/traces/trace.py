"""What every kind of recording is turned into: what each rank did in each step, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from trimtab_analysis.arrays import Floats, Ints, Mask, sums
from trimtab_analysis.profiles.stacks import Location
from trimtab_protos.trimtab.collector.v1 import GpuTime, IdleReasons


class Kind(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    # The optimizer, and whatever no span covers.
    OTHER = 2
    LOADER = 3
    CHECKPOINT = 4
    # The host held the device up, as in garbage collection.
    PAUSE = 5
    # Blocked in an exchange, with and without every peer there. A replay works these out anew.
    TRANSFER = 6
    WAITING = 7
    # Instants: the rank begins an exchange, and can go no further without it.
    POST = 8
    AWAIT = 9
    # Only a profiler's trace of a GPU has these. The GPU has no work because the host is late; it
    # only copies to or from the host; or it idles or communicates for a reason that was not traced.
    STARVED = 10
    COPYING = 11
    UNEXPLAINED = 12


COMPUTE = (Kind.FORWARD, Kind.BACKWARD, Kind.OTHER)


def _no_ints() -> Ints:
    return np.empty(0, np.int64)


def _no_floats() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class Exchanges:
    """A row for each rank's part in a collective, a send or a receive."""

    lane: Ints = field(default_factory=_no_ints)
    # Shared by the parts of one collective, or by a send and its receive.
    meeting: Ints = field(default_factory=_no_ints)
    # Shared by the meetings of one name among the same ranks.
    route: Ints = field(default_factory=_no_ints)
    # An index into `names`.
    name: Ints = field(default_factory=_no_ints)
    # Seconds from the last peer's arrival to the end.
    transfer: Floats = field(default_factory=_no_floats)
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gpu:
    """What a profiler saw of one rank's GPU."""

    time: GpuTime
    # Where the host was while the GPU was starved, and while it waited for a batch.
    starved_at: Location
    loading_at: Location
    # The operation in which the host waits for the device, if that leaves the GPU idle.
    waits_in: str
    loads_without_workers: bool
    has_stacks: bool

    @property
    def reasons(self) -> IdleReasons:
        return self.time.idle_reasons or IdleReasons()


@dataclass(frozen=True)
class Trace:
    """Whole steps, each recorded on every rank. The default is a trace of nothing.

    A lane is one rank's one step, numbered `rank index * len(steps) + step index`. The entries of
    a lane are adjacent and in order, and their seconds add up to the step's time.
    """

    ranks: Ints = field(default_factory=_no_ints)
    steps: Ints = field(default_factory=_no_ints)
    # Each rank's pipeline stage.
    stages: Ints = field(default_factory=_no_ints)

    lane: Ints = field(default_factory=_no_ints)
    kind: Ints = field(default_factory=_no_ints)
    seconds: Floats = field(default_factory=_no_floats)
    # Of a POST or an AWAIT, its row in `exchanges`.
    exchange: Ints = field(default_factory=_no_ints)

    exchanges: Exchanges = field(default_factory=Exchanges)
    # Each rank's seconds a step ready to run with no core free; 0 where unknown.
    run_queue: Floats = field(default_factory=_no_floats)
    # Each entry's micro-batch, where every pass is one entry; else empty.
    micro_batch: Ints = field(default_factory=_no_ints)

    # These come only from profiler traces. `gpus` has one for each rank, or none.
    gpus: Sequence[Gpu] = ()
    world_size: int | None = None
    # How many of the job's ranks are known not to be here.
    missing_ranks: int = 0
    # What the files leave unseen, a sentence each.
    notes: Sequence[str] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ranks), len(self.steps)

    def is_of(self, *kinds: Kind) -> Mask:
        wanted = np.zeros(len(Kind), np.bool_)
        wanted[list(kinds)] = True
        return wanted[self.kind]

    def total(self, *kinds: Kind, scaled: Floats | Mask | float = 1.0) -> Floats:
        """Seconds by rank and step, with each entry multiplied by `scaled`."""
        seconds = self.seconds * scaled * self.is_of(*kinds)
        return sums(self.lane, seconds, len(self.ranks) * len(self.steps)).reshape(self.shape)

    def scaling(self, factors: Floats, *kinds: Kind) -> Floats:
        """Factors by rank and step, or a column by rank, as a factor for each entry."""
        by_lane = np.broadcast_to(factors, self.shape).ravel()
        return np.where(self.is_of(*kinds), by_lane[self.lane], 1.0)
